// The RMS norm of rows. A block takes one row, and keeps it in registers between summing the squares and scaling,
// so that memory is read once. Only the part of a row beyond kNormThreads · kNormValues is read twice.
#pragma once
#include "route/mask.cuh"
#include "rows/values.cuh"

// All threads call this, once.
INLINE float block_sum(float own) {
    __shared__ float of_warp[32];
    own = warp_sum(own);
    if (lane_id() == 0) of_warp[threadIdx.x / 32] = own;
    __syncthreads();
    return warp_sum(lane_id() < blockDim.x / 32 ? of_warp[lane_id()] : 0);
}

// Eight values of a row, and their weights.
struct NormPiece {
    Eight x, w;

    NormPiece() = default;
    INLINE NormPiece(const NormParams& p, const char* row, const char* weights, int first) : x(load_eight(p.in, row, first, p.width)) {
        w = weights ? load_eight(p.weights, weights, first, p.width) : Eight{1, 1, 1, 1, 1, 1, 1, 1};
    }

    INLINE float squares(const NormParams& p) const {
        float sum = 0;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const float v = p.weights_first ? x.v[i] * w.v[i] : x.v[i];
            sum = fmaf(v, v, sum);
        }
        return sum;
    }

    INLINE Eight scaled(float factor) const {
        Eight e;
#pragma unroll
        for (int i = 0; i < 8; i++) e.v[i] = x.v[i] * factor * w.v[i];
        return e;
    }
};

KERNEL __launch_bounds__(kNormThreads) normalize_rows(const __grid_constant__ NormParams p) {
    constexpr int kKept = kNormValues / 8;
    const int token = blockIdx.x / p.slots, slot = blockIdx.x % p.slots, own = 8 * threadIdx.x, stride = 8 * blockDim.x;
    const char* in = p.in.row(token, slot);
    char* out = p.out.row(token, slot);
    wait_for_previous_kernel();
    int id = p.owned.work ? expert_of(p.owned, blockIdx.x) : 0;
    if (id == kSkip) return;
    if (p.ids.data) id = checked(threadIdx.x == 0 ? p.status : nullptr, kBadID, p.first_token + token, slot, p.ids.at<int>(token, slot), 0, p.experts);
    if (id == kSkip) {
        if (p.scales && threadIdx.x == 0) p.scales[blockIdx.x] = 0;
#pragma unroll 1
        for (int64_t first = own; p.out.data && first < p.width; first += stride) store_eight(p.out, out, first, p.width, {});
        return;
    }
    const char* weights = p.weights.data ? p.weights.row(id) : nullptr;

    NormPiece kept[kKept];
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kKept; i++) kept[i] = NormPiece(p, in, weights, own + i * stride);
#pragma unroll
    for (int i = 0; i < kKept; i++) squares += kept[i].squares(p);
#pragma unroll 1
    for (int64_t first = own + kKept * stride; first < p.width; first += stride) squares += NormPiece(p, in, weights, first).squares(p);

    const float factor = 1 / sqrtf(block_sum(squares) / p.width + p.epsilon);
    if (p.scales && threadIdx.x == 0) p.scales[blockIdx.x] = factor;
    if (!p.out.data) return;
#pragma unroll
    for (int i = 0; i < kKept; i++) store_eight(p.out, out, own + i * stride, p.width, kept[i].scaled(factor));
#pragma unroll 1
    for (int64_t first = own + kKept * stride; first < p.width; first += stride) store_eight(p.out, out, first, p.width, NormPiece(p, in, weights, first).scaled(factor));
}
