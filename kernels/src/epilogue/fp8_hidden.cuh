// Hidden rows in E4M3, which gate and up leave for down within one launch.
//
// An item of gate and up gives 128 channels of a tile of slots, and that is one step of down's input. It is stored as
// a panel, exactly as wgmma reads it, so that one copy brings it to shared memory. Each slot has a power of two for
// each panel, of which only the exponent is stored.
#pragma once
#include "epilogue/epilogue.cuh"
#include "products/fp8_operands.cuh"

// Where a tile's panels and exponents lie. A panel holds a multiple of 8 slots, so each tile has room for 8 more.
struct HiddenTile {
    const Panels& all;
    int64_t first;
    int panel_bytes;

    INLINE HiddenTile(const Panels& all, int first_slot, int tile, int columns) : all(all), first(first_slot + 8 * tile), panel_bytes(kFp8StepCols * (columns + 7 & ~7)) {}
    INLINE char* panel(int step) const { return all.data + first * all.steps * kFp8StepCols + int64_t(step) * panel_bytes; }
    INLINE uint8_t* exponents(int column) const { return all.exponents + (first + column) * (all.steps + 3 & ~3); }
};

// A panel's scale for a slot, given the bits of the slot's largest magnitude there. Scales are kScaleStride binades
// apart, because down runs faster through panels whose scales agree. The largest value then lands in [4, 256), and
// values down to 1/256 of it keep all their bits. One scale serves largest magnitudes from 1/4 to 16, the most usual.
INLINE RangeScale panel_scale(uint32_t largest) {
    constexpr uint32_t kScaleStride = 6, kPhase = (127 + 3) % kScaleStride;
    const uint32_t exponent = (largest >> 23) + kScaleStride - 1 - kPhase;
    return RangeScale(exponent / kScaleStride * kScaleStride + kPhase << 23, kTopOfE4M3);
}

// For each multiplying warp, its largest magnitudes in each pair of columns, in BF16.
template <int kColumns> using Largest = uint32_t[8][round_up(kColumns, 64) / 2];

// Lane 4g + q has, in pairs[j], magnitudes of columns 8j + 2q and the next. Returns the largest of columns 2·lane and the next.
INLINE uint32_t largest_of_columns(uint32_t (&pairs)[8]) {
#pragma unroll
    for (int half = 4; half; half /= 2) {
        const bool upper = lane_id() & 4 * half;
#pragma unroll
        for (int j = 0; j < half; j++)
            pairs[j] = __vmaxu2(upper ? pairs[half + j] : pairs[j], __shfl_xor_sync(kAllLanes, upper ? pairs[j] : pairs[half + j], 4 * half));
    }
    return pairs[0];
}

// What turns a lane's sums into results, beside each column's scale: for each accumulator's upper and lower row.
struct RowTerms {
    float factor[2][2], bias[2][2];
};

// Writes the panel of a SwiGLU item that has at most kWidth columns. All eight multiplying warps call this together,
// and with another `largest` than for the item before. kPlain is for a whole item without bias, limit, offset or alpha.
template <int kWidth, bool kPlain, int kColumns>
INLINE void write_panel(const Product& p, const Item<kColumns>& item, const Sums<kColumns>& sums, const RowTerms& rows, const HiddenTile& to, int warp, Largest<kColumns>& largest) {
    const int lane = lane_id(), columns = item.columns, channel = item.first_channel + 16 * warp + lane / 4, step = item.first_channel / kFp8StepCols;
    const Activation activation = p.activation;
    const bool inside[] = {channel < item.rows, channel + 8 < item.rows};
    auto value = [&](float gate, float up, int h) {
        if (kPlain) {
            // SiLU(2x) is x + x·tanh(x), which takes one slow instruction where the sigmoid takes two.
            const float x = gate * (rows.factor[0][h] / 2);
            return fmaf(x, approximate_tanh(x), x) * (up * rows.factor[1][h]);
        }
        const float v = swiglu(activation, fmaf(gate, rows.factor[0][h], rows.bias[0][h]), fmaf(up, rows.factor[1][h], rows.bias[1][h]));
        return inside[h] ? v : 0;
    };

    float values[kWidth / 8][4];
#pragma unroll
    for (int base = 0; base < kWidth / 8; base += 8) {
        uint32_t pairs[8] = {};
#pragma unroll
        for (int j = base; j < min(base + 8, kWidth / 8); j++) {
            const float2 scales = *reinterpret_cast<const float2*>(&item.scale[8 * j + lane % 4 * 2]);
            float* v = values[j];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const float scale = i % 2 ? scales.y : scales.x;
                v[i] = value(sums[0][4 * j + i] * scale, sums[1][4 * j + i] * scale, i / 2);
            }
            pairs[j - base] = pack(kBF16, fmaxf(fabsf(v[0]), fabsf(v[2])), fmaxf(fabsf(v[1]), fabsf(v[3])));
        }
        largest[warp][4 * base + lane] = largest_of_columns(pairs);
    }
    sync_warps<1, 8>();

    uint32_t* words = reinterpret_cast<uint32_t*>(to.panel(step)) + 32 * warp + lane;
#pragma unroll
    for (int base = 0; base < kWidth / 8; base += 8) {
        uint32_t pair = 0;
#pragma unroll
        for (int other = 0; other < 8; other++) pair = __vmaxu2(pair, largest[other][4 * base + lane]);
        const RangeScale even = panel_scale(pair << 16), odd = panel_scale(pair);
        if (const int column = 8 * base + 2 * lane + warp % 2; warp / 2 == base / 8 && column < columns) to.exponents(column)[step] = warp % 2 ? odd.exponent : even.exponent;
        const uint32_t inverses = __float_as_uint(even.inverse()) >> 16 | __float_as_uint(odd.inverse());
#pragma unroll
        for (int j = base; j < min(base + 8, kWidth / 8); j++) {
            const uint32_t both = __shfl_sync(kAllLanes, inverses, 4 * (j - base) + lane % 4);
            const float x = __uint_as_float(both << 16), y = __uint_as_float(both & 0xffff0000), *v = values[j];
            const uint32_t word = transpose_pairs(pack_e4m3(v[0] * x, v[2] * x, v[1] * y, v[3] * y));
            if (8 * j < columns) words[j * 8 * kFp8StepCols / 4] = word;
        }
    }
}

// Writes the BF16 rows of a linear item that has at most kWidth columns. They are padded to 8 values.
// The rows of 16 columns are stored only once the next 16 are on their way, which hides the transposition.
template <int kWidth, int kColumns>
INLINE void write_rows(const Item<kColumns>& item, const Sums<kColumns>& sums, const RowTerms& rows, int warp, Staging& staging) {
    const int lane = lane_id(), g = lane / 4, q = lane % 4, channel = item.first_channel + 32 * warp + 8 * q;
    const int own_columns = channel < item.rows ? item.columns - g : 0;
    auto chunk = [&](int column, int m) { return &staging.chunks[4 * column + (m ^ (column / 2 % 4))]; };
    uint4 row[2];
    char* out[2];
#pragma unroll
    for (int base = 0; base <= kWidth; base += 16) {
#pragma unroll
        for (int half = 0; half < (base < kWidth ? 16 : 0); half += 8) {
            const float2 scales = *reinterpret_cast<const float2*>(&item.scale[base + half + 2 * q]);
            uint32_t matrices[4];
#pragma unroll
            for (int m = 0; m < 4; m++) {
                const float *pair = &sums[m / 2][(base + half) / 2 + m % 2 * 2], factor = rows.factor[m / 2][m % 2], bias = rows.bias[m / 2][m % 2];
                matrices[m] = pack(kBF16, fmaf(pair[0] * factor, scales.x, bias), fmaf(pair[1] * factor, scales.y, bias));
            }
            store_transposed(shared_address(chunk(half + lane % 8, lane / 8)), matrices);
        }
#pragma unroll
        for (int i = 0; i < 2; i++)
            if (base > 0) store_if(base - 16 + 8 * i < own_columns, out[i] + 2 * channel, row[i]);
        if (base == kWidth) break;
        __syncwarp();
#pragma unroll
        for (int i = 0; i < 2; i++) row[i] = *chunk(8 * i + g, q), out[i] = item.out[base + 8 * i + g];
        __syncwarp();
    }
}
