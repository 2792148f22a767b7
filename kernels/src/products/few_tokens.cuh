// Products for a few tokens, where the time goes to reading the weights and to the gaps between kernels.
// There is no work list: every block looks up the slots for itself, and can even choose the experts. It takes a
// share of the tiles, and cuts each into p.parts jobs. Those parts depend only on shapes, so no token's bits depend
// on where the others went.
//
// With low-rank updates, the kernel in front computes only A·v, which is not needed until the end. So the two run side by side.
#pragma once
#include "epilogue/update.cuh"
#include "products/few_jobs.cuh"
#include "route/select.cuh"

static_assert(kFewSlots <= 32 && kFewJobs <= kFewThreads && kFewChoosing <= kFewWarps, "a lane for each slot, a thread for each job and a warp for each token");

#if __CUDA_ARCH__ >= 900
constexpr int kProductBytes = kFewProductHopperBytes;
#else
constexpr int kProductBytes = kFewBytes;
#endif

template <int kBytes> struct FewShared {
    Rings<kBytes - (20 << 10)> rings;
    struct Slot {
        struct Side {
            const char* data;
            const float* bias;
            int64_t pitch;
            float factor;
            int rank;
            const uint16_t* b;

            static INLINE Side of(const Matrix& m) { return {m.data, m.bias, m.pitch, weight_factor(m), kTakesUpdates ? m.rank : 0, kTakesUpdates ? row_of_b(m, 0) : nullptr}; }
            INLINE UpdateRows update() const { return {b, rank}; }
        } sides[2];      // the second is the first again unless the product is gated
        int rows, cols;  // none, if this launch has no product for the slot
        int work;
    } slots[kFewSlots];
    Choice<kFewSlots> choices[kFewChoosing];

    // Fills in `slots`, routing the tokens first if p.selection asks for that. All threads call this. Exactly one block
    // of one kernel must publish, which writes the routing to global memory.
    INLINE void look_up(const FewParams& p, const RouterConstants& router, bool publish) {
        auto describe = [&](int slot, int work, float = 0) {
            Slot found = {{}, 0, 0, work};
            if (const int expert = mask_range(work, p.slots.lo, p.slots.hi); expert != kSkip) {
                const Matrix &a = p.product.first[expert], &b = p.product.second ? p.product.second[expert] : a;
                found = {{Slot::Side::of(a), Slot::Side::of(b)}, a.rows, a.cols, work};
            }
            slots[slot] = found;
        };
        const int token = warp_id();
        if (p.selection.pools && token < p.slots.tokens)
            select_token<Rules::kInRegisters>(p.selection, router, {token, &p.selection.own_logits.at<float>(token), choices[token].tables(), publish, publish}, describe);
        if (!p.selection.pools && threadIdx.x < p.slots.count()) describe(threadIdx.x, p.slots.work[threadIdx.x]);
        __syncthreads();
    }

    INLINE bool computes(const FewParams& p, int slot) const { return slot < p.slots.count() && slots[slot].rows > 0; }

    INLINE void set_job(const FewParams& p, int job, int slot, int side, int first_row, int part) {
        const Slot& s = slots[slot];
        const int begin = part * p.part_cols;
        rings.jobs[job] = {s.sides[side].data + (Format::kPacked ? first_row / 16 : first_row) * s.sides[side].pitch,
                           rows_of(p.product, p.slots, slot).in,
                           s.sides[side].pitch,
                           begin,
                           begin + min(s.cols - begin, p.part_cols),
                           s.rows - 1 - first_row,
                           slot};
        if (has_updates(p.product) && part == 0) s.sides[side].update().prefetch_tile(first_row);
    }
};
static_assert(sizeof(FewShared<kProductBytes>) <= kProductBytes && sizeof(FewShared<kFewBytes>) <= kFewBytes);

// This block's equal share of `total` tiles.
struct Share {
    int first, count;

    INLINE Share(uint32_t total) {
        const uint32_t each = total / gridDim.x, more = total - each * gridDim.x;
        first = blockIdx.x * each + min(blockIdx.x, more), count = each + (blockIdx.x < more);
    }
};

// One product. Its tiles are counted over all the slots.
KERNEL __launch_bounds__(kFewThreads, 2) few_product(const __grid_constant__ FewParams p) {
    auto& s = *shared_as<FewShared<kProductBytes>>();
    const Product& product = p.product;
    const RouterConstants router(p.selection);
    s.rings.codebook.load(product.codebook);
    if (const int expert = blockIdx.x * blockDim.x + threadIdx.x; expert < p.slots.hi - p.slots.lo) {
        prefetch_l2(&product.first[expert].data);
        if (product.second) prefetch_l2(&product.second[expert].data);
    }
    if (!has_updates(product)) wait_for_previous_kernel();
    s.look_up(p, router, blockIdx.x == gridDim.x - 1);

    const Share share(__reduce_add_sync(kAllLanes, lane_id() < p.slots.count() ? ceil_div(s.slots[lane_id()].rows, 16) : 0));
    const int sides = product.second ? 2 : 1, jobs = share.count * sides * p.parts;
    if (const uint32_t job = threadIdx.x; job < jobs) {
        const int matrix = job / p.parts;
        int slot = 0, tile = share.first + (matrix >> sides - 1);
#pragma unroll 1
        for (; tile >= ceil_div(s.slots[slot].rows, 16); slot++) tile -= ceil_div(s.slots[slot].rows, 16);
        s.set_job(p, job, slot, matrix & sides - 1, 16 * tile, job - matrix * p.parts);
    }
    __syncthreads();
    const auto next = s.rings.start(jobs, true, true);
    s.rings.run(jobs, next, s.computes(p, lane_id()) ? scale_of(product, p.slots, lane_id()) : 0);
    if (has_updates(product)) wait_for_previous_kernel();
    __syncthreads();

    for (int tile = threadIdx.x / 16; tile < share.count; tile += blockDim.x / 16) {
        const Job& first = s.rings.jobs[tile * sides * p.parts];
        const auto& slot = s.slots[first.slot];
        const int row = threadIdx.x % 16, channel = slot.rows - 1 - first.last_row + row;
        auto total = [&](int side) {
            float rest = bias_at(slot.sides[side].bias, channel, slot.rows);
            if (has_updates(product)) rest += slot.sides[side].update().value(product, p.slots, first.slot, side, channel);
            return fmaf(s.rings.sum((tile * sides + side) * p.parts, p.parts, row), slot.sides[side].factor, rest);
        };
        char* out = rows_of(product, p.slots, first.slot).out;
        const bool activates = product.second || product.ungated;
        if (channel < slot.rows) {
            const float value = total(0);
            store(out, product.out.type, channel, activates ? activate(product.activation, product.ungated, value, product.second ? total(1) : 0) : value);
        } else if (activates && channel < round_up(slot.rows, 8)) {
            store(out, kBF16, channel, 0);
        }
    }
}

// The last product of a layer, and the sum over its slots. A block takes the same tiles of every slot.
// The logits, or the slots, were complete before the previous kernel began. So this kernel routes, and starts to copy
// its weights, before it waits for that one.
KERNEL __launch_bounds__(kFewThreads, 2) few_sum(const __grid_constant__ FewSumParams params) {
    const FewParams& p = params.few;
    const CombineParams& sum = params.sum;
    auto& s = *shared_as<FewShared<kFewBytes>>();
    s.rings.codebook.load(p.product.codebook);
    s.look_up(p, RouterConstants(p.selection), false);

    const Share share(ceil_div(sum.width, 16));
    const int slots = p.slots.count(), jobs = share.count * slots * p.parts;
    if (const uint32_t job = threadIdx.x; job < jobs) s.set_job(p, job, job / p.parts % slots, 0, 16 * (share.first + job / p.parts / slots), job % p.parts);
    __syncthreads();
    s.rings.start(jobs, true, false);
    const int row = threadIdx.x % 16, token = threadIdx.x / 16 % sum.tokens, tile = threadIdx.x / 16 / sum.tokens;
    const int channel = 16 * (share.first + tile) + row;
    const bool writes = tile < share.count && channel < sum.width;
    if (!has_updates(p.product)) wait_for_previous_kernel();

    const float* weights = reinterpret_cast<const float*>(sum.weights.data);
    const auto next = s.rings.start(jobs, false, true);
    const int own = lane_id();
    const float factor = writes ? factor_of(sum, token) : 1;
    s.rings.run(jobs, next, s.computes(p, own) ? weights[own] * scale_of(p.product, p.slots, own) * s.slots[own].sides[0].factor : 0);
    if (has_updates(p.product)) {
        wait_for_previous_kernel();
        __syncthreads();
#pragma unroll 1
        for (int i = threadIdx.x / 16; i < share.count * slots; i += blockDim.x / 16)
            if (const int slot = i % slots; s.computes(p, slot))
                s.rings.results[i * p.parts][row] += weights[slot] * s.slots[slot].sides[0].update().value(p.product, p.slots, slot, 0, 16 * (share.first + i / slots) + row);
    }

    // The part of an output value that needs no product: biases, identity experts, and the output's old value.
    float rest = writes && sum.accumulate ? load(sum.out.row(token), sum.out.type, channel) : 0;
    for (int slot = token * sum.slots; writes && slot < (token + 1) * sum.slots; slot++) {
        if (s.slots[slot].work == kIdentityWork) rest = fmaf(weights[slot], load(sum.identity.row(token), sum.identity.type, channel), rest);
        if (const float* bias = s.slots[slot].sides[0].bias) rest = fmaf(weights[slot], bias[channel], rest);
    }
    __syncthreads();
    if (writes) store(sum.out.row(token), sum.out.type, channel, fmaf(s.rings.sum((tile * slots + token * sum.slots) * p.parts, sum.slots * p.parts, row), factor, rest));
}
