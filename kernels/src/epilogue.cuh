// Writes one warp's sums of a tensor-core item: scale, bias, activation, and a transposition through
// shared memory, since the sums have slots as columns and the result has them as rows.
//
// A warp holds two 16-row accumulators. Lane 4g + q has, in sums[a][4j + 2h + i], row 8h + g of
// accumulator a for column 8j + 2q + i. In a gated item they are gate and up of 16 channels. Otherwise
// they are 32 consecutive channels, so that a warp writes 64 bytes of a row in one piece: 16a + 8h + g for
// packed weights, and 16h + 8a + g for dense ones, which is all that wgmma's strides can express.
#pragma once
#include "worklist.cuh"

struct alignas(128) Staging {
    uint4 chunks[64];
};

template <int kColumns> using Sums = float[2][kColumns / 2];

// value(at, column, h) gives the two results whose gate and up are at sums[..][at] and the next.
template <int kColumns, class Values> INLINE void write_gated(const Item<kColumns>& item, int first, Staging& staging, Values values) {
    const int lane = lane_id(), g = lane / 4, rows = item.rows, columns = item.columns;
    auto chunk = [&](int column, int h) { return &staging.chunks[2 * column + (h ^ (column / 4 % 2))]; };
    const uint32_t to = shared_address(chunk(lane / 16 * 8 + lane % 8, lane / 8 % 2));
    const int channel = first + lane % 2 * 8;

#pragma unroll
    for (int base = 0; base < kColumns; base += 32) {
        if (base >= columns) break;
        const int halves = base + 16 < kColumns ? 2 : 1;
        char* out[2];
#pragma unroll
        for (int half = 0; half < halves; half++) {
            uint32_t matrices[4];
            out[half] = item.out[base + 16 * half + lane / 2];
#pragma unroll
            for (int m = 0; m < 4; m++) {
                const float2 v = values(base / 2 + 8 * half + 2 * m, base + 16 * half + m / 2 * 8 + lane % 4 * 2, m % 2);
                matrices[m] = first + m % 2 * 8 + g < rows ? pack(kBF16, v.x, v.y) : 0;
            }
            store_transposed(to + 512 * half, matrices);
        }
        __syncwarp();
        const uint4 row[] = {*chunk(lane / 2, lane % 2), *chunk(16 + lane / 2, lane % 2)};
        __syncwarp();
#pragma unroll
        for (int half = 0; half < halves; half++)
            if (base + 16 * half + lane / 2 < columns && channel < rows) reinterpret_cast<uint4*>(out[half])[channel / 8] = row[half];
    }
}

template <int kColumns>
INLINE void write_gated(const Product& p, const Item<kColumns>& item, const Sums<kColumns>& sums, int first, Staging& staging) {
    const Activation activation = p.activation;
    // Most layers have plain SwiGLU, which takes half the instructions.
    if (!Format::kPacked && !item.bias[0] && !item.bias[1] && !p.row_scale && !p.slot_scale && activation.limit == INFINITY && activation.offset == 0) {
        auto value = [&](int at) { return swish(activation, sums[0][at]) * sums[1][at]; };
        return write_gated(item, first, staging, [&](int at, int, int) { return float2{value(at), value(at + 1)}; });
    }
    const float factor[] = {item.factor[0], item.factor[1]};
    float bias[2][2];
#pragma unroll
    for (int i = 0; i < 4; i++) bias[i / 2][i % 2] = bias_at(item.bias[i / 2], first + i % 2 * 8 + lane_id() / 4, item.rows);
    write_gated(item, first, staging, [&](int at, int column, int h) {
        const float2 scale = *reinterpret_cast<const float2*>(&item.scale[column]);
        auto value = [&](int i, float s) { return activate(activation, fmaf(sums[0][i], s * factor[0], bias[0][h]), fmaf(sums[1][i], s * factor[1], bias[1][h])); };
        return float2{value(at, scale.x), value(at + 1, scale.y)};
    });
}

template <int kColumns>
INLINE void write_linear(const Product& p, const Item<kColumns>& item, const Sums<kColumns>& sums, int first, Staging& staging) {
    const int lane = lane_id(), g = lane / 4, q = lane % 4, rows = item.rows, columns = item.columns;
    const float factor = item.factor[0];
    float bias[4];
#pragma unroll
    for (int m = 0; m < 4; m++) bias[m] = bias_at(item.bias[0], first + 8 * m + g, rows);
    // Channel 8m + g, for columns base + 2q and the next.
    auto values = [&](int base, int m) {
        float2 scale = *reinterpret_cast<const float2*>(&item.scale[base + 2 * q]);
        const float* pair = Format::kPacked ? &sums[m / 2][base / 2 + m % 2 * 2] : &sums[m % 2][base / 2 + m / 2 * 2];
        return float2{fmaf(pair[0], scale.x * factor, bias[m]), fmaf(pair[1], scale.y * factor, bias[m])};
    };
    const int channel = first + 8 * q;

    if (p.out.type == kBF16 && p.out.aligned && rows % 8 == 0) {
        auto chunk = [&](int column, int m) { return &staging.chunks[4 * column + (m ^ (column / 2 % 4))]; };
#pragma unroll
        for (int base = 0; base < kColumns; base += 16) {
            if (base >= columns) break;
#pragma unroll
            for (int half = 0; half < 16; half += 8) {
                uint32_t matrices[4];
#pragma unroll
                for (int m = 0; m < 4; m++) {
                    float2 v = values(base + half, m);
                    matrices[m] = pack(kBF16, v.x, v.y);
                }
                store_transposed(shared_address(chunk(half + lane % 8, lane / 8)), matrices);
            }
            __syncwarp();
            const uint4 row[] = {*chunk(g, q), *chunk(8 + g, q)};
            char* const out[] = {item.out[base + g], item.out[base + 8 + g]};
            __syncwarp();
#pragma unroll
            for (int i = 0; i < 2; i++)
                if (base + 8 * i + g < columns && channel < rows) reinterpret_cast<uint4*>(out[i])[channel / 8] = row[i];
        }
        return;
    }

    auto eights = reinterpret_cast<Eight*>(staging.chunks);
#pragma unroll
    for (int base = 0; base < kColumns; base += 8) {
        if (base >= columns) break;
#pragma unroll
        for (int m = 0; m < 4; m++) {
            float2 v = values(base, m);
            eights[8 * q + (m ^ q)].v[g] = v.x, eights[8 * q + 4 + (m ^ q)].v[g] = v.y;
        }
        __syncwarp();
        if (base + g < columns) store_eight(p.out, item.out[base + g], channel, rows, eights[4 * g + (q ^ (g / 2))]);
        __syncwarp();
    }
}

// Warp w of the eight holds channels from 16w of a gated item, and from 32w of any other.
template <int kColumns>
INLINE void write_item(const Product& p, const Item<kColumns>& item, const Sums<kColumns>& sums, int warp, Staging& staging) {
    if (p.second) write_gated(p, item, sums, item.first_channel + 16 * warp, staging);
    else write_linear(p, item, sums, item.first_channel + 32 * warp, staging);
}
