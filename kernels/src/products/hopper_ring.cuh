// The two rings that feed Hopper's grouped products, each with the code that fills it and the code that reads it.
#pragma once
#include <type_traits>

#include "formats/packed.cuh"
#include "ptx/hopper.cuh"
#include "ptx/wgmma.cuh"
#include "schedule/worklist.cuh"

constexpr int kColumns = Format::kPacked ? kHopperPackedTileSlots : kHopperTileSlots, kMathWarps = 8, kGatherThreads = 64;
static_assert(kColumns % 16 == 0 && kHopperTileRows == 32 * kMathWarps && kHopperBoxRows == kHopperTileRows / 2 && kHopperBoxCols == kStepCols);
using HopperItem = Item<kColumns>;

// Turns count up over all the items of a block. Turn n uses stage n mod kStages.
// Racecheck sees that a warp has read a stage only if every lane arrives, which wgmma's reads do not need.
template <int kStages, bool kEveryLane = false> struct Turns {
    Barrier filled[kStages], drained[kStages];

    // If the blocks of a cluster fill each other's rings, a stage is drained once all of them have read it.
    INLINE void init(int fillers, int blocks = 1) {
        for (int i = 0; i < kStages; i++) filled[i].init(fillers), drained[i].init(blocks * (kEveryLane ? 32 * kMathWarps : kMathWarps));
    }
    INLINE Barrier& wait_drained(uint32_t turn) {
        drained[turn % kStages].wait(turn / kStages - 1);
        return filled[turn % kStages];
    }
    INLINE void wait_filled(uint32_t turn) { filled[turn % kStages].wait(turn / kStages); }
    INLINE void release(uint32_t turn) { kEveryLane ? drained[turn % kStages].arrive() : drained[turn % kStages].arrive_as_warp(); }
};

// A stage holds one step of the slots' input rows, or several steps of a narrow item's.
// Zeros fill up its last step, and its last 16 columns.
struct InputRing {
    static constexpr int kStages = 4;
    uint16_t stages[kStages][kColumns][kStepCols];

    static __host__ __device__ constexpr int steps_per_turn(int columns) { return columns <= kColumns / 64 * 16 ? 4 : columns <= kColumns / 32 * 16 ? 2 : 1; }

    // Where a step of a turn lies in the ring, in bytes.
    static INLINE uint32_t offset(uint32_t turn, int step, int per_turn) { return (turn % kStages * kColumns + step * (kColumns / per_turn / 8 * 8)) * sizeof(stages[0][0]); }
    INLINE uint32_t address(uint32_t turn, int step, int per_turn) const { return shared_address(stages) + offset(turn, step, per_turn); }

    // Eight threads copy each row. Each width has a loop of its own, without branches, since a warp that shares
    // its scheduler with two that multiply could otherwise not keep up.
    template <int kWidth = 16> INLINE void fill(Turns<kStages>& turns, uint32_t& turn, const HopperItem& item, int columns, int thread) {
        if constexpr (kWidth < kColumns)
            if (columns > kWidth) return fill<kWidth + 16>(turns, turn, item, columns, thread);
        constexpr int kSteps = steps_per_turn(kWidth);
        const int column = thread / 8, chunk = thread % 8, own_columns = columns - column;
        auto present = [&](int i) { return 8 * i + 16 < kWidth || 8 * i < own_columns; };
        const int cols = uniform(item.cols);
        const uint32_t place = shared_address(stages) + 128 * column + 16 * (chunk ^ column);
        const char* rows[kWidth / 8];
#pragma unroll
        for (int i = 0; i < kWidth / 8; i++) rows[i] = (present(i) ? item.in[8 * i + column] : item.in[0]) + 16 * chunk;
        constexpr int kUnrolled = kSteps > 2 ? kSteps : 2;
#pragma unroll 1
        for (int left = cols;; left -= kUnrolled * kStepCols) {
#pragma unroll
            for (int step = 0; step < kUnrolled; step++) {
                if (step % kSteps == 0) turns.wait_drained(turn);
#pragma unroll
                for (int i = 0; i < kWidth / 8; i++) {
                    const bool wanted = step * kStepCols + 8 * chunk < left && present(i);
                    copy_async(place + offset(turn, step % kSteps, kSteps) + 1024 * i, rows[i] + 128 * step, wanted);
                }
                if ((step + 1) % kSteps) continue;
                turns.filled[turn++ % kStages].arrive_after_copies();
                if ((step + 1) * kStepCols >= left) return;
            }
#pragma unroll
            for (const char*& row : rows) row += 128 * kUnrolled;
        }
    }
};

// A multiplying warp's place in the input ring, during one item of the given width.
template <int kWidth> struct InputReader {
    static constexpr uint32_t kSteps = InputRing::steps_per_turn(kWidth);
    const InputRing& ring;
    Turns<InputRing::kStages>& turns;
    uint32_t& turn;  // the item's first, until its last step is released

    INLINE uint64_t acquire(uint32_t step) const {
        if (step % kSteps == 0) {
            turns.wait_filled(turn + step / kSteps);
            fence_async_proxy();  // the rows came by ordinary copies
        }
        return advance(operand_at(shared_address(ring.stages), 1024), ring.offset(turn + step / kSteps, step % kSteps, kSteps));
    }
    INLINE void release(uint32_t step, bool last) const {
        if ((step + 1) % kSteps == 0 || last) turns.release(turn + step / kSteps);
        if (last) turn += step / kSteps + 1;
    }
};

// An item's 256 rows come as two boxes: gate and up, or else consecutive rows. wgmma reads them where they land.
// In a pair of blocks, each asks for one box, which lands in both.
template <class F, int kBlocks = 1, bool = F::kPacked> struct WeightRing {
    static constexpr int kStepsPerTurn = 1, kStages = 4;
    uint16_t stages[kStages][2][kHopperBoxRows][kStepCols];

    static INLINE void prepare(const HopperItem& item) { acquire_tensor_map(item.matrix[0]), acquire_tensor_map(item.matrix[1]); }

    // Returns the function with which one warp fills a turn.
    INLINE auto filler(const HopperItem& item, bool gated, uint64_t policy) {
        const int box = kBlocks > 1 ? rank_in_cluster() : 0, below = gated ? 0 : kHopperBoxRows, row = item.first_channel + box * below;
        const Matrix *first = item.matrix[box], *second = item.matrix[1];
        return [=](uint32_t turn, int step, Barrier& filled) {
            if (lane_id() > 0) return;
            filled.arrive_expecting(sizeof(stages[0]));
            if constexpr (kBlocks > 1) return copy_box_to_pair(stages[turn % kStages][box], first, step * kStepCols, row, filled, policy);
            copy_box(stages[turn % kStages][0], first, step * kStepCols, row, filled, policy);
            copy_box(stages[turn % kStages][1], second, step * kStepCols, row + below, filled, policy);
        };
    }

    // Gated: a warpgroup takes 64 rows of each box. Otherwise it takes one box, the even groups of 8 rows for
    // one accumulator and the odd ones for the other.
    template <int kWidth, class Sums>
    INLINE void multiply(Sums& sums, Turns<kStages>& turns, uint32_t& turn, InputReader<kWidth> inputs, uint32_t steps, bool gated, int warp, const uint8_t*) {
        const uint64_t start = operand_at(shared_address(gated ? stages[0][0][warp / 4 * 64] : stages[0][warp / 4][0]), gated ? 1024 : 2048);
        auto release = [&](uint32_t turn) { kBlocks > 1 ? turns.drained[turn % kStages].arrive_in_pair() : turns.release(turn); };
#pragma unroll 1
        for (uint32_t step = 0; step < steps; step++, turn++) {
            const uint64_t b = inputs.acquire(step), first = advance(start, turn % kStages * sizeof(stages[0]));
            const uint64_t second = advance(first, gated ? sizeof(stages[0][0]) : 1024);
            turns.wait_filled(turn);
            wgmma_begin();
#pragma unroll
            for (int i = 0; i < kStepCols / 16; i++) {
                wgmma<F::kOperand, kWidth>(sums[0], advance(first, 32 * i), advance(b, 32 * i));
                wgmma<F::kOperand, kWidth>(sums[1], advance(second, 32 * i), advance(b, 32 * i));
            }
            wgmma_commit();
            wgmma_wait<0>();  // the other warpgroup keeps the tensor cores busy meanwhile, and the stage is free sooner
            release(turn), inputs.release(step, step + 1 == steps);
        }
    }
};

// An item's 256 rows come as 16 tiles, two for each warp, which decodes them into the registers that wgmma reads.
template <class F> struct WeightRing<F, 1, true> {
    using U = Unit<F>;
    static constexpr int kStepsPerTurn = U::kStepsPerTurn, kTileBytes = U::kTurnBytes;
    static constexpr int kFitting = ((136 << 10) - F::kCodebookBytes) / (16 * kTileBytes), kStages = kFitting < 8 ? kFitting : 8;
    char stages[kStages][kMathWarps][2][kTileBytes];

    static INLINE void prepare(const HopperItem&) {}

    // Tiles past the matrix's end are left stale.
    INLINE auto filler(const HopperItem& item, bool gated, uint64_t policy) {
        const int lane = lane_id(), channel = item.first_channel + 16 * (gated ? lane / 2 : lane), pitch = item.pitch;
        const bool wanted = lane < 16 && channel < item.rows;
        const int tiles = __popc(__ballot_sync(kAllLanes, wanted));
        const char* tile = item.data[lane % 2] + int64_t(channel / 16) * pitch;
        return [=](uint32_t turn, int step, Barrier& filled) {
            const int offset = step / kStepsPerTurn * kTileBytes, bytes = min(kTileBytes, pitch - offset);
            if (lane == 0) filled.arrive_expecting(tiles * bytes);
            __syncwarp();
            if (wanted) copy_stretch(stages[turn % kStages][lane / 2][lane % 2], tile + offset, bytes, filled, policy);
        };
    }

    // A warp decodes one tile while the other's wgmmas run. None is left running at the end of a round, because ptxas would
    // then serialise them all. So longer rounds are faster, and the narrow loops and the 4-bit formats are worth their code.
    template <int kWidth, class Sums>
    INLINE void multiply(Sums& sums, Turns<kStages, true>& turns, uint32_t& turn, InputReader<kWidth> inputs, uint32_t steps, bool, int warp, const uint8_t* codebook) {
        constexpr uint32_t kUnrolled = unrolled_steps<F>() == 1 ? 1 : kWidth <= 64 || F::kBits == 4 ? 4 : 1;
        const char* tiles;
        Fragments a[2];
        auto decode = [&](int tile, uint32_t step) __attribute__((always_inline)) {
            if (tile == 0 && step % kStepsPerTurn == 0) turns.wait_filled(turn), tiles = stages[turn % kStages][warp][0];
            a[tile] = U::decode(tiles + tile * kTileBytes, step % kStepsPerTurn, codebook);
        };
        auto start = [&](int tile, uint64_t b) __attribute__((always_inline)) {
#pragma unroll
            for (uint4& operand : a[tile].operands) pin(operand);
            wgmma_begin();
#pragma unroll
            for (int i = 0; i < kStepCols / 16; i++) wgmma<kBF16, kWidth>(sums[tile], a[tile].operands[i], advance(b, 32 * i));
            wgmma_commit();
        };
        auto round = [&](uint32_t first, auto length) __attribute__((always_inline)) {
            constexpr uint32_t count = decltype(length)::value;
            const bool more = first + count < steps;
#pragma unroll
            for (uint32_t i = 0; i < count; i++) {
                const uint32_t step = first + i;
                const bool last = i + 1 == count && !more;
                const uint64_t b = inputs.acquire(step);
                start(0, b);
                if (i > 0) wgmma_wait<1>(), inputs.release(step - 1, false);
                decode(1, step), start(1, b);
                if (last || (step + 1) % kStepsPerTurn == 0) turns.release(turn++);
                wgmma_wait<1>();
                if (!last) decode(0, step + 1);
            }
            wgmma_wait<0>(), inputs.release(first + count - 1, !more);
        };
        decode(0, 0);
#pragma unroll 1
        for (uint32_t n = 0; n < steps / kUnrolled; n++) round(n * kUnrolled, std::integral_constant<uint32_t, kUnrolled>{});
        if constexpr (kUnrolled > 1 && (U::kSteps < kUnrolled || !F::kWholeBlocks)) {
#pragma unroll 1
            for (uint32_t step = steps / kUnrolled * kUnrolled; step < steps; step++) round(step, std::integral_constant<uint32_t, 1>{});
        }
    }
};
