// A factor, an index for each four weights, then for each run a word with its signs and 4 bits of scale.
#include "formats/indexed.cuh"

struct Format : Indexed<98, 3, 2, 32, 256 * 2> {
    using Values = Levels<64, 0x7e746c645c544c44, 0x020c141c242c343c>;  // 4, 12, ... 52 and 62, then their negatives
    static INLINE uint32_t run_word(Bytes b, int run, int n) {
        const uint32_t last = b.u32(66 + 4 * run);
        return n < 2 ? b.u32(2 + 8 * run + 4 * n) : store_signs([&](int e) { return last >> 7 * e; }, last >> 28);
    }
    static INLINE uint32_t eight(const uint32_t* words, Bytes, Bytes codebook, int, int e) {
        return with_signs<3>(fours_at(codebook, byte_of(words[e / 2], e % 2 * 2), byte_of(words[e / 2], e % 2 * 2 + 1)), SevenSigns(words[2]).signs, e);
    }
    static INLINE Scale scale(Bytes h, int, const uint32_t* words) { return {h.f16(0) * (2 * SevenSigns(words[2]).extra + 1) / 4}; }
};
