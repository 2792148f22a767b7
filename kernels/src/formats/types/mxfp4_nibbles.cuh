// MXFP4 for layers that may round their activations to FP8. Each code's magnitude stays in a nibble of its own, where
// products/fp8_mxfp4.cu can look it up. That makes the decoding to BF16 a little slower than mxfp4.cuh's.
#include "formats/mxfp4.cuh"

// The low half of a word has the magnitudes of a tile's upper row, and the high half those of its lower row.
// The upper row's signs are the top bits of the four bytes, and the lower row's stand four bits below them.
struct NibblesE2M1 : Decoder {
    // Where each half has its n-th code, while the word's middle bytes have their magnitudes exchanged.
    static INLINE int magnitude_at(int n) { return n % 2 * 8 + n / 2 * 4; }
    static INLINE int sign_at(int n) { return 7 + n / 2 * 8 - n % 2 * 4; }
    static INLINE uint32_t exchanged(uint32_t word) { return __byte_perm(word, 0, 0x3120); }

    static INLINE uint32_t place(uint32_t code, int n, int) { return code % 8 << magnitude_at(n) | code / 8 << sign_at(n); }
    static INLINE uint32_t regrouped(uint32_t word) { return exchanged(word) & 0x77777777 | word & 0x88888888; }

    // As in FloatsE2M1, the values are too small by 2^126.
    INLINE uint32_t operator()(const Codes<4>& codes, int p) const {
        const uint32_t word = codes.words[p / 4], magnitudes = exchanged(word), at = magnitude_at(p % 4);
        return masked_or(word << 15 - sign_at(p % 4), kSigns, (at < 6 ? magnitudes << 6 - at : magnitudes >> at - 6) & 0x01c001c0);
    }
};

using Format = MXFP4<NibblesE2M1>;
