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

INLINE uint4 rounded_sixteen(const Eight& low, const Eight& high, float factor) {
    auto word = [&](int i) { return pack_e4m3(low.v[i] * factor, high.v[i] * factor, low.v[i + 1] * factor, high.v[i + 1] * factor); };
    return {word(0), word(2), word(4), word(6)};
}

// stage_e4m3 for an aligned BF16 row of whole sixteens. It keeps the loads of 2048 values in flight.
INLINE void stage_usual_row(const StagedRow& row) {
    uint4 bits[4][2];
    auto column = [](int base, int i) { return base + 512 * i + 16 * lane_id(); };
    auto load = [&](int base) {
#pragma unroll
        for (int i = 0; i < 8; i++) bits[i / 2][i % 2] = load_cached(row.in + 2 * column(base, i / 2) + i % 2 * 16, column(base, i / 2) < row.width);
    };
    // The first pass runs backwards, and so leaves the second its first values.
    uint32_t pair = 0;
    for (int base = (row.width - 1) / 2048 * 2048; base >= 0; base -= 2048) {
        load(base);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const uint4 b = bits[i / 2][i % 2];
            const uint32_t words[] = {b.x, b.y, b.z, b.w};
            for (uint32_t word : words) pair = __vmaxu2(pair, word & 0x7fff7fff);
        }
    }
    const RangeScale scale(__reduce_max_sync(kAllLanes, max(pair, pair << 16)), kTopOfE4M3);
    if (lane_id() == 0) row.p.row_scale[row.index] = scale.value();
    for (int base = 0; base < row.width; base += 2048) {
        if (base > 0) load(base);
        __syncwarp();
#pragma unroll
        for (int i = 0; i < 4; i++)
            store_if(column(base, i) < row.width, row.out + column(base, i), rounded_sixteen(unpack(kBF16, bits[i][0]), unpack(kBF16, bits[i][1]), scale.inverse()));
    }
}

// Rounds input rows to E4M3, each under one scale. in and out may start at the same place.
KERNEL __launch_bounds__(kStageThreads) stage_e4m3(const __grid_constant__ StageParams p) {
    wait_for_previous_kernel();
    const StagedRow row(p);
    if (row.width == 0) return;
    if (p.in.type == kBF16 && p.in.aligned && row.width % 16 == 0) return stage_usual_row(row);
    const float factor = row.normalize(kTopOfE4M3);
    for (int k = 16 * lane_id(); k - 16 * lane_id() < row.width; k += 512) {
        const uint4 codes = rounded_sixteen(row.read(k, 1), row.read(k + 8, 1), factor);
        __syncwarp();
        if (k < row.width) reinterpret_cast<uint4*>(row.out)[k / 16] = codes;
    }
}
