// Ternary digits, five to a byte in runs of 32 and 16 bytes and four in the last 4; then a scale.
// A byte is a fraction of 256, whose digits come out at the top as it is multiplied by 3.
#include "formats/format.cuh"

struct Format : Block<256, 54, 0, 0, 256> {
    static INLINE uint32_t pair(Bytes h, int run, int eighth, int q) {
        const int later = 4 * (run - 5) + eighth;  // eights past the first 160 weights
        const uint32_t at = run < 5 ? 8 * eighth + 2 * q : later < 10 ? 32 + later % 2 * 8 + 2 * q : 48 + q % 2 * 2;
        const uint32_t digit = run < 5 ? run : later < 10 ? later / 2 : 2 * (later - 10) + q / 2;
        const uint32_t fractions = __byte_perm(h.u16(at), 0, 0x4140) * uint32_t(0x511b090301 >> 8 * digit & 255) & 0x00ff00ff;
        return pair_from_128(masked_or(3 * fractions >> 8, 0x30003, k128), 1);
    }
    static INLINE Scale scale(Bytes h, int) { return {h.f16(52)}; }
};
