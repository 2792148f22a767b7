// A factor, the low bytes of the indices, the signs, the indices' high 2 bits, then 4 bits of scale for each group.
#include "formats/indexed.cuh"

struct Format : Indexed<82, 2, 2, 16, 1024 * 4> {
    using Values = LevelsIQ2;
    static INLINE uint32_t run_word(Bytes b, int run, int n) {
        return n == 0 ? b.u32(2 + 4 * run) : store_signs([&](int e) { return b.u8(34 + 4 * run + e); });
    }
    static INLINE uint32_t eight(const uint32_t* words, Bytes h, Bytes codebook, int run, int e) {
        const uint32_t twice = h.u8(2 + run) * 0x1001, highs = (twice | twice << 6) & 0x03030303;
        return with_signs<2>(eight_at(codebook, index_of(words[0], highs, e)), words[1], e);
    }
    static INLINE Scale scale(Bytes h, int group, const uint32_t*) { return {h.f16(0) * (2 * h.field(10, 4, group) + 1) / 8}; }
};
