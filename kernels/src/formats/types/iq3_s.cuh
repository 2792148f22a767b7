// A factor, the low byte of an index for each four weights, their ninth bits, the signs, then 4 bits of scale for each run.
#include "formats/indexed.cuh"

// Code c stands for 2c - 15, so it needs no table. The two codes of a pair share a byte, as those of Levels do.
struct OddLevels : Decoder {
    static constexpr bool kIntegers = true, kBytePairs = true;
    static constexpr int kZero = 16;

    INLINE uint32_t operator()(const Codes<4>& codes, int p) const {
        const uint32_t word = codes.words[p / 4], firsts = masked_or(word << 1, 0x1e1e1e1e, 0x01010101), seconds = masked_or(word >> 3, 0x1e1e1e1e, 0x01010101);
        return permute_bytes(firsts, seconds, 0x8480 + 0x101 * (p % 4));
    }
};

struct Format : Indexed<110, 3, 2, 32, 512 * 2> {
    using Values = OddLevels;
    static INLINE uint32_t header_byte(const PackParams&, Bytes b, int, int, int i) { return b.u8(i < 2 ? i : i < 10 ? 64 + i : 96 + i); }
    static INLINE uint32_t run_word(Bytes b, int run, int n) {
        return n < 2 ? b.u32(2 + 8 * run + 4 * n) : store_signs([&](int e) { return b.u8(74 + 4 * run + e); });
    }
    static INLINE uint32_t eight(const uint32_t* words, Bytes h, Bytes codebook, int run, int e) {
        const uint32_t lows = words[e / 2], highs = bits_to_bytes(h.u8(2 + run) >> e / 2 * 4 & 15);
        const uint32_t ranks = fours_at(codebook, index_of(lows, highs, e % 2 * 2), index_of(lows, highs, e % 2 * 2 + 1));
        return ranks ^ 0x88888888 - (words[2] >> e & 0x11111111);  // 8 + rank, or with a minus sign 7 - rank
    }
    static INLINE Scale scale(Bytes h, int group, const uint32_t*) { return {h.f16(0) * (2 * h.field(10, 4, group) + 1)}; }
};
