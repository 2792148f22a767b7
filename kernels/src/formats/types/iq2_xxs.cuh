// A factor, then for each run four indices, and a word with their signs and 4 bits of scale.
#include "formats/indexed.cuh"

struct Format : Indexed<66, 2, 2, 32, 256 * 4> {
    using Values = LevelsIQ2;
    static INLINE uint32_t run_word(Bytes b, int run, int n) {
        const uint32_t word = b.u32(2 + 8 * run + 4 * n);
        return n == 0 ? word : store_signs([&](int e) { return word >> 7 * e; }, word >> 28);
    }
    static INLINE uint32_t eight(const uint32_t* words, Bytes, Bytes codebook, int, int e) {
        return with_signs<2>(eight_at(codebook, byte_of(words[0], e)), SevenSigns(words[1]).signs, e);
    }
    static INLINE Scale scale(Bytes h, int, const uint32_t* words) { return {h.f16(0) * (2 * SevenSigns(words[1]).extra + 1) / 8}; }
};
