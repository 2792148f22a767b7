// The operands of the products with E4M3 on both sides, and the kernel that makes them of input rows.
//
// A step is 128 columns here. Within 16 columns, both operands have the order 0, 8, 1, 9, 2, 10 and so on, because
// packed weights come out so, and so do the sums of 16 channels.
#pragma once
#include "formats/packed.cuh"
#include "ptx/fp8.cuh"
#include "rows/stage.cuh"

// A lane's share of a step of 16 rows of weights, as four operands of 32 columns.
struct Operands {
    uint4 of[4];
};

// Rows are scaled so that their largest value lies in [2^kTopOfE4M3, 2^(kTopOfE4M3 + 1)).
constexpr int kTopOfE4M3 = 7;

// Rounds input rows to E4M3, each under one scale. in and out may start at the same place.
KERNEL __launch_bounds__(kStageThreads) stage_e4m3(const __grid_constant__ StageParams p) {
    wait_for_previous_kernel();
    const StagedRow row(p);
    if (row.width == 0) return;
    const float factor = row.normalize(kTopOfE4M3);
    for (int k = 16 * lane_id(); k - 16 * lane_id() < row.width; k += 512) {
        const Eight low = row.read(k, factor), high = row.read(k + 8, factor);
        uint32_t words[4];
#pragma unroll
        for (int q = 0; q < 4; q++) words[q] = pack_e4m3(low.v[2 * q], high.v[2 * q], low.v[2 * q + 1], high.v[2 * q + 1]);
        __syncwarp();
        if (k < row.width) reinterpret_cast<uint4*>(row.out)[k / 16] = {words[0], words[1], words[2], words[3]};
    }
}
