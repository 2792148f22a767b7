// Hopper's grouped products with E4M3 on both sides, at twice the rate of BF16. Items and the warps' roles are those of
// grouped_hopper.cuh. The including file defines Weights, which turns a step of packed weights into Operands.
//
// An item's input is either rows that stage_e4m3 wrote, each under one scale, or the panels of epilogue/fp8_hidden.cuh.
// The sums are counted in units of the latest scales, and converted before each step that changes one. That takes a
// quarter as long as the step's wgmma, and does not hide behind the other warpgroup's.
#pragma once
#include "epilogue/fp8_hidden.cuh"
#include "ptx/wgmma.cuh"

constexpr int kColumns = kFp8TileSlots, kMathWarps = 8, kFetchThreads = 64, kItems = 3;
constexpr int kTileBytes = kFp8StepCols / Weights::U::kColumns * Weights::U::kBytes;  // of one step

struct Fp8Item : Item<kColumns> {
    int steps;
    bool reads_panels;
};

// A ring whose stages each hold one step. Turns count up over all the items of a block.
template <class Stage, int kCount> struct Ring {
    static constexpr int kStages = kCount;
    Stage stages[kStages];
    Barrier filled[kStages], drained[kStages];

    INLINE void init(int fillers) {
        for (int i = 0; i < kStages; i++) filled[i].init(fillers), drained[i].init(32 * kMathWarps);
    }
    INLINE void release(int stage) { drained[stage].arrive(); }
};

// A place in a ring.
template <int kStages> struct Cursor {
    uint32_t stage = 0, lap = 0;

    INLINE void advance() {
        const bool wraps = stage == kStages - 1;
        stage = wraps ? 0 : stage + 1, lap += wraps;
    }
};

using InputRing = Ring<char[kColumns][kFp8StepCols], 5>;
using WeightRing = Ring<char[kMathWarps][2][kTileBytes], Format::kBits == 8 ? 3 : 5>;

struct Shared {
    InputRing inputs;  // first, since swizzled rows start on 1024 bytes
    alignas(128) WeightRing weights;
    // With a panel come the factors that convert each column's sums. Lane 4g + q finds those of its columns in row q.
    alignas(16) float ratios[InputRing::kStages][4][kColumns / 4];
    alignas(8) uint32_t converts[InputRing::kStages][kFetchThreads / 32];  // whether any factor from each fetching warp matters
    Weights decoder;
    Staging staging[kMathWarps];
    Largest<kColumns> largest[2];
    Fp8Item items[kItems];  // an item without columns ends the block's work
    Barrier item_found[kItems], item_ready[kItems], item_done[kItems], claim;
};
static_assert(sizeof(Shared) <= kHopperBytes);

template <class Role> INLINE void follow_items(Shared& s, Barrier* barriers, Role role) {
    for (uint32_t n = 0;; n++) {
        barriers[n % kItems].wait(n / kItems);
        Fp8Item& item = s.items[n % kItems];
        if (item.columns == 0) return;
        role(item);
        s.item_done[n % kItems].arrive();
    }
}

INLINE void claim_items(const GroupedParams& p, Shared& s) {
    const bool leader = lane_id() == 0;
    auto claim = [&] { return leader ? atomicAdd(&p.list.header->claimed[p.begin], 1) : 0; };
    const int first_claim = claim();
    ListReader reader(p);
    bool more = true;
    for (uint32_t claimed = 0, retired = 0; more || retired < claimed;) {
        if (retired < claimed && s.item_done[retired % kItems].passed(retired / kItems)) {
            const Fp8Item& item = s.items[retired++ % kItems];
            if (leader && item.product + 1 < p.end) increment_release(&p.list.finished[item.tile]);
            __syncwarp();
        } else if (more && claimed - retired < kItems && s.claim.passed(claimed - 1)) {
            Fp8Item& item = s.items[claimed % kItems];
            const int index = uniform(claimed ? claim() : first_claim);
            more = index < reader.items();
            const int first_slot = more ? reader.locate(p, index, item) : 0;
            if (leader && more) {
                item.steps = ceil_div(item.cols, kFp8StepCols), item.reads_panels = item.product > p.begin;
                item.factor[0] *= Weights::kSumFactor, item.factor[1] *= Weights::kSumFactor;
            }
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

// Each of 16 lanes copies one tile of weights. Tiles past the matrix's end are left stale.
INLINE void stream_weights(const GroupedParams& p, Shared& s) {
    Cursor<WeightRing::kStages> at;
    follow_items(s, s.item_found, [&](const Fp8Item& item) {
        const int lane = lane_id(), steps = item.steps, pitch = item.pitch;
        const int channel = item.first_channel + 16 * (p.products[item.product].second ? lane / 2 : lane);
        const bool wanted = lane < 16 && channel < item.rows;
        const int tiles = __popc(__ballot_sync(kAllLanes, wanted));
        const char* tile = item.data[lane % 2] + int64_t(channel / 16) * pitch;
        const uint64_t policy = item.tiles_in_run == 1 ? evict_first_policy() : evict_normal_policy();
        for (int step = 0; step < steps; step++, at.advance()) {
            if (step == max(steps - 6, 0)) s.claim.arrive_as_warp();
            const int bytes = min(kTileBytes, pitch - step * kTileBytes);
            s.weights.drained[at.stage].wait(at.lap - 1);
            if (lane == 0) s.weights.filled[at.stage].arrive_expecting(tiles * bytes);
            __syncwarp();
            if (wanted) copy_stretch(s.weights.stages[at.stage][lane / 2][lane % 2], tile + step * kTileBytes, bytes, s.weights.filled[at.stage], policy);
            __syncwarp();  // no lane may fall a whole phase behind a barrier that it waits on
        }
    });
}

// Columns past the item's last keep stale values. They reach only sums that are never written.
INLINE void gather_rows(const Product& product, Shared& s, const Fp8Item& item, Cursor<InputRing::kStages>& at, int thread) {
    const int column = thread / 8, chunk = thread % 8, columns = item.columns, cols = item.cols;
    uint32_t rows[kColumns / 8];  // in 16 bytes from the first row, which takes half the registers of pointers
#pragma unroll
    for (int i = 0; i < kColumns / 8; i++) rows[i] = (item.in[8 * i + column] - product.in.data) >> 4;
    for (int col = 16 * chunk; col - 16 * chunk < cols; col += kFp8StepCols, at.advance()) {
        const uint4* from = reinterpret_cast<const uint4*>(product.in.data + (col < cols ? col : 0));
        const uint32_t to = shared_address(&s.inputs.stages[at.stage][column][16 * (chunk ^ column)]);
        s.inputs.drained[at.stage].wait(at.lap - 1);
#pragma unroll
        for (int i = 0; i < kColumns / 8; i++) {
            if (i % 4 == 2 && 8 * i >= columns) break;
            if (8 * i + column < columns) copy_async(to + 1024 * i, from + rows[i], col < cols);
        }
        s.inputs.filled[at.stage].arrive_after_copies();
    }
}

// A panel's scale counts as at least 2^-kMostFall of its column's largest so far, which keeps the sums finite.
constexpr int kMostFall = 24;

// Also leaves each column's last unit as its scale in the item.
INLINE void fetch_panels(const Fp8Params& p, Shared& s, Fp8Item& item, Cursor<InputRing::kStages>& at, int thread) {
    while (load_acquire(&p.grouped.list.finished[item.tile]) < item.inputs) __nanosleep(64);
    fence_global_async_proxy();
    constexpr int kOwn = ceil_div(kColumns, kFetchThreads);
    const int columns = item.columns, steps = item.steps;
    const HiddenTile from(p.panels, item.first_place, item.tile, columns);
    auto four_exponents = [&](int i, int step) {
        const int column = thread + i * kFetchThreads;
        return column < columns && step < steps ? __ldcg(reinterpret_cast<const uint32_t*>(from.exponents(column) + step)) : 0;
    };
    uint32_t coming[kOwn], exponents[kOwn];
    int unit[kOwn] = {}, least[kOwn] = {};
#pragma unroll
    for (int i = 0; i < kOwn; i++) coming[i] = four_exponents(i, 0);
    for (int step = 0; step < steps; step++, at.advance()) {
        Barrier& filled = s.inputs.filled[at.stage];
        s.inputs.drained[at.stage].wait(at.lap - 1);
        if (thread == 0) {
            expect_bytes(filled, from.panel_bytes);
            copy_stretch(s.inputs.stages[at.stage], from.panel(step), from.panel_bytes, filled, evict_normal_policy());
        }
        bool changed = false;
#pragma unroll
        for (int i = 0; i < kOwn; i++) {
            const int column = thread + i * kFetchThreads;
            if (step % 4 == 0) exponents[i] = coming[i], coming[i] = four_exponents(i, step + 4);
            const int next = max(int(exponents[i] >> step % 4 * 8 & 255), least[i]);
            if (column < kColumns) s.ratios[at.stage][column / 2 % 4][column / 8 * 2 + column % 2] = __int_as_float(max(127 + unit[i] - next, 0) << 23);
            changed |= step > 0 && next != unit[i];
            unit[i] = next, least[i] = max(least[i], next - kMostFall);
            if (step == steps - 1 && column < kColumns) item.scale[column] = __int_as_float(next << 23);
        }
        changed = __any_sync(kAllLanes, changed);
        if (lane_id() == 0) s.converts[at.stage][thread / 32] = changed;
        filled.arrive();
    }
}

// A multiplying warp's places in the two rings, and the units of its sums.
struct Multiplier {
    Shared& s;
    int warp;
    Cursor<InputRing::kStages> input;
    Cursor<WeightRing::kStages> weight;
    // Four lanes share the upper and the lower row of both tiles. Lane 4g + 2·tile + h keeps the unit of row h of a tile,
    // and the ratio of the unit before to it.
    float unit, ratio;
    bool rows_change, columns_change;  // in the coming step

    static INLINE float of_row(float value, int tile, int h) { return __shfl_sync(kAllLanes, value, 2 * tile + h, 4); }

    // The two warpgroups take turns at the tensor cores, so that one waits for its operands while the other's wgmma runs.
    // Barrier 1 is write_panel's.
    INLINE void await_tensor_cores() { wait_for_warpgroup(2 + warp / 4); }
    INLINE void yield_tensor_cores() { arrive_as_warpgroup(3 - warp / 4); }

    // Waits for a step, and finds out how its scales convert the sums.
    template <bool kPanels, class W = Weights> INLINE void await_step() {
        s.weights.filled[weight.stage].wait(weight.lap);
        if constexpr (W::kScaledRows) {
            const float next = W::row_scale(s.weights.stages[weight.stage][warp][lane_id() / 2 % 2], lane_id() % 2);
            pin(ratio = next == unit ? 1 : unit * approximate_reciprocal(next));
            rows_change = __any_sync(kAllLanes, next != unit);
            unit = next;
        }
        s.inputs.filled[input.stage].wait(input.lap);
        if (kPanels) columns_change = __any_sync(kAllLanes, s.converts[input.stage][lane_id() % 2]);
        else fence_async_proxy();  // the rows came by ordinary copies
    }

    // The host chooses panels only for weights whose rows all have the same ratio.
    template <int kWidth> INLINE void convert_columns(Sums<kColumns>& sums) {
        const float common = Weights::kScaledRows ? of_row(ratio, 0, 0) : 1;
#pragma unroll
        for (int j = 0; j < kWidth / 16; j++) {
            const float4 r = reinterpret_cast<const float4*>(s.ratios[input.stage][lane_id() % 4])[j];
            const float of_column[] = {r.x, r.y, r.z, r.w};
#pragma unroll
            for (int i = 0; i < 16; i++) sums[i / 8][8 * j + i % 8] *= common * of_column[i % 8 / 4 * 2 + i % 2];
        }
    }

    template <int kWidth, bool kPanels> INLINE void convert_rows(Sums<kColumns>& sums) {
        float ratios[4];
#pragma unroll
        for (int i = 0; i < 4; i++) ratios[i] = kPanels && i > 0 ? ratios[0] : of_row(ratio, i / 2, i % 2);
#pragma unroll
        for (int i = 0; i < kWidth; i++) sums[i % 2][i / 2] *= ratios[i % 2 * 2 + i / 4 % 2];
    }

    template <int kWidth> static INLINE void pin_sums(Sums<kColumns>& sums) {
#pragma unroll
        for (int i = 0; i < kWidth; i++) pin(sums[i % 2][i / 2]);
    }

    template <int kWidth, bool kPanels> INLINE void multiply(Sums<kColumns>& sums, uint32_t steps) {
        await_step<kPanels>();
        rows_change = false;  // the sums are still zero
#pragma unroll 1
        for (uint32_t step = 1;; step++) {
            Operands a[2];
#pragma unroll
            for (int tile = 0; tile < 2; tile++) a[tile] = s.decoder.operands(s.weights.stages[weight.stage][warp][tile]);
            if (kPanels && columns_change) convert_columns<kWidth>(sums);
            else if (Weights::kScaledRows && rows_change) convert_rows<kWidth, kPanels>(sums);
            pin_sums<kWidth>(sums);
#pragma unroll
            for (int i = 0; i < 8; i++) pin(a[i / 4].of[i % 4]);

            const uint32_t stage = input.stage, address = shared_address(s.inputs.stages[stage]);
            const uint64_t b = kPanels ? unswizzled_operand_at(address) : operand_at(address, 1024);
            await_tensor_cores();
            wgmma_begin();
#pragma unroll
            for (int i = 0; i < 8; i++) wgmma<kE4M3, kWidth>(sums[i % 2], a[i % 2].of[i / 2], b + (kPanels ? 16 : 2) * (i / 2));
            wgmma_commit();
            yield_tensor_cores();
            s.weights.release(weight.stage);
            weight.advance(), input.advance();
            if (step < steps) await_step<kPanels>();
            wgmma_wait<0>();
            pin_sums<kWidth>(sums);
            s.inputs.release(stage);
            if (step == steps) break;
        }
    }

    // Runs the narrowest loop that holds the item's columns.
    template <int kWidth = 32> INLINE void run(Sums<kColumns>& sums, int columns, bool panels, uint32_t steps) {
        constexpr int kNext = kWidth + (kWidth < 96 ? 32 : 16);
        if constexpr (kWidth < kColumns)
            if (columns > kWidth) return run<kNext>(sums, columns, panels, steps);
        if (panels) multiply<kWidth, true>(sums, steps);
        else multiply<kWidth, false>(sums, steps);
    }
};

// Writes an item's results. unit is the multiplier's.
INLINE void write_results(const Fp8Params& p, Shared& s, const Fp8Item& item, Sums<kColumns>& sums, float unit, int warp, uint32_t& panels) {
    const int index = uniform(item.product), columns = uniform(item.columns);
    const Product& product = p.grouped.products[index];
    const bool last = index + 1 == p.grouped.end, gated = product.second;
    const int first = item.first_channel + (gated ? 16 : 32) * warp;
    float units[2][2];
#pragma unroll
    for (int i = 0; i < 4; i++) units[i / 2][i % 2] = Weights::kScaledRows ? Multiplier::of_row(unit, i / 2, i % 2) : 1;
    if (last && (gated || product.ungated)) {
#pragma unroll
        for (int i = 0; i < kColumns; i++) sums[i % 2][i / 2] *= units[i % 2][i / 4 % 2];
        return write_activated(product, item, sums, first, s.staging[warp]);
    }
    RowTerms rows;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        rows.factor[i / 2][i % 2] = item.factor[i / 2] * units[i / 2][i % 2];
        rows.bias[i / 2][i % 2] = bias_at(item.bias[i / 2], first + 8 * (gated ? i % 2 : i) + lane_id() / 4, item.rows);
    }
    if (last) {
        if (columns <= 32) write_rows<32>(item, sums, rows, warp, s.staging[warp]);
        else if (columns <= 128) write_rows<128>(item, sums, rows, warp, s.staging[warp]);
        else write_rows<kColumns>(item, sums, rows, warp, s.staging[warp]);
        return;
    }
    const HiddenTile to(p.panels, item.first_place, item.tile, columns);
    auto& largest = s.largest[panels++ % 2];
    const Activation& a = product.activation;
    // This may not depend on the columns, or a token's bits would depend on its batch.
    if (uniform(!item.bias[0] && !item.bias[1] && a.limit == INFINITY && a.offset == 0 && a.alpha == 1 && item.first_channel + kFp8StepCols <= item.rows)) {
        if (columns <= 32) write_panel<32, true>(product, item, sums, rows, to, warp, largest);
        else if (columns <= 128) write_panel<128, true>(product, item, sums, rows, to, warp, largest);
        else write_panel<kColumns, true>(product, item, sums, rows, to, warp, largest);
    } else {
        write_panel<kColumns, false>(product, item, sums, rows, to, warp, largest);
    }
}

INLINE void compute_items(const Fp8Params& p, Shared& s, int warp) {
    Multiplier multiplier = {s, warp};
    uint32_t panels = 0;
    if (warp >= 4) multiplier.yield_tensor_cores();
    follow_items(s, s.item_ready, [&](const Fp8Item& item) __attribute__((always_inline)) {
        Sums<kColumns> sums;  // all are set, or ptxas would keep the unused ones alive from item to item
#pragma unroll
        for (int i = 0; i < kColumns / 2; i++) pin(sums[0][i] = 0), pin(sums[1][i] = 0);
        multiplier.input = {uniform(multiplier.input.stage), uniform(multiplier.input.lap)};
        multiplier.weight = {uniform(multiplier.weight.stage), uniform(multiplier.weight.lap)};
        multiplier.unit = 1;
        multiplier.run(sums, uniform(item.columns), uniform(item.product) > p.grouped.begin, uniform(item.steps));
        write_results(p, s, item, sums, multiplier.unit, warp, panels);
    });
}

// With two products, the first has SwiGLU and hands panels to the second.
KERNEL __launch_bounds__(kHopperThreads, 1) grouped_fp8(const __grid_constant__ Fp8Params p) {
    Shared& s = *shared_as<Shared>();
    if (threadIdx.x == 0) {
        if (shared_address(&s) % 1024) __trap();
        s.inputs.init(kFetchThreads), s.weights.init(1), s.claim.init(1);
        for (int i = 0; i < kItems; i++) s.item_found[i].init(1), s.item_ready[i].init(32), s.item_done[i].init(32 + kFetchThreads + 32 * kMathWarps);
        fence_async_proxy();
    }
    s.decoder.init();
    __syncthreads();
    wait_for_previous_kernel();

    const int warp = warp_id();
    if (warp < 4) {
        shrink_registers<56>();
        if (warp == 0) return claim_items(p.grouped, s);
        if (warp == 1) return stream_weights(p.grouped, s);
        Cursor<InputRing::kStages> at;
        follow_items(s, s.item_ready, [&](Fp8Item& item) {
            if (item.reads_panels) fetch_panels(p, s, item, at, threadIdx.x - 64);
            else gather_rows(p.grouped.products[item.product], s, item, at, threadIdx.x - 64);
        });
    } else {
        grow_registers<224>();
        compute_items(p, s, warp - 4);
    }
}
