// A stage of the ring of grouped_narrow.cuh, with the code that fills it and the code that reads it. It holds the same
// columns of an item's tiles of weights and of its input rows. In a gated item, even tiles are gate and odd ones up.
//
// A stage has a piece of weights for each of 16 warps. If the product is split, the item has fewer tiles, and each has
// several consecutive pieces in the stage. The input rows then come in as many parts, and so there are fewer of them.
#pragma once
#include "formats/packed.cuh"
#include "ptx/hopper.cuh"
#include "schedule/worklist.cuh"

namespace narrow {

constexpr int kWarps = kHopperTileRows / 16;
static_assert(kNarrowTileSlots == 16 && kHopperBoxRows == kHopperTileRows / 2 && kHopperBoxCols == kStepCols);
using NarrowItem = Item<kNarrowTileSlots>;

INLINE uint64_t policy_for(const NarrowItem& item) { return item.tiles_in_run == 1 ? evict_first_policy() : evict_normal_policy(); }

// One step of dense weights, which are never split, as two swizzled boxes: gate and up, or else consecutive rows.
template <class F, bool = F::kPacked> struct WeightStage {
    static constexpr int kSteps = 1;
    alignas(1024) uint4 rows[2 * kHopperBoxRows][8];

    struct Source {
        const Matrix *first, *second;
        int row, second_row;
        uint64_t policy;

        INLINE Source(const NarrowItem& item, const Product& product)
            : first(item.matrix[0]), second(item.matrix[1]), row(item.first_channel), second_row(product.second ? row : row + kHopperBoxRows), policy(policy_for(item)) {}
    };

    static INLINE void prepare(const NarrowItem& item) { acquire_tensor_map(item.matrix[0]), acquire_tensor_map(item.matrix[1]); }
    static INLINE int place_of(int warp, bool gated) { return gated ? warp % 2 * kHopperBoxRows + warp / 2 * 16 : 16 * warp; }

    INLINE void fill(const Source& from, int turn, Barrier& filled) {
        if (lane_id() > 0) return;
        filled.arrive_expecting(sizeof(rows));
        copy_box(rows, from.first, turn * kStepCols, from.row, filled, from.policy);
        copy_box(rows + kHopperBoxRows, from.second, turn * kStepCols, from.second_row, filled, from.policy);
    }

    INLINE Fragments read(int place, int, const uint8_t*) const {
        Fragments f;
#pragma unroll
        for (int i = 0; i < 4; i++) f.operands[i] = load_matrices(shared_address(&rows[place + lane_id() % 16][2 * i + lane_id() / 16 ^ lane_id() % 8]));
        return f;
    }
};

// One turn of packed weights. Lane i copies tile i, and tiles past the matrix's end are left stale.
template <class F> struct WeightStage<F, true> {
    using U = Unit<F>;
    static constexpr int kSteps = U::kStepsPerTurn;
    alignas(128) char pieces[kWarps][U::kTurnBytes];

    struct Source {
        const char* tile;
        int pitch, split, count;  // the item has so many tiles
        uint64_t policy;

        INLINE Source(const NarrowItem& item, const Product& product) : pitch(item.pitch), split(product.split), policy(policy_for(item)) {
            const bool gated = product.second;
            tile = item.data[lane_id() % 2] + (item.first_channel / 16 + (lane_id() >> gated)) * item.pitch;
            count = min(ceil_div(item.rows - item.first_channel, 16) << gated, kWarps >> split);
        }
    };

    static INLINE void prepare(const NarrowItem&) {}
    static INLINE int place_of(int warp, bool) { return warp; }

    INLINE void fill(const Source& from, int turn, Barrier& filled) {
        const int most = U::kTurnBytes << from.split, offset = turn * most, bytes = min(most, from.pitch - offset);
        if (lane_id() == 0) filled.arrive_expecting(from.count * bytes);
        __syncwarp();
        if (lane_id() < from.count) copy_stretch(pieces[lane_id() << from.split], from.tile + offset, bytes, filled, from.policy);
    }

    INLINE Fragments read(int place, int step, const uint8_t* codebook) const { return U::decode(pieces[place], step, codebook); }
};

using Weights = WeightStage<Format>;
constexpr int kPieceCols = Weights::kSteps * kStepCols;

// A lane's share of one step of eight input rows.
struct InputStep {
    uint4 halves[2];
};

// Rows past the item's last keep stale values. They reach only sums that are never written.
struct InputStage {
    static constexpr int kChunks = kPieceCols / 8;
    uint4 rows[kNarrowTileSlots][kChunks];  // row r has its chunk c at c ^ r % 8

    static INLINE int first_row(int part, int split) { return part * kNarrowTileSlots >> split; }

    INLINE void fill(const NarrowItem& item, int first, int split) {
        const int chunk = lane_id() % kChunks, columns = item.columns, cols = item.cols;
#pragma unroll 1
        for (int part = 0, col = first + 8 * chunk; part < 1 << split; part++, col += kPieceCols)
#pragma unroll 1
            for (int column = lane_id() / kChunks; column < columns; column += 32 / kChunks) {
                const int row = first_row(part, split) + column;
                copy_async(shared_address(&rows[row][chunk ^ row % 8]), item.in[column] + (col < cols ? 2u * col : 0), col < cols);
            }
    }

    // The row is the one whose address this lane gives to ldmatrix.
    INLINE InputStep read(uint32_t row, int step) const {
        auto half = [&](int i) { return load_matrices(shared_address(&rows[row][8 * step + (4 * i + lane_id() / 8 ^ row % 8)])); };
        return {{half(0), half(1)}};
    }
};

struct Stage {
    Weights weights;
    InputStage inputs;
};

}  // namespace narrow
