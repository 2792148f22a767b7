// Grouped products on Hopper. One block stays on each multiprocessor and claims items as it goes.
// An item is 256 weight rows (the M side of wgmma) by 16 to 160 slots (the N side).
//
//   warp 0      claims items, and describes each in shared memory
//   warp 1      streams weights into their ring with the tensor memory accelerator
//   warps 2, 3  gather the slots' input rows into theirs
//   warps 4-11  two warpgroups multiply, and write the results
//
// Both products of a layer can share the launch, so memory never idles between them. An item of the second
// waits for the items that write its input. Those were claimed earlier, by blocks that are running.
#pragma once
#include "products/hopper_update.cuh"

using Weights = WeightRing<Format>;
constexpr int kItems = 3;
// A block claims its next item once this many turns of weights remain to be asked for: early enough to hide
// the look-up, and late enough to keep the blocks level.
constexpr int kClaimAhead = Weights::kStages + 1;

struct Shared {
    InputRing inputs;  // first, since swizzled rows start on 1024 bytes
    alignas(1024) Weights weights;
    Staging staging[kMathWarps];
    Codebook<Format> codebook;
    HopperItem items[kItems];  // an item without columns ends the block's work
    Turns<InputRing::kStages> input_turns;
    Turns<Weights::kStages, Format::kPacked> weight_turns;
    Barrier item_found[kItems], item_ready[kItems], item_done[kItems], claim;
};
static_assert(sizeof(Shared) <= kHopperBytes && kHopperThreads == 128 + 32 * kMathWarps);

// Calls role for each item that the block claims, after waiting on the item's barrier. That is item_found for a role
// that needs only the item's weights, and item_ready for one that needs its slots too.
template <class Role> INLINE void follow_items(Shared& s, Barrier* barriers, Role role) {
    for (uint32_t n = 0;; n++) {
        barriers[n % kItems].wait(n / kItems);
        const HopperItem& item = s.items[n % kItems];
        if (item.columns == 0) return;
        role(item);
        s.item_done[n % kItems].arrive();
    }
}

// Warp 0 also counts finished items in global memory, for the blocks that wait for them. That needs a slow fence,
// which is why the multiplying warps do not do it.
INLINE void claim_items(const GroupedParams& p, Shared& s) {
    const bool leader = lane_id() == 0;
    auto claim = [&] { return leader ? atomicAdd(&p.list.header->claimed[p.begin], 1) : 0; };
    const int first_claim = claim();
    ListReader reader(p);
    bool more = true;
    for (uint32_t claimed = 0, retired = 0; more || retired < claimed;) {
        if (retired < claimed && s.item_done[retired % kItems].passed(retired / kItems)) {
            const HopperItem& item = s.items[retired++ % kItems];
            if (leader && item.product + 1 < p.end) increment_release(&p.list.finished[item.tile]);
            __syncwarp();
        } else if (more && claimed - retired < kItems && s.claim.passed(claimed - 1)) {
            HopperItem& item = s.items[claimed % kItems];
            const int index = uniform(claimed ? claim() : first_claim);
            more = index < reader.items();
            const int first_slot = more ? reader.locate(p, index, item) : 0;
            if (leader && more) Weights::prepare(item), prepare_update(p.products[item.product], item);
            if (leader && !more) item.columns = 0;
            s.item_found[claimed % kItems].arrive_as_warp();
            if (more) reader.spell_out(p, first_slot, item);
            s.item_ready[claimed % kItems].arrive();
            claimed += more;
        } else {
            __nanosleep(100);
        }
    }
}

INLINE void stream_weights(const GroupedParams& p, Shared& s) {
    uint32_t turn = 0;
    follow_items(s, s.item_found, [&](const HopperItem& item) {
        const int turns = ceil_div(item.cols, kStepCols * Weights::kStepsPerTurn);
        auto fill = s.weights.filler(item, p.products[item.product].second, item.tiles_in_run == 1 ? evict_first_policy() : evict_normal_policy());
        for (int i = 0; i < turns; i++, turn++) {
            if (i == max(turns - kClaimAhead, 0)) s.claim.arrive_as_warp();
            fill(turn, i * Weights::kStepsPerTurn, s.weight_turns.wait_drained(turn));
            __syncwarp();  // no lane may fall a whole phase behind a barrier that it waits on
        }
    });
}

INLINE void gather_inputs(const GroupedParams& p, Shared& s, int thread) {
    uint32_t turn = 0;
    follow_items(s, s.item_ready, [&](const HopperItem& item) {
        if (item.product > p.begin)
            while (load_acquire(&p.list.finished[item.tile]) < item.inputs) __nanosleep(64);
        s.inputs.fill(s.input_turns, turn, item, thread);
        gather_update(p.products[item.product], item, s.inputs, s.input_turns, turn, thread);
    });
}

// A multiplying warp's places in the two rings. All its lanes have the same values.
struct Multiplier {
    Shared& s;
    int warp;
    uint32_t input_turn = 0, weight_turn = 0;

    // Runs the narrowest loop that holds the item's columns.
    template <int kWidth = 16> INLINE void run(Sums<kColumns>& sums, int columns, bool gated, uint32_t steps) {
        if constexpr (kWidth < kColumns)
            if (columns > kWidth) return run<kWidth + 16>(sums, columns, gated, steps);
#pragma unroll
        for (int i = 0; i < kWidth / 2; i++) pin(sums[0][i] = 0), pin(sums[1][i] = 0);
        s.weights.multiply(sums, s.weight_turns, weight_turn, InputReader<kWidth>{s.inputs, s.input_turns, input_turn}, steps, gated, warp, s.codebook.bytes());
#pragma unroll
        for (int i = 0; i < kWidth / 2; i++) pin(sums[0][i]), pin(sums[1][i]);
    }
};

INLINE void compute_items(const GroupedParams& p, Shared& s, int warp) {
    Multiplier multiplier = {s, warp};
    follow_items(s, s.item_ready, [&](const HopperItem& item) __attribute__((always_inline)) {
        const Product& product = p.products[uniform(item.product)];
        multiplier.input_turn = uniform(multiplier.input_turn), multiplier.weight_turn = uniform(multiplier.weight_turn);
        Sums<kColumns> sums;  // sums past the item's columns stay unset, and unread
        multiplier.run(sums, uniform(item.columns), product.second, uniform(ceil_div(item.cols, kStepCols)));
        multiply_update(product, item, sums, s.inputs, s.input_turns, multiplier.input_turn, warp);
        write_item(product, item, sums, warp, s.staging[warp]);
    });
}

KERNEL __launch_bounds__(kHopperThreads, 1) grouped(const __grid_constant__ GroupedParams p) {
    Shared& s = *shared_as<Shared>();
    if (threadIdx.x == 0) {
        if (shared_address(&s) % 1024) __trap();
        s.input_turns.init(kGatherThreads), s.weight_turns.init(1), s.claim.init(1);
        for (int i = 0; i < kItems; i++) s.item_found[i].init(1), s.item_ready[i].init(32), s.item_done[i].init(32 + kGatherThreads + 32 * kMathWarps);
        fence_async_proxy();
    }
    s.codebook.load(p.products[p.begin].codebook);
    // The first items would otherwise wait for memory twice before their weights are asked for.
    if (const int expert = threadIdx.x / 6 * gridDim.x + blockIdx.x; expert < p.slots.hi - p.slots.lo)
        if (const Matrix* table = threadIdx.x % 2 ? p.products[p.begin].second : p.products[p.begin].first) prefetch_l2(&table[expert].tensor_map[threadIdx.x / 2 % 3 * 8]);
    __syncthreads();
    wait_for_previous_kernel();

    const int warp = warp_id();
    if (warp < 4) {
        shrink_registers<72>();
        if (warp == 0) claim_items(p, s);
        else if (warp == 1) stream_weights(p, s);
        else gather_inputs(p, s, threadIdx.x - 64);
    } else {
        grow_registers<216>();
        compute_items(p, s, warp - 4);
    }
}
