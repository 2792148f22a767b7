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
//
// With many slots for each expert, dense weights are multiplied by pairs of blocks (kBlocks is 2). A pair shares an item of
// twice the slots, and each copy of its weights lands in both blocks, which halves the weights' traffic.
#pragma once
#include "products/hopper_update.cuh"

constexpr int kItems = 3;
// A block claims its next item once this many turns of weights remain to be asked for: early enough to hide
// the look-up, and late enough to keep the blocks level.
constexpr int kClaimAhead = WeightRing<Format>::kStages + 1;

template <int kBlocks> struct Shared {
    using Weights = WeightRing<Format, kBlocks>;
    InputRing inputs;  // first, since swizzled rows start on 1024 bytes
    alignas(1024) Weights weights;
    Staging staging[kMathWarps];
    Codebook<Format> codebook;
    HopperItem items[kItems];  // an item without columns ends the block's work
    Turns<InputRing::kStages> input_turns;
    Turns<Weights::kStages, Format::kPacked> weight_turns;
    Barrier item_found[kItems], item_ready[kItems], item_done[kItems], claim;
    Barrier index_sent[kItems];
    int indices[kItems];  // of the items, in the second block of a pair
};
static_assert(sizeof(Shared<1>) <= kHopperBytes && kHopperThreads == 128 + 32 * kMathWarps);

// Calls role for each item that the block claims, after waiting on the item's barrier. That is item_found for a role
// that needs only the item's weights, and item_ready for one that needs its slots too.
template <int kBlocks, class Role> INLINE void follow_items(Shared<kBlocks>& s, Barrier* barriers, Role role) {
    for (uint32_t n = 0;; n = uniform(n + 1)) {
        barriers[n % kItems].wait(n / kItems);
        const HopperItem& item = s.items[n % kItems];
        if (item.columns == 0) return;
        role(item);
        s.item_done[n % kItems].arrive();
    }
}

// The first block of a pair claims for both. It sends an index only after retiring the item that last had that place.
// That item had weights from the other block, which has therefore read the earlier index.
//
// Warp 0 also counts finished items in global memory, for the blocks that wait for them. That needs a slow fence,
// which is why the multiplying warps do not do it.
template <int kBlocks> INLINE void claim_items(const GroupedParams& p, Shared<kBlocks>& s) {
    const bool leader = lane_id() == 0;
    const int rank = kBlocks > 1 ? rank_in_cluster() : 0;
    auto claim = [&] { return leader && rank == 0 ? atomicAdd(&p.list.header->claimed[p.begin], 1) : 0; };
    const int first_claim = claim();
    ListReader reader(p);
    bool more = true;
    for (uint32_t claimed = 0, retired = 0; more || retired < claimed;) {
        if (retired < claimed && s.item_done[retired % kItems].passed(retired / kItems)) {
            const HopperItem& item = s.items[retired++ % kItems];
            if (leader && item.product + 1 < p.end) increment_release(&p.list.finished[item.tile]);
            __syncwarp();
        } else if (more && claimed - retired < kItems && (rank == 0 ? s.claim.passed(claimed - 1) : s.index_sent[claimed % kItems].passed(claimed / kItems))) {
            HopperItem& item = s.items[claimed % kItems];
            const int index = rank == 0 ? uniform(claimed ? claim() : first_claim) : s.indices[claimed % kItems];
            if (kBlocks > 1 && rank == 0 && leader) send_word(1, &s.indices[claimed % kItems], index, s.index_sent[claimed % kItems]);
            more = index < reader.items();
            const int first_slot = more ? reader.locate<kBlocks>(p, index, item, rank) : 0;
            if (leader && more) s.weights.prepare(item), prepare_update(p.products[item.product], item);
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

template <int kBlocks> INLINE void stream_weights(const GroupedParams& p, Shared<kBlocks>& s) {
    uint32_t turn = 0;
    follow_items(s, s.item_found, [&](const HopperItem& item) {
        const int turns = ceil_div(item.cols, kStepCols * s.weights.kStepsPerTurn);
        auto fill = s.weights.filler(item, p.products[item.product].second, item.tiles_in_run == 1 ? evict_first_policy() : evict_normal_policy());
        for (int i = 0; i < turns; i++, turn++) {
            if (i == max(turns - kClaimAhead, 0)) s.claim.arrive_as_warp();
            fill(turn, i * s.weights.kStepsPerTurn, s.weight_turns.wait_drained(turn));
            __syncwarp();  // no lane may fall a whole phase behind a barrier that it waits on
        }
    });
}

template <int kBlocks> INLINE void gather_inputs(const GroupedParams& p, Shared<kBlocks>& s, int thread) {
    uint32_t turn = 0;
    follow_items(s, s.item_ready, [&](const HopperItem& item) __attribute__((always_inline)) {
        if (item.product > p.begin)
            while (load_acquire(&p.list.finished[item.tile]) < item.inputs) __nanosleep(64);
        s.inputs.fill(s.input_turns, turn, item, uniform(item.columns), thread);
        gather_update(p.products[item.product], item, s.inputs, s.input_turns, turn, thread);
    });
}

// A multiplying warp's places in the two rings. All its lanes have the same values.
template <int kBlocks> struct Multiplier {
    Shared<kBlocks>& s;
    int warp;
    uint32_t input_turn = 0, weight_turn = 0;

    // How much wider the next loop is. Each loop of packed weights has its own decoding, so they get fewer.
    static __host__ __device__ constexpr int grain(int width) { return !Format::kPacked && width >= 80 ? 8 : 16; }

    // Runs the narrowest loop that holds the item's columns.
    template <int kLeast = 16, int kMost = kColumns> INLINE void run(Sums<kColumns>& sums, int columns, bool gated, uint32_t steps) {
        constexpr int kMiddle = kLeast + (kMost - kLeast) / 2 / grain(kLeast) * grain(kLeast);
        if constexpr (kLeast == kMost) multiply<kMost>(sums, gated, steps);
        else if (columns <= kMiddle) run<kLeast, kMiddle>(sums, columns, gated, steps);
        else run<kMiddle + grain(kMiddle), kMost>(sums, columns, gated, steps);
    }

    template <int kWidth> INLINE void multiply(Sums<kColumns>& sums, bool gated, uint32_t steps) {
#pragma unroll
        for (int i = 0; i < kWidth / 2; i += 2) clear_two(&sums[0][i]), clear_two(&sums[1][i]);
        s.weights.multiply(sums, s.weight_turns, weight_turn, InputReader<kWidth>{s.inputs, s.input_turns, input_turn}, steps, gated, warp, s.codebook.bytes());
#pragma unroll
        for (int i = 0; i < kWidth / 2; i++) pin(sums[0][i]), pin(sums[1][i]);
    }
};

template <int kBlocks> INLINE void compute_items(const GroupedParams& p, Shared<kBlocks>& s, int warp) {
    Multiplier<kBlocks> multiplier = {s, warp};
    follow_items(s, s.item_ready, [&](const HopperItem& item) __attribute__((always_inline)) {
        const Product& product = p.products[uniform(item.product)];
        multiplier.input_turn = uniform(multiplier.input_turn), multiplier.weight_turn = uniform(multiplier.weight_turn);
        Sums<kColumns> sums;  // sums past the item's columns stay unset, and unread
        multiplier.run(sums, uniform(item.columns), product.second, uniform(ceil_div(item.cols, kStepCols)));
        multiply_update(product, item, sums, s.inputs, s.input_turns, multiplier.input_turn, warp);
        write_item(product, item, sums, warp, s.staging[warp]);
    });
}

template <int kBlocks> INLINE void run_roles(const GroupedParams& p) {
    Shared<kBlocks>& s = *shared_as<Shared<kBlocks>>();
    if (threadIdx.x == 0) {
        if (shared_address(&s) % 1024) __trap();
        s.input_turns.init(kGatherThreads), s.weight_turns.init(1, kBlocks), s.claim.init(1);
        for (int i = 0; i < kItems; i++) {
            s.index_sent[i].init(1), s.item_found[i].init(1), s.item_ready[i].init(32);
            s.item_done[i].init(32 + kGatherThreads + 32 * kMathWarps);
        }
        fence_async_proxy();
    }
    s.codebook.load(p.products[p.begin].codebook);
    // The first items would otherwise wait for memory twice before their weights are asked for.
    if (const int expert = threadIdx.x / 6 * gridDim.x + blockIdx.x; expert < p.slots.hi - p.slots.lo)
        if (const Matrix* table = threadIdx.x % 2 ? p.products[p.begin].second : p.products[p.begin].first) prefetch_l2(&table[expert].tensor_map[threadIdx.x / 2 % 3 * 8]);
    kBlocks > 1 ? sync_cluster() : __syncthreads();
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
    if (kBlocks > 1) sync_cluster();  // the other block may still arrive at this one's barriers
}

KERNEL __launch_bounds__(kHopperThreads, 1) grouped(const __grid_constant__ GroupedParams p) { run_roles<1>(p); }

// It is never launched for packed weights.
KERNEL __cluster_dims__(2, 1, 1) __launch_bounds__(kHopperThreads, 1) grouped_pairs(const __grid_constant__ GroupedParams p) {
    if constexpr (!Format::kPacked) run_roles<Format::kPacked ? 1 : 2>(p);
}
