// A factor, 9 bits of index and 7 signs for each eight, then 4 bits of scale for each group.
#include "formats/indexed.cuh"

struct Format : Indexed<74, 2, 2, 16, 512 * 4> {
    using Values = LevelsIQ2;
    static INLINE uint32_t run_word(Bytes b, int run, int n) {
        auto bits = [&](int e) { return b.u16(2 + 8 * run + 2 * e); };
        uint32_t lows = 0, highs = 0;
        for (int e = 0; e < 4; e++) lows |= (bits(e) & 255) << 8 * e, highs |= (bits(e) >> 8 & 1) << e;
        return n == 0 ? lows : store_signs([&](int e) { return bits(e) >> 9; }, highs);
    }
    static INLINE uint32_t eight(const uint32_t* words, Bytes, Bytes codebook, int, int e) {
        const SevenSigns s(words[1]);
        return with_signs<2>(eight_at(codebook, index_of(words[0], bits_to_bytes(s.extra), e)), s.signs, e);
    }
    static INLINE Scale scale(Bytes h, int group, const uint32_t*) { return {h.f16(0) * (2 * h.field(2, 4, group) + 1) / 8}; }
};
