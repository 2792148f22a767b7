// Grouped products on Hopper. One block stays on each multiprocessor and claims items as it goes.
// An item is 256 weight rows (the M side of wgmma) by 16 to 160 slots (the N side).
//
//   warp 0      claims items and spells them out
//   warp 1      streams weights into the ring with the tensor memory accelerator
//   warps 2, 3  gather the slots' input rows into the ring
//   warps 4-11  two warpgroups multiply, and write the results
//
// Both products of a layer share the launch, so memory never idles between them. An item of the second
// waits for the items that write its input. Those were claimed earlier, by blocks that are running.
#include "epilogue.cuh"
#include "hopper.cuh"

constexpr int kColumns = 160, kBoxRows = 128, kStep = 64, kStages = 4;
constexpr int kGatherThreads = 64, kMathWarps = 8;
// A block claims its next item this many steps before it needs it: enough to hide the look-up, and late
// enough to keep the blocks level.
constexpr int kClaimAhead = 5;

struct Stage {
    uint16_t weights[2][kBoxRows][kStep];
    uint16_t inputs[kColumns][kStep];
};
static_assert(sizeof(Stage) % 1024 == 0, "the swizzle repeats every 1024 bytes");

struct Shared {
    Stage stages[kStages];
    Staging staging[kMathWarps];
    Item<kColumns> items[2];  // no columns: there are no more
    Barrier filled[kStages], drained[kStages];
    Barrier item_ready[2], item_done[2], claim;
};
static_assert(sizeof(Shared) <= 223 * 1024);

INLINE int steps_of(const Item<kColumns>& item) { return ceil_div(item.cols, kStep); }

// Calls role(item, first step of the ring) for each item that the block claims.
template <class Role> INLINE void follow_items(Shared& s, Role role) {
    for (uint32_t n = 0, step = 0;; n++) {
        s.item_ready[n % 2].wait(n / 2);
        const Item<kColumns>& item = s.items[n % 2];
        if (item.columns == 0) return;
        const int steps = steps_of(item);
        role(item, step, steps);
        s.item_done[n % 2].arrive_as_warp();
        step += steps;
    }
}

INLINE void claim_items(const GroupedParams& p, Shared& s) {
    const bool leader = lane_id() == 0;
    auto next = [&] { return __shfl_sync(kAllLanes, leader ? atomicAdd(&p.list.header->next_item, 1) : 0, 0); };
    ListReader reader(p);
    // A launch of the second product alone counts on from where the first left off, one miss for each block.
    const int base = p.begin ? p.list.header->items[0] + gridDim.x : 0;
    for (uint32_t n = 0;; n++) {
        Item<kColumns>& item = s.items[n % 2];
        const int index = next() - base;
        const bool more = index < reader.items();
        if (more) reader.read(p, index, item);
        if (leader && more) acquire_tensor_map(item.matrix[0]), acquire_tensor_map(item.matrix[1]);
        if (leader && !more) item.columns = 0;
        s.item_ready[n % 2].arrive_as_warp();

        // The fence of the release is slow, so this warp pays for it and the multiplying ones go on.
        if (n > 0) {
            const Item<kColumns>& previous = s.items[(n - 1) % 2];
            s.item_done[(n - 1) % 2].wait((n - 1) / 2);
            if (leader && previous.product + 1 < p.end) increment_release(&p.list.finished[previous.tile]);
            __syncwarp();
        }
        if (!more) return;
        s.claim.wait(n);
    }
}

INLINE void stream_weights(const GroupedParams& p, Shared& s) {
    follow_items(s, [&](const Item<kColumns>& item, uint32_t step, int steps) {
        if (lane_id() > 0) return;
        const Matrix *first = item.matrix[0], *second = item.matrix[1];
        const int row = item.first_channel, second_row = p.products[item.product].second ? row : row + kBoxRows;
        const uint64_t policy = item.tiles_in_run == 1 ? evict_first_policy() : evict_normal_policy();
        for (int k = 0; k < steps; k++, step++) {
            if (k == max(steps - kClaimAhead, 0)) s.claim.arrive();
            const int at = step % kStages;
            s.drained[at].wait(step / kStages - 1);
            s.filled[at].arrive_expecting(sizeof(Stage::weights));
            copy_box(s.stages[at].weights[0], first, k * kStep, row, s.filled[at], policy);
            copy_box(s.stages[at].weights[1], second, k * kStep, second_row, s.filled[at], policy);
        }
    });
}

// Columns past the item's last keep stale values. They reach only sums that are never written.
INLINE void gather_inputs(const GroupedParams& p, Shared& s, int thread) {
    const int column = thread / 8, chunk = thread % 8;
    follow_items(s, [&](const Item<kColumns>& item, uint32_t step, int steps) {
        const int passes = ceil_div(max(item.columns - column, 0), 8), cols = item.cols;
        const char* rows[kColumns / 8];
#pragma unroll
        for (int i = 0; i < kColumns / 8; i++) rows[i] = item.in[8 * i + column];
        if (item.product > p.begin)
            while (load_acquire(&p.list.finished[item.tile]) < item.inputs) __nanosleep(64);

        for (int k = 0; k < steps; k++, step++) {
            const int at = step % kStages, col = k * kStep + 8 * chunk;
            const uint32_t to = shared_address(&s.stages[at].inputs[column][8 * (chunk ^ column)]);
            const uint32_t offset = col < cols ? 2u * col : 0;
            s.drained[at].wait(step / kStages - 1);
#pragma unroll
            for (int i = 0; i < kColumns / 8; i++)
                if (i < passes) copy_async(to + 1024 * i, rows[i] + offset, col < cols);
            s.filled[at].arrive_after_copies();
        }
    });
}

// Runs the narrowest loop that holds the item's columns.
template <int kWidth = 16> INLINE void multiply(Shared& s, Sums<kColumns>& sums, int columns, bool gated, int group, uint32_t step, int steps) {
    if constexpr (kWidth < kColumns)
        if (columns > kWidth) return multiply<kWidth + 16>(s, sums, columns, gated, group, step, steps);
    // Gated: this warpgroup's 64 rows of each box. Otherwise: the even and the odd groups of 8 rows of its box.
    const Stage& stage = s.stages[0];
    const uint64_t first = operand_at(shared_address(gated ? stage.weights[0][64 * group] : stage.weights[group][0]), gated ? 1024 : 2048);
    const uint64_t second = first + (gated ? sizeof(stage.weights[0]) : 1024) / 16;
    const uint64_t inputs = operand_at(shared_address(stage.inputs), 1024);
#pragma unroll 1
    for (int k = 0; k < steps; k++, step++) {
        const int at = step % kStages;
        s.filled[at].wait(step / kStages);
#ifndef NO_PROXY_FENCE
        fence_async_proxy();  // the gathered rows came by ordinary copies
#endif
        wgmma_begin();
#pragma unroll
        for (int i = 0; i < kStep / 16; i++) {
            const uint32_t offset = at * (sizeof(Stage) / 16) + 2 * i;
            wgmma<kWeights, kWidth>(sums[0], first + offset, inputs + offset, k + i);
            wgmma<kWeights, kWidth>(sums[1], second + offset, inputs + offset, k + i);
        }
        wgmma_commit();
#ifdef LAG
        wgmma_wait<1>();
        if (k > 0 && lane_id() == 0) s.drained[(step - 1) % kStages].arrive();
    }
    wgmma_wait<0>();
    if (lane_id() == 0) s.drained[(step - 1) % kStages].arrive();
#else
        wgmma_wait<0>();  // the other warpgroup keeps the tensor cores busy meanwhile
        if (lane_id() == 0) s.drained[at].arrive();
    }
#endif
#pragma unroll
    for (int i = 0; i < kWidth / 2; i++) pin(sums[0][i]), pin(sums[1][i]);
}

INLINE void compute_items(const GroupedParams& p, Shared& s, int warp) {
    Sums<kColumns> sums = {};
    follow_items(s, [&](const Item<kColumns>& item, uint32_t step, int steps) {
        auto uniform = [](int value) { return __shfl_sync(kAllLanes, value, 0); };
        const Product& product = p.products[uniform(item.product)];
        multiply(s, sums, uniform(item.columns), product.second, warp / 4, uniform(step), uniform(steps));
        write_item(product, item, sums, warp, s.staging[warp]);
    });
}

KERNEL __launch_bounds__(384, 1) grouped_hopper(const __grid_constant__ GroupedParams p) {
    extern __shared__ __align__(1024) char memory[];
    Shared& s = *reinterpret_cast<Shared*>(memory);
    if (threadIdx.x == 0) {
        if (shared_address(memory) % 1024) __trap();
        for (int i = 0; i < kStages; i++) s.filled[i].init(1 + kGatherThreads), s.drained[i].init(kMathWarps);
        for (int i = 0; i < 2; i++) s.item_ready[i].init(1), s.item_done[i].init(1 + kGatherThreads / 32 + kMathWarps);
        s.claim.init(1);
        fence_async_proxy();
    }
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
