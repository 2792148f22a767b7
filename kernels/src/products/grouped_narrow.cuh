// Grouped products on Hopper for experts with few slots, where the time goes to reading and decoding the weights.
// It follows the same work list as grouped_hopper.cuh, with items of at most 16 slots. Their sums take so few registers
// that twice as many warps can multiply, with mma, and hide each other's waits.
//
//   warp 0      claims items, and describes each in shared memory
//   warp 1      streams weights into the ring
//   warp 2      gathers the slots' input rows into the ring
//   warp 3      counts finished items in global memory, for the blocks that wait for them
//   warps 4-19  each multiply a tile of the item's weights, or a part of one, and write the results in BF16
#pragma once
#include "epilogue/update.cuh"
#include "products/narrow_stage.cuh"
#include "route/mask.cuh"

namespace narrow {

constexpr int kQueued = 4;  // items that a block has claimed and not yet finished

struct Shared {
    static constexpr int kFitting = (kHopperBytes - (20 << 10) - Format::kCodebookBytes) / sizeof(Stage), kStages = kFitting < 6 ? kFitting : 6;
    Stage stages[kStages];
    Codebook<Format> codebook;
    float4 sums[kWarps][2][32];  // of each lane, for its upper and its lower row
    NarrowItem items[kQueued];  // an item without columns ends the block's work
    Barrier filled[kStages], drained[kStages];
    Barrier found[kQueued], ready[kQueued], written[kQueued], done[kQueued], claim;

    // Calls role for each item, after waiting for it to be found, which gives its weights, or ready, which gives its slots too.
    template <class Role> INLINE void follow(Barrier* barriers, Role role) {
        for (uint32_t n = 0;; n++) {
            barriers[n % kQueued].wait(n / kQueued);
            if (items[n % kQueued].columns == 0) return;
            role(items[n % kQueued], n);
        }
    }
};
static_assert(sizeof(Shared) <= kHopperBytes && kNarrowThreads == 32 * (4 + kWarps));

// A warp's place in the ring.
struct Cursor {
    int stage = 0, lap = 0;

    INLINE void advance() {
        if (++stage == Shared::kStages) stage = 0, lap++;
    }
};

INLINE void claim_items(const GroupedParams& p, Shared& s) {
    auto claim = [&] { return lane_id() == 0 ? atomicAdd(&p.list.header->claimed[p.begin], 1) : 0; };
    int index = claim();
    ListReader reader(p);
    for (uint32_t n = 0;; n++) {
        NarrowItem& item = s.items[n % kQueued];
        const bool more = (index = uniform(index)) < reader.items();
        const int first_slot = more ? reader.locate(p, index, item) : 0;
        if (lane_id() == 0 && more) Weights::prepare(item);
        if (lane_id() == 0 && !more) item.columns = 0;
        s.found[n % kQueued].arrive_as_warp();
        if (more) reader.spell_out(p, first_slot, item);
        s.ready[n % kQueued].arrive();
        if (!more) return;
        s.claim.wait(n);
        s.done[(n + 1) % kQueued].wait((n + 1) / kQueued - 1);
        index = claim();
    }
}

INLINE void stream_weights(const GroupedParams& p, Shared& s) {
    // The next item is claimed once so many turns remain to be asked for: early enough to hide the look-up, and late
    // enough to keep the blocks level.
    constexpr int kClaimAhead = Format::kPacked ? 2 : 1;
    Cursor at;
    s.follow(s.found, [&](const NarrowItem& item, uint32_t n) {
        const Weights::Source source(item, p.products[item.product]);
        const int turns = (ceil_div(item.cols, kPieceCols) - 1 >> p.products[item.product].split) + 1;
        s.done[n % kQueued].arrive();
        for (int turn = 0; turn < turns; turn++, at.advance()) {
            if (turn == max(turns - kClaimAhead, 0)) s.claim.arrive_as_warp();
            s.drained[at.stage].wait(at.lap - 1);
            s.stages[at.stage].weights.fill(source, turn, s.filled[at.stage]);
            __syncwarp();  // no lane may fall a whole phase behind a barrier that it waits on
        }
    });
}

// An item of the second product waits for the items that write its input. Those were claimed earlier, by running blocks.
INLINE void gather_inputs(const GroupedParams& p, Shared& s) {
    Cursor at;
    s.follow(s.ready, [&](const NarrowItem& item, uint32_t n) {
        if (item.product > p.begin)
            while (load_acquire(&p.list.finished[item.tile]) < item.inputs) {}
        const int split = p.products[item.product].split;
        for (int first = 0; first < item.cols; first += kPieceCols << split, at.advance()) {
            s.drained[at.stage].wait(at.lap - 1);
            s.stages[at.stage].inputs.fill(item, first, split);
            s.filled[at.stage].arrive_after_copies();
        }
        s.done[n % kQueued].arrive();
    });
}

// Counting needs a slow fence, which is why no other warp does it.
INLINE void count_items(const GroupedParams& p, Shared& s) {
    s.follow(s.found, [&](const NarrowItem& item, uint32_t n) {
        s.written[n % kQueued].wait(n / kQueued);
        if (lane_id() == 0 && item.product + 1 < p.end) increment_release(&p.list.finished[item.tile]);
        s.done[n % kQueued].arrive();
    });
}

// One warp's part of a tile of an item. Lane 4g + q holds, in sums[j][2h + i], row 8h + g for column 8j + 2q + i.
struct Tile {
    const Product& product;
    const NarrowItem& item;
    const int warp, split, gated;
    const int crew;  // the warps that have the same channels: all parts of gate and up, or of one tile
    const int channel;
    float biases[2][2], sums[2][4] = {};

    INLINE Tile(const Product& product, const NarrowItem& item, int warp)
        : product(product), item(item), warp(warp), split(Format::kPacked ? product.split : 0), gated(product.second != nullptr),
          crew(warp >> split + gated), channel(item.first_channel + 16 * crew) {
#pragma unroll
        for (int i = 0; i < 4; i++) biases[i / 2][i % 2] = bias_at(item.bias[i / 2], channel + i % 2 * 8 + lane_id() / 4, item.rows);
    }

    INLINE void multiply(Shared& s, Cursor& at) {
        const bool real = channel < item.rows, both = item.columns > 8;
        const int place = Weights::place_of(warp, gated), part = warp & (1 << split) - 1;
        const uint32_t row = (InputStage::first_row(part, split) + lane_id() % 8) % kNarrowTileSlots;
#pragma unroll 1
        for (int left = item.cols; left > 0; left -= kPieceCols << split, at.advance()) {
            const Stage& stage = s.stages[at.stage];
            const int cols = real ? left - part * kPieceCols : 0;
            auto step = [&](int n, bool both) {
                const Fragments a = stage.weights.read(place, n, s.codebook.bytes());
                multiply_step(sums[0], a, stage.inputs.read(row, n));
                if (both) multiply_step(sums[1], a, stage.inputs.read(row + 8, n));
            };
            s.filled[at.stage].wait(at.lap);
            if (!both && cols > kPieceCols - kStepCols) {
#pragma unroll
                for (int n = 0; n < Weights::kSteps; n++) step(n, false);
            } else {
#pragma unroll 1
                for (int n = 0; n < Weights::kSteps && n * kStepCols < cols; n++) step(n, both);
            }
            s.drained[at.stage].arrive();
        }
    }

    // The warp with a tile's first part adds its low-rank update.
    INLINE int side() const { return warp >> split & gated; }
    INLINE bool has_first_part() const { return (warp & (1 << split) - 1) == 0; }
    INLINE void prefetch_update() const {
        if (has_updates(product) && has_first_part()) prefetch_tile_update(product, item, side(), channel);
    }
    INLINE void add_update() {
        if (!has_updates(product)) return;
        auto& all = reinterpret_cast<float(&)[8]>(sums);
        apply_own_factor(all, item.own_factor[side()]);
        if (has_first_part()) add_tile_update(product, item, side(), channel, all);
    }

    // The crew's first two warps add up its sums, and each finishes eight of the channels.
    INLINE void write(Shared& s) const {
        const int lane = lane_id(), members = 1 << split + gated, leader = crew * members;
        auto sync_crew = [&] { members == 1 ? __syncwarp() : sync_threads(1 + crew, 32 * members); };
        sync_crew();  // the previous item's sums have been read
#pragma unroll
        for (int h = 0; h < 2; h++) s.sums[warp][h][lane] = {sums[0][2 * h], sums[0][2 * h + 1], sums[1][2 * h], sums[1][2 * h + 1]};
        sync_crew();
        const bool activates = gated || product.ungated;
        const int end = activates ? round_up(item.rows, 8) : item.rows;  // such rows are padded with zeros
        auto column = [&](int i) { return i / 2 * 8 + lane % 4 * 2 + i % 2; };
#pragma unroll 1
        for (int h = warp - leader; h < 2; h += members) {
            auto total = [&](int side, float (&values)[4]) {
                float4 sum = {};
#pragma unroll 1
                for (int part = 0; part < 1 << split; part++) {
                    const float4 more = s.sums[leader + (side << split) + part][h][lane];
                    sum.x += more.x, sum.y += more.y, sum.z += more.z, sum.w += more.w;
                }
                const float factor = item.factor[side] * sum_factor<Format>(), four[] = {sum.x, sum.y, sum.z, sum.w};
#pragma unroll
                for (int i = 0; i < 4; i++) values[i] = fmaf(four[i], factor * item.scale[column(i)], h ? biases[side][1] : biases[side][0]);
            };
            float values[4], up[] = {1, 1, 1, 1};  // an ungated expert is a gated one whose second factor is 1
            total(0, values);
            if (gated) total(1, up);
            if (gated && is_swiglu(product.activation)) {
#pragma unroll
                for (int i = 0; i < 4; i++) values[i] = swiglu(product.activation, values[i], up[i]);
            } else if (activates) {
                activate_gated(product.activation, values, up);
            }
            const int row = channel + 8 * h + lane / 4;
#pragma unroll
            for (int i = 0; i < 4; i++)
                if (column(i) < item.columns && row < end) store(item.out[column(i)], kBF16, row, row < item.rows ? values[i] : 0);
        }
    }

  private:
    INLINE void multiply_step(float (&to)[4], const Fragments& a, InputStep b) const {
        auto add = [&](float* sums) {
#pragma unroll
            for (int i = 0; i < 2; i++) {
                mma<Format::kOperand>(sums, a.operands[2 * i], b.halves[i].x, b.halves[i].y);
                mma<Format::kOperand>(sums, a.operands[2 * i + 1], b.halves[i].z, b.halves[i].w);
            }
        };
        if constexpr (Format::kOperand == kF16) {  // its input may be BF16, which spares the hidden rows a launch that converts them
            const float2 scales = product.in.type == kF16 ? float2{1, 1} : convert_to_f16(b.halves);
            float step[4] = {};
            add(step);
#pragma unroll
            for (int i = 0; i < 4; i++) to[i] = fmaf(step[i], i % 2 ? scales.y : scales.x, to[i]);
        } else {
            add(to);
        }
    }
};

INLINE void compute_items(const GroupedParams& p, Shared& s, int warp) {
    constexpr int kAllCrews = 15;  // a named barrier that no crew has
    Cursor at;
    int product = p.begin;
    s.follow(s.ready, [&](const NarrowItem& item, uint32_t n) {
        Tile tile(p.products[item.product], item, warp);
        tile.prefetch_update();
        tile.multiply(s, at);
        tile.add_update();
        // Another product has other crews, which reuse the barriers and the sums of the old ones.
        if (item.product != product) sync_threads(kAllCrews, 32 * kWarps);
        product = item.product;
        tile.write(s);
        s.written[n % kQueued].arrive();
    });
}

// Memory idles while the work list is built, but the slots are known by then. So each block brings a stretch of some
// slot's weights into L2, where the item that needs it will find it.
INLINE void prefetch_weights(const GroupedParams& p) {
    constexpr uint32_t kBytes = 16 << 10;
    const int expert = mask_range(p.slots.work[blockIdx.x % p.slots.count()], p.slots.lo, p.slots.hi);
    if (expert == kSkip) return;
    const Matrix& m = p.products[p.begin].first[expert];
    const int stretches = (Format::kPacked ? m.rows / 16 : m.rows - 1) * m.pitch / kBytes;
    if (stretches > 0) prefetch_stretch(m.data + int64_t(blockIdx.x % stretches) * kBytes, kBytes);
}

}  // namespace narrow

KERNEL __launch_bounds__(kNarrowThreads, 1) grouped_narrow(const __grid_constant__ GroupedParams p) {
    auto& s = *shared_as<narrow::Shared>();
    if (const int i = threadIdx.x; i < 32) {
        if (shared_address(&s) % 1024) __trap();
        if (i < s.kStages) s.filled[i].init(1 + 32), s.drained[i].init(32 * narrow::kWarps);
        if (i < narrow::kQueued) s.found[i].init(1), s.ready[i].init(32), s.written[i].init(32 * narrow::kWarps), s.done[i].init(3 * 32);
        if (i == 0) s.claim.init(1);
        fence_async_proxy();
    }
    s.codebook.load(p.products[p.begin].codebook);
    // The first items would otherwise wait for memory twice before their weights are asked for.
    if (const int expert = threadIdx.x / 9 * gridDim.x + blockIdx.x, n = threadIdx.x % 3; expert < p.slots.hi - p.slots.lo)
        if (const Matrix* table = n == 0 ? p.products[p.begin].first : n == 1 ? p.products[p.begin].second : p.products[p.end - 1].first)
            prefetch_l2(&table[expert].tensor_map[threadIdx.x / 3 % 3 * 8]);
    __syncthreads();
    if (warp_id() == 3) narrow::prefetch_weights(p);
    wait_for_previous_kernel();

    const int warp = warp_id();
    if (warp == 0) narrow::claim_items(p, s);
    else if (warp == 1) narrow::stream_weights(p, s);
    else if (warp == 2) narrow::gather_inputs(p, s);
    else if (warp == 3) narrow::count_items(p, s);
    else narrow::compute_items(p, s, warp - 4);
}
