// Formats whose scales stand beside the codes. Packing gives them a header for each kBlock weights of a row.
#pragma once
#include "formats/format.cuh"

INLINE float value_beside(const PackParams& p, const View& v, int row, int col, float absent) {
    return v.data ? load(v.row(row / p.block_rows), v.type, col / p.block_cols) : absent;
}

// The header is a BF16 scale. The decoder knows no NaN, so the scale of a block that holds one is NaN.
template <int kBlock> struct ScaledE4M3 : Packed<kBlock, kBlock, 8, kBlock> {
    static constexpr bool kWholeBlocks = kBlock <= kStepCols;
    static constexpr int kHeader = kPlainScaleBytes;
    static_assert(kHeader == 2);
    using Values = FloatsE4M3;

    static INLINE uint32_t code(Bytes block, int i) { return block.u8(i); }
    static INLINE uint32_t header_byte(const PackParams& p, Bytes block, int row, int col, int i) {
        float factor = value_beside(p, p.scales, row, col, 1) / p.factor * 0x1p120f;
        for (int j = 0; j < min(kBlock, p.cols - col); j++)
            if (block.u8(j) % 128 == 127) factor = NAN;
        return pack(kBF16, factor, 0) >> 8 * i & 255;
    }
    static INLINE Scale scale(Bytes header, int) { return {__uint_as_float(header.u16(0) << 16)}; }
};

// weight = code · scale + offset. The header has 64 times the scale in BF16, the weight nearest to zero in BF16, and that
// weight's code. Weights are decoded by their distance from that code, so the rounding of the header stays small beside each
// of them. Decoded from code 0, they would all share the rounding error of a large offset, which adds up over a row.
template <int kBlock, int kBits> struct Affine : Packed<kBlock, kBlock * kBits / 8, kBits, kBlock> {
    static constexpr bool kOffsets = true, kShifts = true;
    static constexpr int kHeader = kAffineScaleBytes;
    static_assert(kHeader == 5);
    using Values = Integers<0>;

    static INLINE uint32_t code(Bytes block, int i) { return block.field(0, kBits, i); }
    static INLINE uint32_t header_byte(const PackParams& p, Bytes, int row, int col, int i) {
        const float factor = value_beside(p, p.scales, row, col, 1), offset = value_beside(p, p.offsets, row, col, 0);
        const int zero = clamp(__float2int_rn(-offset / factor), 0, (1 << kBits) - 1);
        return i < 4 ? pack(kBF16, 64 * factor, fmaf(zero, factor, offset)) >> 8 * i & 255 : zero;
    }
};
