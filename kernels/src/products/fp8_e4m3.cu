// The kernels for FP8 activations and E4M3 weights, whose scales change at most every 128 columns.
#include "formats/types/f8_e4m3_wide.cuh"
#include "products/fp8_operands.cuh"

struct Weights {
    using U = Unit<Format>;
    static constexpr bool kScaledRows = true;
    static constexpr float kSumFactor = 1;

    INLINE void init() {}

    INLINE Operands operands(const char* step) const {
        Operands a;
#pragma unroll
        for (int i = 0; i < 4; i++) a.of[i] = reinterpret_cast<const uint4*>(step)[32 * i + lane_id()];
        return a;
    }

    // The scale of a lane's upper or lower row, over the matrix's largest. Scales under 2^-60 count as that,
    // which keeps sums that are counted in them finite.
    static INLINE float row_scale(const char* step, int h) {
        const float scale = Format::scale(U::header(step, row_of_pair(lane_id(), h), 0), 0).factor * 0x1p-120f;
        return fabsf(scale) < 0x1p-60f ? 0x1p-60f : scale;
    }
};

#include "products/grouped_fp8.cuh"
