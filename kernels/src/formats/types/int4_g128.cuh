// 4-bit codes that count from 8, whose scale may change every 128 columns. The header is a BF16 scale, divided by the
// matrix's factor, a power of two that keeps it in the range that the decoder of integers takes.
#include "formats/beside.cuh"

struct Format : Packed<kInt4Group, kInt4Group / 2, 4, kInt4Group> {
    static constexpr bool kWholeBlocks = false, kBareFactor = true;
    static constexpr int kHeader = kPlainScaleBytes;
    using Values = Integers<8>;

    static INLINE uint32_t code(Bytes block, int i) { return block.field(0, 4, i); }
    static INLINE uint32_t header_byte(const PackParams& p, Bytes, int row, int col, int i) {
        return pack(kBF16, value_beside(p, p.scales, row, col, 1) / p.factor, 0) >> 8 * i & 255;
    }
    static INLINE uint32_t factor(Bytes header) { return header.u16(0); }
};
