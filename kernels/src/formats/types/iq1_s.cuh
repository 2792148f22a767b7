// A factor, the low bytes of the indices, and for each run their high 3 bits, 3 bits of scale and the sign of its shift.
#include "formats/indexed.cuh"

struct Format : Indexed<50, 1, 2, 32, 2048 * 4> {
    using Values = LevelsIQ1;
    static INLINE uint32_t run_word(Bytes b, int run, int) { return b.u32(2 + 4 * run); }
    static INLINE uint32_t eight(const uint32_t* words, Bytes h, Bytes codebook, int run, int e) {
        const uint32_t high = h.u16(2 + 2 * run);
        return eight_at(codebook, masked_or(high << 8 >> 3 * e, 0x700, byte_of(words[0], e))) + (high >> 15) * 0x44444444;
    }
    static INLINE Scale scale(Bytes h, int group, const uint32_t*) { return {h.f16(0) * (2 * (h.u16(2 + 2 * group) >> 12 & 7) + 1) / 8}; }
};
