// The low bytes of the indices, then for each its high 3 bits and the sign of its shift. Four words end the block, each with
// 3 bits of scale for four groups and 4 bits of their F16 factor.
#include "formats/indexed.cuh"

struct Format : Indexed<56, 1, 0, 16, 2048 * 4> {
    using Values = LevelsIQ1;
    static INLINE uint32_t run_word(Bytes b, int run, int) { return b.u32(4 * run); }
    static INLINE uint32_t eight(const uint32_t* words, Bytes h, Bytes codebook, int run, int e) {
        const uint32_t high = h.u16(2 * run);
        return eight_at(codebook, masked_or(high << 8 >> 4 * e, 0x700, byte_of(words[0], e))) + (high >> 4 * e + 3 & 1) * 0x44444444;
    }
    static INLINE Scale scale(Bytes h, int group, const uint32_t*) {
        const uint2 last = *reinterpret_cast<const uint2*>(h.data + 16);  // headers have 24 bytes
        const uint16_t factor = last.x >> 12 & 15 | last.x >> 24 & 0xf0 | last.y >> 4 & 0xf00 | last.y >> 16 & 0xf000;
        return {__half2float(__ushort_as_half(factor)) * (2 * ((group < 8 ? last.x : last.y) >> group / 4 % 2 * 16 + group % 4 * 3 & 7) + 1) / 8};
    }
};
