// What comes in front of a product of packed weights that have a low-rank update B·A, or their own order of inputs.
// epilogue/update.cuh has the other half of the update.
#include "products/thin.cuh"
#include "route/mask.cuh"
#include "schedule/worklist.cuh"

INLINE int64_t bytes_of_b(const Matrix& m) { return int64_t(2) * round_up(m.rows, 16) * m.rank; }
INLINE int64_t pitch_of_a(const Matrix& m) { return 2 * round_up(m.cols, 8); }

// Computes A·v for each slot of the work list. Each run has p.shares blocks, which take turns with its slots.
KERNEL __launch_bounds__(kThinThreads, 2) reduce_inputs(const __grid_constant__ ReduceParams p) {
    using Thin = ThinProduct<2>;
    __shared__ Thin::Partials partials;
    const Product& product = p.product;
    const int runs = gridDim.x / p.shares, index = blockIdx.x % runs, share = blockIdx.x / runs, g = lane_id() / 4;
    auto matrix = [&](int side, int expert) { return side == 0 ? product.first + expert : product.second ? product.second + expert : nullptr; };

    // With a slot for each expert, most are needed. So their updates are fetched while memory would idle: A first, and then B.
    if (share == 0 && runs == p.slots.hi - p.slots.lo)
#pragma unroll 1
        for (int i = 0; i < 4; i++)
            if (const Matrix* m = matrix(i % 2, index))
                prefetch_together(m->update + (i < 2 ? bytes_of_b(*m) : 0), i < 2 ? m->rank * pitch_of_a(*m) : bytes_of_b(*m));
    wait_for_previous_kernel();
    const Run run = p.list.runs[index];
    if (index >= p.list.header->runs) return;

#pragma unroll 1
    for (int first = share * kThinInputs; first < run.slots; first += p.shares * kThinInputs) {
        const int place = run.first_slot + first, count = min(run.slots - first, kThinInputs);
        Thin thin;
#pragma unroll
        for (int t = 0; t < kThinInputs / 8; t++) thin.inputs[t] = 8 * t + g < count ? rows_of(product, p.slots, p.list.order[place + 8 * t + g]).in : nullptr;
#pragma unroll 1
        for (int rank = 0; rank < product.low_rank; rank += 16) {
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const Matrix* m = matrix(i / 2, run.expert);
                thin.weights[i / 2][i % 2] = m && rank < m->rank ? m->update + bytes_of_b(*m) + (rank + i % 2 * 8 + g) * pitch_of_a(*m) : nullptr;
            }
            thin.run(partials, count, product.first[run.expert].cols);
            if (const int row = Thin::first_row(); Thin::input() < count)
                *reinterpret_cast<uint4*>(product.low + (2 * int64_t(place + Thin::input()) + row / 16) * product.low_rank + rank + row % 16) = pack(kBF16, Thin::results(partials));
            __syncthreads();
        }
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
