// E4M3 codes whose scale may change every 128 columns.
#include "formats/beside.cuh"

// Each word has four codes of one row, so that it is an operand for products/fp8_e4m3.cu as it stands.
struct RowsE4M3 : FloatsE4M3 {
    // Two neighbouring threads hold the words of 16 columns. One takes the upper row of both, and one the lower.
    static INLINE uint32_t regrouped(uint32_t word) {
        const uint32_t other = __shfl_xor_sync(3u << lane_id() / 2 * 2, word, 1);
        return __byte_perm(word, other, lane_id() % 2 ? 0x3715 : 0x6240);
    }
    INLINE uint32_t operator()(const Codes<8>& codes, int p) const { return FloatsE4M3::operator()(codes, p / 4 * 4 + p % 2 * 2 + p / 2 % 2); }
};

struct Format : ScaledE4M3<128> {
    using Values = RowsE4M3;
};
