// How the one-launch kernel streams 16-bit weights. A strip is up to 24 rows of one expert, multiplied by up to 8 tokens.
// It passes through shared memory in turns of 512 columns, and a turn holds the weight rows and then the input rows.
// Turns differ in height, so the ring is not cut into equal stages: each turn takes as many rows as it needs.
#pragma once
#include "ptx/hopper.cuh"
#include "rows/values.cuh"

constexpr int kStripTokens = 8, kStripWarps = 8, kWeightWarps = 3, kStripRows = 8 * kWeightWarps;
constexpr int kTurnCols = 64 * kStripWarps, kTurns = 16;

// Row r of a turn has its chunk c at c ^ r % 8, which spreads a column over the banks. Padding would too, but copies
// to rows that do not start on 128 bytes are slower.
struct RingRow {
    uint4 chunks[kTurnCols / 8];
};

static_assert(sizeof(RingRow) == kOneLaunchRowBytes);

struct Strip {
    int rows, cols;
    uint32_t tokens;  // a bit for each token that it multiplies

    INLINE int place_of(int token) const { return rows + __popc(tokens & (1u << token) - 1); }
    INLINE int height() const { return rows + __popc(tokens); }
};

// The part of a strip that one warp copies: up to eight rows.
struct Band {
    const char* first;
    int64_t pitch;
    uint32_t rows;  // bit i asks for the row at first + i·pitch
    int place;      // the row of the turn that the first of them goes to
};

struct TurnBarriers {
    Barrier filled[kTurns], drained[kTurns];

    INLINE void init(int turn) { filled[turn].init(32 * (kWeightWarps + 1)), drained[turn].init(32 * kStripWarps); }
};

// A warp's place in the ring. Every warp passes the same strips in the same order.
struct RingCursor {
    TurnBarriers& barriers;
    RingRow* ring;
    int capacity, head = 0;
    uint32_t turn = 0;

    static INLINE uint32_t offset_of(int row, int chunk) { return row * sizeof(RingRow) + 16 * (chunk ^ row & 7); }

    // Returns the ring's row at which the next turn starts. A turn never wraps around the ring's end.
    INLINE int take(int height) {
        const int first = head + height <= capacity ? head : 0;
        head = first + height;
        return first;
    }
};

// A warp that copies into the ring. The inputs have a warp of their own, so that weights can be copied before the
// inputs exist. Before each turn a warp waits until the latest earlier turn that overlaps its rows has been read.
struct StripFiller : RingCursor {
    uint64_t policy;
    // lap and start count rows without wrapping: each lap of the ring adds its capacity.
    int lap = 0, start = 0;  // lane i has the start of the latest turn that is i mod 32

    // Returns the rows of the next turn, once they are free.
    INLINE RingRow* wait_for_room(int height) {
        const int first = take(height), lane = lane_id();
        lap += first ? 0 : capacity;
        if (lane == turn % 32) start = lap + first;
        const uint32_t in_the_way = turn - __reduce_min_sync(kAllLanes, start < lap + head - capacity ? (turn - lane) % 32 : kTurns);
        barriers.drained[in_the_way % kTurns].wait(in_the_way / kTurns);
        return &ring[first];
    }

    // Brings a strip's tokens through registers, rounding them to BF16.
    INLINE void pass_rounded(const Strip& strip, const View& in) {
#pragma unroll 1
        for (int base = 0; base < strip.cols; base += kTurnCols, turn++) {
            char* rows = reinterpret_cast<char*>(wait_for_room(strip.height()));
#pragma unroll 1
            for (uint32_t tokens = strip.tokens, place = strip.rows; tokens; tokens &= tokens - 1, place++) {
                const char* row = in.row(__ffs(tokens) - 1);
                const int col = base + 8 * lane_id();
                const LoadedEight halves[] = {{row, in.type, col, col < strip.cols}, {row, in.type, col + 256, col + 256 < strip.cols}};
#pragma unroll
                for (int i = 0; i < 2; i++) *reinterpret_cast<uint4*>(rows + offset_of(place, lane_id() + 32 * i)) = pack(kBF16, halves[i].values(in.type));
            }
            barriers.filled[turn % kTurns].arrive();
        }
    }

    INLINE void pass(const Strip& strip, const Band& band) {
        const int height = strip.height(), lane = lane_id();
        const char* column = band.first + 16 * lane;
        uint32_t places[8];
#pragma unroll
        for (int i = 0; i < 8; i++) places[i] = offset_of(band.place + __popc(band.rows & (1 << i) - 1), lane);
#pragma unroll 1
        for (int cols = strip.cols; cols > 0; cols -= kTurnCols, column += 2 * kTurnCols, turn++) {
            const uint32_t rows = shared_address(wait_for_room(height)) | start >> 31;  // adds 0, but ptxas cannot tell: see copy_async
            const int left = cols - 8 * lane;
            const char* from = column;
#pragma unroll
            for (int i = 0; i < 8; i++, from += band.pitch) {
                if ((i == 1 || i == 4) && band.rows >> i == 0) break;
                const bool wanted = band.rows >> i & 1;
                const uint32_t to = rows + places[i];
                if (wanted) copy_async(to, from, left > 0, policy);
                if (wanted && cols > 256) copy_async(to + 512, from + 512, left > 256, policy);
            }
            barriers.filled[turn % kTurns].arrive_after_copies();
        }
    }
};

// Lane 4g + q has rows g, g + 8 and g + 16, for tokens 2q and 2q + 1. Sums of rows and tokens that the strip lacks mean nothing.
template <int kGroups> struct StripSum {
    float2 groups[kGroups];
};

// The types of a strip's rows in the ring.
struct StripTypes {
    bool f16_weights, f16_inputs;  // else BF16; the second needs the first
};

// A warp takes 64 columns of each turn. Tensor cores truncate as they accumulate, so the long sum is kept outside them.
struct StripMultiplier : RingCursor {
    template <int kGroups> INLINE void pass(const Strip& strip, StripTypes types, int warp, StripSum<kGroups>& sum) {
        const int lane = lane_id(), token = lane % 8, height = strip.height();
        const uint32_t input = offset_of(strip.tokens >> token & 1 ? strip.place_of(token) : 0, 8 * warp + lane / 8);
        auto tile_at = [&](int first) { return offset_of(min(first + lane % 16, strip.rows - 1), 8 * warp + lane / 16); };
        const uint32_t tiles[] = {tile_at(0), tile_at(16)};
#pragma unroll 1
        for (int cols = strip.cols; cols > 0; cols -= kTurnCols, turn++) {
            const uint32_t first = shared_address(&ring[take(height)]);
            barriers.filled[turn % kTurns].wait(turn / kTurns);
            float step[2][4] = {};
            float2 scales = {1, 1};
            if (64 * warp < cols) {
                uint4 b[] = {load_matrices(first + input), load_matrices(first + (input ^ 64))};
                if (types.f16_weights && !types.f16_inputs) scales = convert_to_f16(b);
                if (types.f16_weights) multiply<kF16, kGroups>(step, first, tiles, b);
                else multiply<kBF16, kGroups>(step, first, tiles, b);
            }
            barriers.drained[turn % kTurns].arrive();
#pragma unroll
            for (int i = 0; i < kGroups; i++) {
                sum.groups[i].x = fmaf(step[i / 2][i % 2 * 2], scales.x, sum.groups[i].x);
                sum.groups[i].y = fmaf(step[i / 2][i % 2 * 2 + 1], scales.y, sum.groups[i].y);
            }
        }
    }

  private:
    template <Type kType, int kGroups> static INLINE void multiply(float (&step)[2][4], uint32_t first, const uint32_t (&tiles)[2], const uint4 (&b)[2]) {
#pragma unroll
        for (int i = 0; i < 4; i++)
#pragma unroll
            for (int tile = 0; 2 * tile < kGroups; tile++)
                mma<kType>(step[tile], load_matrices(first + (tiles[tile] ^ 32 * i)), i % 2 ? b[i / 2].z : b[i / 2].x, i % 2 ? b[i / 2].w : b[i / 2].y);
    }
};

// Adds up the warps' sums.
struct StripTotals {
    float sums[kStripWarps][kStripRows][kStripTokens];

    template <int kGroups> INLINE void put(int warp, const StripSum<kGroups>& sum) {
#pragma unroll
        for (int i = 0; i < kGroups; i++) reinterpret_cast<float2*>(sums[warp])[32 * i + lane_id()] = sum.groups[i];
    }
    template <int kGroups> INLINE void gather(int warp, const StripSum<kGroups>& sum) {
        sync_warps<1, kStripWarps>();  // the previous sums have been read
        put(warp, sum);
        sync_warps<1, kStripWarps>();
    }
    INLINE float at(int row, int token) const {
        float total = 0;
#pragma unroll
        for (int warp = 0; warp < kStripWarps; warp++) total += sums[warp][row][token];
        return total;
    }
};
