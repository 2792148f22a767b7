// A block multiplies 16 or 32 rows of BF16 weights by up to 32 input rows. Neither is read twice, so both go straight from
// memory into the operands of mma. Each warp takes every eighth step of the columns, and the warps' sums are added in their order.
#pragma once
#include "route/logits.cuh"

constexpr int kThinWarps = kThinThreads / 32;
static_assert(kThinRows == 16 && kThinInputs == 32);

// A side is 16 rows of weights.
template <int kSides> struct ThinProduct {
    // In shared memory. The padding spreads the sums that a warp writes over the banks.
    struct alignas(16) Partials {
        float sums[kThinWarps][kThinInputs][16 * kSides + 4];
    };

    // Lane 4g + q names rows g and g + 8 of each side, and input rows g, g + 8 and so on. A null row is zeros.
    const char *weights[kSides][2], *inputs[kThinInputs / 8];

    // Multiplies the first `count` inputs, whose rows are padded to 8 columns as the weights are. All threads call this.
    // With kWaits it waits for the previous kernel, but only once its first weights are on their way.
    template <bool kWaits = false> INLINE void run(Partials& partials, int count, int cols) const {
        if (count <= 8) multiply<1, 2, kWaits>(partials, cols);
        else multiply<kThinInputs / 8, 1, kWaits>(partials, cols);
        __syncthreads();
    }

    // After run, thread t finishes eight results of one input, from the row first_row() on.
    static INLINE int input() { return threadIdx.x / (2 * kSides); }
    static INLINE int first_row() { return threadIdx.x % (2 * kSides) * 8; }
    static INLINE Eight results(const Partials& partials) {
        Eight total = {};
#pragma unroll
        for (int warp = 0; warp < kThinWarps; warp++)
#pragma unroll
            for (int i = 0; i < 8; i++) total.v[i] += partials.sums[warp][input()][first_row() + i];
        return total;
    }

  private:
    template <int kTiles, int kStepsInFlight, bool kWaits> INLINE void multiply(Partials& partials, int cols) const {
        constexpr int kLoads = 2 * kStepsInFlight, kRound = kThinWarps * kStepCols;
        const int warp = warp_id(), g = lane_id() / 4, q = lane_id() % 4;
        float sums[kSides][kTiles][4] = {};
        int base = warp * kStepCols;
#pragma unroll 1
        do {
            auto load = [&](const char* row, int n) {
                const int col = base + n / 2 * kRound + n % 2 * 32 + 8 * q;
                return load_cached(row + 2 * col, row && col < cols);
            };
            uint4 w[kLoads][kSides][2], x[kLoads][kTiles];
#pragma unroll
            for (int n = 0; n < kLoads; n++)
#pragma unroll
                for (int i = 0; i < 2 * kSides; i++) w[n][i / 2][i % 2] = load(weights[i / 2][i % 2], n);
            if (kWaits) wait_for_previous_kernel();
#pragma unroll
            for (int n = 0; n < kLoads; n++)
#pragma unroll
                for (int t = 0; t < kTiles; t++) x[n][t] = load(inputs[t], n);
#pragma unroll
            for (int n = 0; n < kLoads; n++)
#pragma unroll
                for (int side = 0; side < kSides; side++)
#pragma unroll
                    for (int t = 0; t < kTiles; t++) {
                        const uint4 u = w[n][side][0], v = w[n][side][1];
                        add_step(sums[side][t], {u.x, v.x, u.y, v.y}, {u.z, v.z, u.w, v.w}, x[n][t]);
                    }
        } while ((base += kStepsInFlight * kRound) < cols);
#pragma unroll
        for (int side = 0; side < kSides; side++)
#pragma unroll
            for (int t = 0; t < kTiles; t++)
#pragma unroll
                for (int i = 0; i < 4; i++) partials.sums[warp][8 * t + 2 * q + i % 2][16 * side + 8 * (i / 2) + g] = sums[side][t][i];
    }
};
