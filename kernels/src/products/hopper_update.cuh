// On Hopper a low-rank update passes through the input ring, so that the multiplying warps never wait for memory.
// Each 16 ranks take one turn after the item's inputs. A line of that stage has four operands of 16 values: A·v of the line's
// slot for each of the two accumulators, and then a row of B for each of them. Line 16w + i has the rows i of warp w.
#pragma once
#include "epilogue/update.cuh"
#include "products/hopper_ring.cuh"

static_assert(!kTakesUpdates || kColumns >= 16 * kMathWarps);

// One lane calls this once the item is located. It moves the format's factor on the sums to before the update is added.
INLINE void prepare_update(const Product& p, HopperItem& item) {
    if (!has_updates(p)) return;
#pragma unroll
    for (int side = 0; side < 2; side++) item.own_factor[side] *= item.factor[side] * sum_factor<Format>(), item.factor[side] = 1 / sum_factor<Format>();
}

// What a matrix lacks, and what lies past its end, is filled with zeros.
INLINE void gather_update(const Product& p, const HopperItem& item, InputRing& ring, Turns<InputRing::kStages>& turns, uint32_t& turn, int thread) {
    if (!has_updates(p)) return;
    const int side = thread / 2 % 2, half = thread % 2, line = thread / 4;
    static_assert(kGatherThreads == 4 * 16);
    const Matrix& m = *item.matrix[side];
#pragma unroll 1
    for (int first = 0; first < p.low_rank; first += 16, turn++) {
        const bool present = first < m.rank;
        const uint16_t *low = low_at(p, item.first_place + line, p.second ? side : 0, first + 8 * half), *b = row_of_b(m, 0) + first + 8 * half;
        const uint32_t to = ring.address(turn, 0, 1) + 128 * line + 16 * (thread % 4 ^ line % 8);
        Barrier& filled = turns.wait_drained(turn);
#pragma unroll 1
        for (int base = 0; base + line < item.columns; base += 16) copy_async(to + 128 * base, low + 2 * base * p.low_rank, present);
#pragma unroll 1
        for (int warp = 0; warp < kMathWarps; warp++) {
            const int channel = item.first_channel + (p.second ? 16 * warp : 32 * warp + 16 * side) + line;
            const bool wanted = present && channel < item.rows;
            copy_async((to ^ 64) + 128 * 16 * warp, wanted ? b + int64_t(channel) * m.rank : low, wanted);
        }
        filled.arrive_after_copies();
    }
}

// Every item takes the widest wgmma. The sums past its columns are never written.
INLINE void multiply_update(const Product& p, const HopperItem& item, Sums<kColumns>& sums, InputRing& ring, Turns<InputRing::kStages>& turns, uint32_t& turn, int warp) {
    if (!has_updates(p)) return;
    apply_own_factor(sums[0], item.own_factor[0]), apply_own_factor(sums[1], item.own_factor[1]);
#pragma unroll 1
    for (int first = 0; first < p.low_rank; first += 16) {
        const InputReader<kColumns> inputs = {ring, turns, turn};
        const uint64_t low = inputs.acquire(0), b = operand_at(ring.address(turn, 0, 1) + warp / 4 * 64 * 128, 1024) + 4;
#pragma unroll
        for (int i = 0; i < kColumns / 2; i++) pin(sums[0][i]), pin(sums[1][i]);
        wgmma_begin();
        wgmma<kBF16, kColumns>(sums[0], b, low), wgmma<kBF16, kColumns>(sums[1], b + 2, low + 2);
        wgmma_commit();
        wgmma_wait<0>();
#pragma unroll
        for (int i = 0; i < kColumns / 2; i++) pin(sums[0][i]), pin(sums[1][i]);
        inputs.release(0, true);
    }
}
