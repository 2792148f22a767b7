// A factor, the low byte of an index for each four weights, their ninth bits, the signs, then 4 bits of scale for each run.
#include "formats/indexed.cuh"

struct Format : Indexed<110, 3, 2, 32, 512 * 2> {
    using Values = Levels<16, 0x1f1d1b1917151311, 0x01030507090b0d0f>;  // 1, 3, ... 15, then their negatives
    static INLINE uint32_t header_byte(const PackParams&, Bytes b, int, int, int i) { return b.u8(i < 2 ? i : i < 10 ? 64 + i : 96 + i); }
    static INLINE uint32_t run_word(Bytes b, int run, int n) {
        return n < 2 ? b.u32(2 + 8 * run + 4 * n) : store_signs([&](int e) { return b.u8(74 + 4 * run + e); });
    }
    static INLINE uint32_t eight(const uint32_t* words, Bytes h, Bytes codebook, int run, int e) {
        const uint32_t lows = words[e / 2], highs = bits_to_bytes(h.u8(2 + run) >> e / 2 * 4 & 15);
        return with_signs<3>(fours_at(codebook, index_of(lows, highs, e % 2 * 2), index_of(lows, highs, e % 2 * 2 + 1)), words[2], e);
    }
    static INLINE Scale scale(Bytes h, int group, const uint32_t*) { return {h.f16(0) * (2 * h.field(10, 4, group) + 1)}; }
};
