// The router's product, at float32 precision on tensor cores: a float32 value is a sum of BF16 terms.
// A block takes one tile of rows and tokens, and its warps share out the columns. That split is the same
// for every tile shape, so a token's logits do not depend on the batch.
#include "values.cuh"

constexpr int kWarps = 8, kStep = 32;

// Term `part` of eight values. Cutting off 8 bits at a time makes the three terms add up exactly.
INLINE uint4 term_of(Eight e, int part) {
#pragma unroll
    for (float& v : e.v) {
        auto head = [](float x) { return __uint_as_float(__float_as_uint(x) & 0xffff0000); };
        for (int i = 0; i < part; i++) v = isfinite(v) ? v - head(v) : 0;
        if (!isnan(v)) v = head(v);
    }
    return pack(kBF16, e);
}

// kDirect: the input is BF16 that can be read 16 bytes at a time.
template <int kRowTiles, int kTokenTiles, bool kDirect> INLINE void compute_logits(const LogitsParams& p) {
    constexpr int kUnroll = !kDirect ? 1 : kRowTiles == 1 ? 6 : kRowTiles == 2 ? 3 : 1;
    __shared__ float partial[kWarps][kTokenTiles * 4][32];
    const int warp = warp_id(), lane = lane_id(), g = lane / 4, q = lane % 4;
    const int row_blocks = ceil_div(p.rows, 16 * kRowTiles);
    const int first_row = blockIdx.x % row_blocks * 16 * kRowTiles, first_token = blockIdx.x / row_blocks * 8 * kTokenTiles;
    const int64_t pitch = round_up(p.hidden, kStep), part_size = round_up(p.rows, 64) * pitch;
    const uint16_t* weights = p.weights + first_row * pitch;

    if (first_token == 0)
        for (int part = 0; part < p.parts; part++)
            for (int64_t i = threadIdx.x * 64; i < 16 * kRowTiles * pitch; i += blockDim.x * 64) prefetch_l2(weights + part * part_size + i);
    wait_for_previous_kernel();

    float sums[kRowTiles][kTokenTiles][4] = {};
    auto add_products = [&](int weight_part, int input_part) {
        const uint16_t* rows = weights + weight_part * part_size + g * pitch;
        for (int base = warp * kStep; base < p.hidden; base += kUnroll * kWarps * kStep) {
            uint4 a[kUnroll][2 * kRowTiles], b[kUnroll][kTokenTiles];
#pragma unroll
            for (int u = 0; u < kUnroll; u++) {
                int k = base + u * kWarps * kStep + 8 * q;
#pragma unroll
                for (int m = 0; m < 2 * kRowTiles; m++) a[u][m] = load_cached(rows + 8 * m * pitch + k, k < p.hidden);
#pragma unroll
                for (int n = 0; n < kTokenTiles; n++) {
                    int token = first_token + 8 * n + g, width = token < p.tokens ? p.hidden : 0;
                    if constexpr (kDirect) b[u][n] = load_cached(p.in.row(token) + 2 * int64_t(k), k < width);
                    else b[u][n] = term_of(load_eight(p.in, p.in.row(token), k, width), input_part);
                }
            }
            if (kUnroll > 1) __syncwarp();  // keeps all the loads ahead of the first product
#pragma unroll
            for (int u = 0; u < kUnroll; u++)
#pragma unroll
                for (int m = 0; m < kRowTiles; m++)
#pragma unroll
                    for (int n = 0; n < kTokenTiles; n++) {
                        // Tensor cores truncate as they accumulate, so the long sum is kept outside them.
                        float step[4] = {};
                        mma_rows<kBF16>(step, a[u][2 * m], a[u][2 * m + 1], b[u][n]);
#pragma unroll
                        for (int i = 0; i < 4; i++) sums[m][n][i] += step[i];
                    }
        }
    };
    // Smallest products first. Those of a later order than 2 are below float32's precision.
    const int input_parts = p.in.type == kF32 ? 3 : p.in.type == kF16 ? 2 : 1;
#pragma unroll 1
    for (int w = p.parts - 1; w >= 0; w--)
#pragma unroll 1
        for (int x = min(input_parts - 1, 2 - w); x >= 0; x--) add_products(w, x);

#pragma unroll
    for (int m = 0; m < kRowTiles; m++) {
        if (m > 0) __syncthreads();
#pragma unroll
        for (int i = 0; i < kTokenTiles * 4; i++) partial[warp][i][lane] = sums[m][i / 4][i % 4];
        __syncthreads();
        for (int i = warp; i < kTokenTiles * 4; i += kWarps) {
            int row = first_row + 16 * m + g + i % 4 / 2 * 8, token = first_token + i / 4 * 8 + 2 * q + i % 2;
            float sum = 0;
#pragma unroll
            for (int w = 0; w < kWarps; w++) sum += partial[w][i][lane];
            if (row < p.rows && token < p.tokens) p.logits[int64_t(token) * p.rows + row] = p.bias ? sum + p.bias[row] : sum;
        }
    }
}

// Named for the rows and tokens of a tile.
#define LOGITS(name, ...) \
    KERNEL __launch_bounds__(32 * kWarps) name(const __grid_constant__ LogitsParams p) { compute_logits<__VA_ARGS__>(p); }
LOGITS(logits_16x8, 1, 1, true)
LOGITS(logits_32x32, 2, 4, true)
LOGITS(logits_64x64, 4, 8, true)
LOGITS(logits_any_16x8, 1, 1, false)
LOGITS(logits_any_64x32, 4, 4, false)
