// Adds a low-rank update to a warp's sums of packed weights: B times the A·v that products/adapters.cu has left in product.low.
// To the tensor cores that is just a few more columns of weights and of input. epilogue.cuh describes the sums.
#pragma once
#include "epilogue/epilogue.cuh"

constexpr bool kTakesUpdates = Format::kPacked && Format::kOperand == kBF16;

template <int kColumns> INLINE int first_updated_channel(const Product& p, const Item<kColumns>& item, int warp, int side) {
    return item.first_channel + (p.second ? 16 * warp : 32 * warp + 16 * side);
}

// Called before the main loop, so that add_update need not wait for memory.
template <int kColumns> INLINE void prefetch_update(const Product& p, const Item<kColumns>& item, int warp) {
    if (!kTakesUpdates || !p.low) return;
    const int side = lane_id() / 16, channel = first_updated_channel(p, item, warp, side) + lane_id() % 16;
    const Matrix& m = *item.matrix[side];
    if (m.rank && channel < item.rows) prefetch_l1(m.update + int64_t(2) * channel * m.rank);
    if (const int column = 32 * warp + lane_id(); column < item.columns) prefetch_l1(p.low + 2 * int64_t(item.first_place + column) * p.low_rank);
}

template <int kColumns> INLINE void add_update(const Product& p, const Item<kColumns>& item, Sums<kColumns>& sums, int warp) {
    if (!kTakesUpdates || !p.low) return;
    constexpr int kInFlight = kColumns % 48 == 0 ? 48 : 32;  // columns
    const int g = lane_id() / 4, q = lane_id() % 4, columns = item.columns;
#pragma unroll
    for (int side = 0; side < 2; side++) {
        const Matrix& m = *item.matrix[side];
        const int channel = first_updated_channel(p, item, warp, side), rank = m.rank;
        if (rank == 0 || channel >= item.rows) continue;
        if (const float factor = m.own_factor; factor != 1)
#pragma unroll
            for (float& sum : sums[side]) sum *= factor;
        // A lane takes four consecutive ranks of both operands.
        const uint2* b = reinterpret_cast<const uint2*>(m.update) + int64_t(channel + g) * (rank / 4) + q;
        const uint2* low = reinterpret_cast<const uint2*>(p.low + (2 * int64_t(item.first_place) + (p.second ? side : 0)) * p.low_rank) + q;
#pragma unroll 1
        for (int at = 0; at < rank / 4; at += 4) {
            auto scaled = [](uint32_t pair) { return sum_factor<Format>() == 1 ? pair : pair_fma(pair, pair_of(1 / sum_factor<Format>()), kSigns); };
            const uint2 upper = b[at], lower = b[at + 2 * rank];
            const uint4 a = {scaled(upper.x), scaled(lower.x), scaled(upper.y), scaled(lower.y)};
#pragma unroll
            for (int base = 0; base < kColumns; base += kInFlight) {
                if (base >= columns) break;
                uint2 v[kInFlight / 8];
#pragma unroll
                for (int i = 0; i < kInFlight / 8; i++) v[i] = low[min(base + 8 * i + g, columns - 1) * (p.low_rank / 2) + at];
#pragma unroll
                for (int i = 0; i < kInFlight / 8; i++)
                    if (base + 8 * i < kColumns) mma<kBF16>(&sums[side][base / 2 + 4 * i], a, v[i].x, v[i].y);
            }
        }
    }
}
