// Adds a low-rank update to a warp's sums of packed weights: B times the A·v that products/adapters.cu has left in product.low.
// To the tensor cores that is just a few more columns of weights and of input. epilogue.cuh describes the sums.
#pragma once
#include "epilogue/epilogue.cuh"
#include "formats/low_rank.cuh"

constexpr bool kTakesUpdates = Format::kPacked && Format::kOperand == kBF16;
INLINE bool has_updates(const Product& p) { return kTakesUpdates && p.low; }

// An update shares the sums with weights that are decoded too small, and so must be as much too small.
INLINE uint4 scaled_like_weights(uint4 b) {
    auto scaled = [](uint32_t pair) { return sum_factor<Format>() == 1 ? pair : pair_fma(pair, pair_of(1 / sum_factor<Format>()), kSigns); };
    return {scaled(b.x), scaled(b.y), scaled(b.z), scaled(b.w)};
}

// The factor of a matrix that has an update is for its weights alone, and so is applied before the update is added.
template <int kCount> INLINE void apply_own_factor(float (&sums)[kCount], float factor) {
    if (factor == 1) return;
#pragma unroll
    for (float& sum : sums) sum *= factor;
}

// Adds the update of 16 channels, reading both operands straight from memory. A lane takes four consecutive ranks of each.
template <int kColumns> INLINE void add_tile_update(const Product& p, const Item<kColumns>& item, int side, int channel, float (&sums)[kColumns / 2]) {
    const Matrix& m = *item.matrix[side];
    const int g = lane_id() / 4, q = lane_id() % 4, columns = item.columns, rank = channel < item.rows ? m.rank : 0;
#pragma unroll 1
    for (int first = 0; first < rank; first += 16) {
        const uint2* b = reinterpret_cast<const uint2*>(row_of_b(m, channel + g) + first) + q;
        const uint2 upper = b[0], lower = b[2 * rank];
        const uint4 a = scaled_like_weights({upper.x, lower.x, upper.y, lower.y});
#pragma unroll
        for (int base = 0; base < kColumns; base += 8) {
            if (base % 32 == 0 && base >= columns) break;
            const uint2 v = reinterpret_cast<const uint2*>(low_at(p, item.first_place + min(base + g, columns - 1), p.second ? side : 0, first))[q];
            mma<kBF16>(&sums[base / 2], a, v.x, v.y);
        }
    }
}

// Fetches the first 16 ranks of both operands of add_tile_update, for an item of up to 16 columns.
INLINE void prefetch_tile_update(const Product& p, const Item<16>& item, int side, int channel) {
    const Matrix& m = *item.matrix[side];
    const int i = lane_id() % 16;
    if (m.rank && channel < item.rows) prefetch_l1(lane_id() < 16 ? row_of_b(m, channel + i) : low_at(p, item.first_place + min(i, item.columns - 1), side, 0));
}

template <int kColumns> INLINE void add_update(const Product& p, const Item<kColumns>& item, Sums<kColumns>& sums, int warp) {
    if (!has_updates(p)) return;
#pragma unroll
    for (int side = 0; side < 2; side++) {
        apply_own_factor(sums[side], item.own_factor[side]);
        add_tile_update(p, item, side, item.first_channel + (p.second ? 16 * warp : 32 * warp + 16 * side), sums[side]);
    }
}

// The whole factor on the sums of a matrix's weights, for kernels that keep those apart from the update.
INLINE float weight_factor(const Matrix& m) { return (kTakesUpdates ? m.own_factor * m.factor : m.factor) * sum_factor<Format>(); }

// A matrix's B, for the few-token path, where a thread computes one value of the update and a slot's place is its number.
struct UpdateRows {
    const uint16_t* b;
    int rank;

    INLINE void prefetch_tile(int64_t first_row) const {
#pragma unroll 1
        for (int i = 0; i < 16 * rank; i += 32) prefetch_l2(b + first_row * rank + i);
    }

    INLINE float value(const Product& p, const Slots& slots, int slot, int side, int64_t channel) const {
        float total = 0;
#pragma unroll 1
        for (int first = 0; first < rank; first += 16) {
            const uint4 *row = reinterpret_cast<const uint4*>(b + channel * rank + first), *low = reinterpret_cast<const uint4*>(low_at(p, slot, side, first));
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const Eight u = unpack(kBF16, row[half]), v = unpack(kBF16, low[half]);
#pragma unroll
                for (int i = 0; i < 8; i++) total = fmaf(u.v[i], v.v[i], total);
            }
        }
        return total * scale_of(p, slots, slot);
    }
};
