// What comes in front of a product of packed weights that have a low-rank update B·A, or their own order of inputs.
// epilogue/update.cuh has the other half of the update.
#include "formats/low_rank.cuh"
#include "products/thin.cuh"
#include "route/mask.cuh"
#include "schedule/worklist.cuh"

// Returns a row of the A of a product's first or second matrix, or null if there is no such row.
INLINE const char* find_row_of_a(const Product& p, int expert, int side, int row) {
    const Matrix* table = side ? p.second : p.first;
    return table && row < table[expert].rank ? reinterpret_cast<const char*>(row_of_a(table[expert], row)) : nullptr;
}

// The two kernels that compute A·v for each slot of the work list. Each run has p.shares blocks, which take turns with its slots.
// This one is for short runs, where the time goes to reading A. Without a work list, each slot is a run.
KERNEL __launch_bounds__(kThinThreads, 2) reduce_thin(const __grid_constant__ ReduceParams p) {
    using Thin = ThinProduct<2>;
    __shared__ Thin::Partials partials;
    const Product& product = p.product;
    const int runs = gridDim.x / p.shares, index = blockIdx.x % runs, share = blockIdx.x / runs, g = lane_id() / 4;

    // With a slot for each expert, most are needed. So every A is fetched while memory would idle.
    if (share == 0 && runs == p.slots.hi - p.slots.lo)
#pragma unroll 1
        for (int row = warp_id(); row < product.low_rank; row += kThinWarps)
#pragma unroll
            for (int side = 0; side < 2; side++)
                if (const char* a = find_row_of_a(product, index, side, row)) prefetch_stretch(a, 2 * round_up(product.first[index].cols, 8));
    wait_for_previous_kernel();
    const Run run = p.list.runs ? p.list.runs[index] : Run{expert_of(p.slots, index), index, 1};
    if (p.list.runs ? index >= p.list.header->runs : run.expert == kSkip) return;
    auto slot_at = [&](int place) { return p.list.runs ? p.list.order[place] : place; };

#pragma unroll 1
    for (int first = share * kThinInputs; first < run.slots; first += p.shares * kThinInputs) {
        const int place = run.first_slot + first, count = min(run.slots - first, kThinInputs);
        Thin thin;
#pragma unroll
        for (int t = 0; t < kThinInputs / 8; t++) thin.inputs[t] = 8 * t + g < count ? rows_of(product, p.slots, slot_at(place + 8 * t + g)).in : nullptr;
#pragma unroll 1
        for (int rank = 0; rank < product.low_rank; rank += 16) {
#pragma unroll
            for (int i = 0; i < 4; i++) thin.weights[i / 2][i % 2] = find_row_of_a(product, run.expert, i / 2, rank + i % 2 * 8 + g);
            thin.run(partials, count, product.first[run.expert].cols);
            if (const int row = Thin::first_row(); Thin::input() < count)
                *reinterpret_cast<uint4*>(low_at(product, place + Thin::input(), row / 16, rank + row % 16)) = pack(kBF16, Thin::results(partials));
            __syncthreads();
        }
    }
}

// For long runs, where the time goes to gathering the inputs. They pass through a ring, with 16 rows of each A behind them,
// and each warp multiplies 16 of them.
KERNEL __launch_bounds__(kReduceThreads, 2) reduce_tiles(const __grid_constant__ ReduceParams p) {
    constexpr int kLines = kReduceSlots + 32, kStages = kReduceBytes / (128 * kLines), kLinesAtOnce = kReduceThreads / 8, kPasses = ceil_div(kLines, kLinesAtOnce);
    static_assert(kReduceThreads == 2 * kReduceSlots && kStepCols == 64);
    const Product& product = p.product;
    const int runs = gridDim.x / p.shares, index = blockIdx.x % runs, lane = lane_id(), warp = warp_id(), chunk = threadIdx.x % 8;
    auto at = [](int step, int line, int chunk) { return shared_address(dynamic_shared) + (step % kStages * kLines + line) * 128 + 16 * (chunk ^ line % 8); };
    wait_for_previous_kernel();
    const Run run = p.list.runs[index];
    if (index >= p.list.header->runs) return;
    const int cols = product.first[run.expert].cols, steps = ceil_div(cols, kStepCols), width = ceil_div(run.slots, ceil_div(run.slots, kReduceSlots));

#pragma unroll 1
    for (int first = blockIdx.x / runs * width; first < run.slots; first += p.shares * width)
#pragma unroll 1
        for (int rank = 0; rank < product.low_rank; rank += 16) {
            const int place = run.first_slot + first, count = min(run.slots - first, width);
            const char* sources[kPasses];  // lines without one stay stale, and reach only results that nobody reads
#pragma unroll
            for (int i = 0; i < kPasses; i++) {
                const int line = i * kLinesAtOnce + threadIdx.x / 8, row = line - kReduceSlots;
                if (row < 0) sources[i] = line < count ? rows_of(product, p.slots, p.list.order[place + line]).in : nullptr;
                else sources[i] = row < 32 ? find_row_of_a(product, run.expert, row / 16, rank + row % 16) : nullptr;
            }
            auto fetch = [&](int step) {
                const int col = step * kStepCols + 8 * chunk;
#pragma unroll
                for (int i = 0; i < kPasses; i++)
                    if (step < steps && sources[i]) copy_async(at(step, i * kLinesAtOnce + threadIdx.x / 8, chunk), sources[i] + (col < cols ? 2 * col : 0), col < cols);
                commit_copies();
            };
#pragma unroll 1
            for (int step = 0; step < kStages - 1; step++) fetch(step);
            float sums[4][4] = {};
#pragma unroll 1
            for (int step = 0; step < steps; step++) {
                wait_copies<kStages - 2>();
                __syncthreads();  // this step has landed, and the one before it has been read
                fetch(step + kStages - 1);
#pragma unroll
                for (int k = 0; k < 8; k += 4) {
                    const uint4 left = load_matrices(at(step, 16 * warp + lane % 16, k + lane / 16)), right = load_matrices(at(step, 16 * warp + lane % 16, k + 2 + lane / 16));
#pragma unroll
                    for (int n = 0; n < 4; n++) {
                        const uint4 a = load_matrices(at(step, kReduceSlots + 8 * n + lane % 8, k + lane / 8));
                        mma<kBF16>(sums[n], left, a.x, a.y), mma<kBF16>(sums[n], right, a.z, a.w);
                    }
                }
            }
#pragma unroll
            for (int i = 0; i < 8; i++)
                if (const int n = i / 2, slot = 16 * warp + i % 2 * 8 + lane / 4; slot < count)
                    *reinterpret_cast<uint32_t*>(low_at(product, place + slot, n / 2, rank + n % 2 * 8 + lane % 4 * 2)) = pack(kBF16, sums[n][i % 2 * 2], sums[n][i % 2 * 2 + 1]);
            __syncthreads();
        }
}

// Gives each slot its input in the order of its matrix's columns. A block takes one input row, and all the slots that read it.
KERNEL __launch_bounds__(kRowThreads) reorder_rows(const __grid_constant__ ReorderParams p) {
    const int token = blockIdx.x / p.rows_per_token, r = blockIdx.x % p.rows_per_token;
    const char* in = p.in.row(token, r);
    uint16_t* copy = shared_as<uint16_t>();
    bool copied = false;
    wait_for_previous_kernel();
#pragma unroll 1
    for (int s = r; s < p.slots.per_token; s += p.rows_per_token) {
        const int expert = expert_of(p.slots, token * p.slots.per_token + s);
        if (expert == kSkip) continue;
        const int cols = p.readers[expert].cols;
        const int4* order = reinterpret_cast<const int4*>(p.readers[expert].columns);
        if (p.through_shared && !copied) {
            for (int k = 8 * threadIdx.x; k < cols; k += 8 * blockDim.x) *reinterpret_cast<uint4*>(copy + k) = pack(kBF16, load_eight(p.in, in, k, cols));
            __syncthreads();
            copied = true;
        }
#pragma unroll 1
        for (int k = 8 * threadIdx.x; k < cols; k += 8 * blockDim.x) {
            const int4 a = order ? order[k / 4] : int4{k, k + 1, k + 2, k + 3}, b = order ? order[k / 4 + 1] : int4{k + 4, k + 5, k + 6, k + 7};
            const int from[] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
            Eight e;
#pragma unroll
            for (int i = 0; i < 8; i++) e.v[i] = k + i >= cols ? 0 : copied ? __uint_as_float(uint32_t(copy[from[i]]) << 16) : load(in, p.in.type, from[i]);
            reinterpret_cast<uint4*>(p.out.row(token, s))[k / 8] = pack(kBF16, e);
        }
    }
}
