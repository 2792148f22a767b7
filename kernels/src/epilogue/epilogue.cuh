// Writes one warp's sums of a tensor-core item: scale, bias, activation, and a transposition through
// shared memory, since the sums have slots as columns and the result has them as rows.
//
// A warp holds two 16-row accumulators. Lane 4g + q has, in sums[a][4j + 2h + i], row 8h + g of
// accumulator a for column 8j + 2q + i. In a gated item they are gate and up of 16 channels. In the others
// they are 32 consecutive channels, so that a warp writes 64 bytes of a row in one piece: 16a + 8h + g for
// packed weights, and 16h + 8a + g for dense ones, which is all that wgmma's strides can express.
#pragma once
#include "epilogue/activation.cuh"
#include "formats/scaling.cuh"
#include "schedule/worklist.cuh"

struct alignas(128) Staging {
    uint4 chunks[64];
};

template <int kColumns> using Sums = float[2][kColumns / 2];

template <int kColumns> INLINE float matrix_factor(const Item<kColumns>& item, int side) { return item.factor[side] * sum_factor<Format>(); }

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
            if (base + 16 * half + lane / 2 < columns && channel < rows) store_global(out[half] + 2 * channel, row[half]);
    }
}

template <int kColumns>
INLINE void write_swiglu(const Product& p, const Item<kColumns>& item, const Sums<kColumns>& sums, int first, Staging& staging) {
    const Activation activation = p.activation;
    // Most layers have plain SwiGLU, which takes half the instructions.
    if (!Format::kPacked && !item.bias[0] && !item.bias[1] && !p.row_scale && !p.slot_scale && activation.limit == INFINITY && activation.offset == 0) {
        auto value = [&](int at) { return sums[0][at] * silu_share(activation, sums[0][at]) * sums[1][at]; };
        return write_gated(item, first, staging, [&](int at, int, int) { return float2{value(at), value(at + 1)}; });
    }
    const float factor[] = {matrix_factor(item, 0), matrix_factor(item, 1)};
    float bias[2][2];
#pragma unroll
    for (int i = 0; i < 4; i++) bias[i / 2][i % 2] = bias_at(item.bias[i / 2], first + i % 2 * 8 + lane_id() / 4, item.rows);
    write_gated(item, first, staging, [&](int at, int column, int h) {
        const float2 scale = *reinterpret_cast<const float2*>(&item.scale[column]);
        auto value = [&](int i, float s) { return swiglu(activation, fmaf(sums[0][i], s * factor[0], bias[0][h]), fmaf(sums[1][i], s * factor[1], bias[1][h])); };
        return float2{value(at, scale.x), value(at + 1, scale.y)};
    });
}

// Copies the sums of 16 columns, from `base` on. Registers cannot be indexed at run time, so each base has its own
// moves, which are opaque to keep the compiler from merging them into indexed loads from the stack.
template <int kColumns, int kFirst = 0, int kEnd = kColumns / 16> INLINE void copy_sums(float (&to)[2][8], const Sums<kColumns>& sums, int base) {
    if constexpr (kEnd - kFirst > 1) {
        constexpr int kMiddle = (kFirst + kEnd) / 2;
        if (base < 16 * kMiddle) copy_sums<kColumns, kFirst, kMiddle>(to, sums, base);
        else copy_sums<kColumns, kMiddle, kEnd>(to, sums, base);
    } else {
#pragma unroll
        for (int i = 0; i < 16; i++) to[i / 8][i % 8] = opaque_copy(sums[i / 8][8 * kFirst + i % 8]);
    }
}

// Writes a gated or ungated item with any activation. Unrolled as write_swiglu is, each function would add tens of
// kilobytes of code, so this takes 16 columns at a time in a loop.
template <int kColumns>
INLINE void write_activated(const Product& p, const Item<kColumns>& item, const Sums<kColumns>& sums, int first, Staging& staging) {
    const int lane = lane_id(), g = lane / 4, rows = item.rows, columns = item.columns;
    const bool ungated = p.ungated;
    auto chunk = [&](int column, int h) { return &staging.chunks[2 * column + (h ^ (column / 4 % 2))]; };
    // Side 1 is the up product of side 0's 16 channels, or in an ungated item the next 16 channels.
    auto channel_of = [&](int side, int h) { return first + (ungated ? 16 * side : 0) + 8 * h; };
    float bias[2][2];
#pragma unroll
    for (int i = 0; i < 4; i++) bias[i / 2][i % 2] = bias_at(item.bias[i / 2], channel_of(i / 2, i % 2) + g, rows);

    // Starts the transposition of one side.
    auto put = [&](int side, const float* v) {
        uint32_t matrices[4];
#pragma unroll
        for (int m = 0; m < 4; m++) matrices[m] = channel_of(side, m % 2) + g < rows ? pack(kBF16, v[2 * m], v[2 * m + 1]) : 0;
        store_transposed(shared_address(chunk(16 * side + lane / 16 * 8 + lane % 8, lane / 8 % 2)), matrices);
    };
#pragma unroll 1
    for (int base = 0; base < columns; base += 16) {
        float v[2][8];
        copy_sums<kColumns>(v, sums, base);
        if (ungated && !Format::kPacked) {
            // Dense weights have channel 16h + 8a in accumulator a, so a and h change places.
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const int at = i / 2 * 4 + i % 2;
                const float kept = v[0][at + 2];
                v[0][at + 2] = v[1][at], v[1][at] = kept;
            }
        }
#pragma unroll
        for (int i = 0; i < 16; i++) {
            const int side = i / 8, at = i % 8;
            v[side][at] = fmaf(v[side][at], item.scale[base + at / 4 * 8 + lane % 4 * 2 + at % 2] * matrix_factor(item, side), bias[side][at / 2 % 2]);
        }
        if (ungated) {
            activate_ungated(p.activation, reinterpret_cast<float(&)[16]>(v));
            put(1, v[1]);
        } else {
            activate_gated(p.activation, v[0], v[1]);
        }
        put(0, v[0]);
        __syncwarp();
        const int column = base + lane / 2;
#pragma unroll
        for (int side = 0; side < 2; side++)
            if (const int channel = channel_of(side, lane % 2); (side == 0 || ungated) && column < columns && channel < rows)
                reinterpret_cast<uint4*>(item.out[column])[channel / 8] = *chunk(16 * side + lane / 2, lane % 2);
        __syncwarp();
    }
}

// Where a linear item has channel 8m + g, for two columns: in which accumulator, and how far into the sums of 8 columns.
INLINE int side_of(int m) { return Format::kPacked ? m / 2 : m % 2; }
INLINE int pair_in_side(int m) { return 2 * (Format::kPacked ? m % 2 : m / 2); }

// Writes aligned rows of BF16. value(sum, column, m) gives a result in channel 8m + g.
template <int kColumns, class Value>
INLINE void write_bf16(const Item<kColumns>& item, const Sums<kColumns>& sums, int first, Staging& staging, Value value) {
    const int lane = lane_id(), g = lane / 4, q = lane % 4, channel = first + 8 * q, columns = item.columns;
    const int own_columns = channel < item.rows ? columns - g : 0;
    auto chunk = [&](int column, int m) { return &staging.chunks[4 * column + (m ^ (column / 2 % 4))]; };
    // The rows of 16 columns are stored only once the next 16 are on their way, which hides the transposition.
    uint4 row[2];
    char* out[2];
    auto store_rows = [&](int base) {
#pragma unroll
        for (int i = 0; i < 2; i++)
            if (base + 8 * i < own_columns) store_global(out[i] + 2 * channel, row[i]);
    };
#pragma unroll
    for (int base = 0; base < kColumns; base += 16) {
#pragma unroll
        for (int half = 0; half < 16; half += 8) {
            uint32_t matrices[4];
#pragma unroll
            for (int m = 0; m < 4; m++) {
                const float* pair = &sums[side_of(m)][(base + half) / 2 + pair_in_side(m)];
                const float2 v = value(float2{pair[0], pair[1]}, base + half + 2 * q, m);
                matrices[m] = pack(kBF16, v.x, v.y);
            }
            store_transposed(shared_address(chunk(half + lane % 8, lane / 8)), matrices);
        }
        if (base > 0) store_rows(base - 16);
        __syncwarp();
#pragma unroll
        for (int i = 0; i < 2; i++) row[i] = *chunk(8 * i + g, q), out[i] = item.out[base + 8 * i + g];
        __syncwarp();
        if (base + 16 >= columns) break;
    }
    store_rows((columns - 1) / 16 * 16);
}

template <int kColumns>
INLINE void write_linear(const Product& p, const Item<kColumns>& item, const Sums<kColumns>& sums, int first, Staging& staging) {
    const int lane = lane_id(), g = lane / 4, q = lane % 4, rows = item.rows, columns = item.columns;
    const float factor = matrix_factor(item, 0);
    const bool bf16 = p.out.type == kBF16 && p.out.aligned && rows % 8 == 0;
    if (bf16 && !item.bias[0] && !p.row_scale && !p.slot_scale)
        return write_bf16(item, sums, first, staging, [&](float2 v, int, int) { return Format::kPacked ? float2{v.x * factor, v.y * factor} : v; });
    float bias[4];
#pragma unroll
    for (int m = 0; m < 4; m++) bias[m] = bias_at(item.bias[0], first + 8 * m + g, rows);
    auto value = [&](float2 v, int column, int m) {
        const float2 scale = *reinterpret_cast<const float2*>(&item.scale[column]);
        return float2{fmaf(v.x, scale.x * factor, bias[m]), fmaf(v.y, scale.y * factor, bias[m])};
    };
    if (bf16) return write_bf16(item, sums, first, staging, value);

    // Unrolled, the stores of any type would be a quarter of the kernel's code.
    auto eights = reinterpret_cast<Eight*>(staging.chunks);
#pragma unroll 1
    for (int base = 0; base < columns; base += 16) {
        float v[2][8];
        copy_sums<kColumns>(v, sums, base);
#pragma unroll
        for (int half = 0; half < 16; half += 8) {
#pragma unroll
            for (int m = 0; m < 4; m++) {
                const float* pair = &v[side_of(m)][half / 2 + pair_in_side(m)];
                const float2 result = value(float2{pair[0], pair[1]}, base + half + 2 * q, m);
                eights[8 * q + (m ^ q)].v[g] = result.x, eights[8 * q + 4 + (m ^ q)].v[g] = result.y;
            }
            __syncwarp();
            if (const int column = base + half + g; column < columns) store_eight(p.out, item.out[column], first + 8 * q, rows, eights[4 * g + (q ^ (g / 2))]);
            __syncwarp();
        }
    }
}

// Warp w of the eight holds channels from 16w of a gated item, and from 32w of any other.
template <int kColumns>
INLINE void write_item(const Product& p, const Item<kColumns>& item, const Sums<kColumns>& sums, int warp, Staging& staging) {
    if (p.second && is_swiglu(p.activation)) write_swiglu(p, item, sums, item.first_channel + 16 * warp, staging);
    else if (!p.second && !p.ungated) write_linear(p, item, sums, item.first_channel + 32 * warp, staging);
    else write_activated(p, item, sums, item.first_channel + (p.second ? 16 : 32) * warp, staging);
}
