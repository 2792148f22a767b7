// A latent projection on Hopper: one BF16 matrix times every token, with no slots and no work list.
#include "products/thin.cuh"
#include "ptx/hopper.cuh"
#include "ptx/wgmma.cuh"

INLINE void add_to(Eight& sums, const Eight& e) {
#pragma unroll
    for (int i = 0; i < 8; i++) sums.v[i] += e.v[i];
}

INLINE uint4 addend_at(const ProjectParams& p, int token, int channel) {
    return load_cached(p.addend.row(token) + 2 * channel, p.addend.data && token < p.tokens && channel < p.rows);
}

// Writes eight channels of a token, whose sums include the addend.
INLINE void write_projected(const ProjectParams& p, int token, int channel, Eight sums) {
    if (token >= p.tokens || channel >= p.rows) return;
    if (p.bias) add_to(sums, *reinterpret_cast<const Eight*>(p.bias + channel));
    if (p.keep.data && !p.keep.at<int>(token)) sums = {};
    if (p.accumulate) add_to(sums, load_eight(p.out, p.out.row(token), channel, p.rows));
    store_eight(p.out, p.out.row(token), channel, p.rows, sums);
}

using Thin = ThinProduct<1>;

// Multiplies a block's rows of a matrix by its tokens, after waiting for the previous kernel. The rows of the matrix are a multiple of 8.
INLINE Eight multiply_thin(Thin::Partials& partials, const char* weights, int64_t pitch, int rows, const View& in, int first_token, int count, int cols) {
    const int g = lane_id() / 4;
    Thin thin;
#pragma unroll
    for (int h = 0; h < 2; h++) thin.weights[0][h] = 8 * h < rows ? weights + (8 * h + g) * pitch : nullptr;
#pragma unroll
    for (int t = 0; t < kThinInputs / 8; t++) thin.inputs[t] = 8 * t + g < count ? in.row(first_token + 8 * t + g) : nullptr;
    thin.run<true>(partials, count, cols);
    return Thin::input() < count ? Thin::results(partials) : Eight{};
}

// For a few tokens, where the time goes to reading the weights and to the gaps between kernels. A block takes up to 32 tokens,
// and 16 rows of the projection or of the router.
KERNEL __launch_bounds__(kThinThreads, 2) project_thin(const __grid_constant__ ProjectParams p) {
    __shared__ Thin::Partials partials;
    const RouterLayout layout(p.logits);
    const int router_blocks = ceil_div(p.logits.rows, kThinRows), row_blocks = router_blocks + ceil_div(p.rows, kThinRows), index = blockIdx.x % row_blocks;
    const bool routes = index < router_blocks;
    const int first_row = (routes ? index : index - router_blocks) * kThinRows, rows = routes ? kThinRows : p.rows - first_row;
    const int first_token = blockIdx.x / row_blocks * kThinInputs, count = min(p.tokens - first_token, kThinInputs);
    const int64_t pitch = 2 * (routes ? layout.pitch : p.cols);
    const char* weights = (routes ? reinterpret_cast<const char*>(p.logits.weights) : p.weights) + first_row * pitch;
    for (int row = warp_id(); first_token == 0 && row < min(rows, kThinRows); row += kThinWarps) prefetch_stretch(weights + row * pitch, pitch);

    Eight sums = {};
#pragma unroll 1
    for (int term = routes ? p.logits.terms - 1 : 0; term >= 0; term--) {
        add_to(sums, multiply_thin(partials, weights + 2 * term * layout.term_size, pitch, rows, routes ? p.logits.in : p.in, first_token, count, p.cols));
        if (term > 0) __syncthreads();
    }
    if (Thin::input() >= count) return;
    const int token = first_token + Thin::input(), channel = first_row + Thin::first_row();
    if (routes) {
#pragma unroll
        for (int i = 0; i < 8; i++)
            if (const int row = channel + i; row < p.logits.rows) p.logits.logits[int64_t(token) * p.logits.rows + row] = sums.v[i] + bias_at(p.logits.bias, row, p.logits.rows);
    } else {
        add_to(sums, unpack(kBF16, addend_at(p, token, channel)));
        write_projected(p, token, channel, sums);
    }
}

// For many tokens. A tile is 128 tokens (the M side of wgmma) by 256 rows of weights, and a block takes every gridDim.x-th.
// The first warpgroup fills a ring, and each of the other two multiplies 64 of the tokens.
constexpr int kStages = 4, kLines = kProjectTokens + kProjectRows;
static_assert(kProjectTokens == 128 && kProjectRows == 256 && kProjectThreads == 3 * 128);

struct Shared {
    uint16_t stages[kStages][kLines][kStepCols];  // tokens and then weights, swizzled
    Barrier filled[kStages], drained[kStages];
};
static_assert(sizeof(Shared) <= kProjectBytes);

template <class Visit> INLINE void each_tile(const ProjectParams& p, Visit visit) {
    const int row_tiles = ceil_div(p.rows, kProjectRows), tiles = row_tiles * ceil_div(p.tokens, kProjectTokens);
#pragma unroll 1
    for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) visit(tile / row_tiles * kProjectTokens, tile % row_tiles * kProjectRows);
}

// Line 8j + 2q + i of each 32 lines of weights gets row 8q + 2j + i, so that a lane's sums are eight consecutive channels.
INLINE void fill_ring(const ProjectParams& p, Shared& s) {
    const int line = threadIdx.x / 8, chunk = threadIdx.x % 8;
    uint32_t turn = 0;
    each_tile(p, [&](int first_token, int first_row) {
        const char* sources[kLines / 16];
#pragma unroll
        for (int i = 0; i < kLines / 16; i++) {
            const int at = 16 * i + line, n = at - kProjectTokens, row = first_row + n / 32 * 32 + n % 8 / 2 * 8 + n % 32 / 8 * 2 + n % 2;
            sources[i] = 16 * i < kProjectTokens ? p.in.row(min(first_token + at, p.tokens - 1)) : p.weights + int64_t(2) * min(row, p.rows - 1) * p.cols;
        }
#pragma unroll 1
        for (int col = 8 * chunk; col - 8 * chunk < p.cols; col += kStepCols, turn++) {
            const uint32_t to = shared_address(s.stages[turn % kStages][line]) + 16 * (chunk ^ line % 8), offset = col < p.cols ? 2 * col : 0;
            s.drained[turn % kStages].wait(turn / kStages - 1);
#pragma unroll
            for (int i = 0; i < kLines / 16; i++) copy_async(to + 16 * 128 * i, sources[i] + offset, col < p.cols);
            s.filled[turn % kStages].arrive_after_copies();
        }
    });
    commit_copies();
    wait_copies<0>();
}

INLINE void multiply_tiles(const ProjectParams& p, Shared& s, int warp) {
    const int lane = lane_id(), line = 16 * warp + lane % 16;
    uint32_t turn = 0;
    each_tile(p, [&](int first_token, int first_row) {
        const int token = first_token + 16 * warp + lane / 4, channel = first_row + lane % 4 * 8;
        // sums[16n + 4j + 2h + i] is channel + 32n + 2j + i of token + 8h.
        float sums[kProjectRows / 2];
#pragma unroll
        for (int n = 0; n < 2 * kProjectRows / 32; n++) {
            const Eight addend = unpack(kBF16, addend_at(p, token + n % 2 * 8, channel + n / 2 * 32));
#pragma unroll
            for (int i = 0; i < 8; i++) sums[n / 2 * 16 + i / 2 * 4 + n % 2 * 2 + i % 2] = addend.v[i];
        }
#pragma unroll
        for (float& sum : sums) pin(sum);
#pragma unroll 1
        for (int col = 0; col < p.cols; col += kStepCols, turn++) {
            const auto& stage = s.stages[turn % kStages];
            s.filled[turn % kStages].wait(turn / kStages);
            fence_async_proxy();  // the rows came by ordinary copies
            uint4 tokens[kStepCols / 16];
#pragma unroll
            for (int i = 0; i < kStepCols / 16; i++) tokens[i] = load_matrices(shared_address(stage[line]) + 16 * (2 * i + lane / 16 ^ line % 8));
            const uint64_t weights = operand_at(shared_address(stage[kProjectTokens]), 1024);
            wgmma_begin();
#pragma unroll
            for (int i = 0; i < 2 * kStepCols / 16; i++) wgmma<kBF16, 128>(sums + i % 2 * 64, tokens[i / 2], weights + i % 2 * (128 * 128 / 16) + i / 2 * 2);
            wgmma_commit();
            wgmma_wait<0>();  // the other warpgroup keeps the tensor cores busy meanwhile
            s.drained[turn % kStages].arrive();
        }
#pragma unroll
        for (float& sum : sums) pin(sum);
        // Unrolled, this would be most of the module. So each round writes the first sums, and moves the others up.
#pragma unroll 1
        for (int n = 0; n < kProjectRows; n += 32) {
#pragma unroll
            for (int h = 0; h < 2; h++) {
                const float* v = sums + 2 * h;
                write_projected(p, token + 8 * h, channel + n, {v[0], v[1], v[4], v[5], v[8], v[9], v[12], v[13]});
            }
#pragma unroll
            for (int i = 0; i < kProjectRows / 2 - 16; i++) sums[i] = sums[i + 16];
        }
    });
}

KERNEL __launch_bounds__(kProjectThreads, 1) project_tiles(const __grid_constant__ ProjectParams p) {
    Shared& s = *shared_as<Shared>();
    if (threadIdx.x < kStages) s.filled[threadIdx.x].init(128), s.drained[threadIdx.x].init(256);
    __syncthreads();
    wait_for_previous_kernel();
    if (const int warp = warp_id(); warp < 4) {
        shrink_registers<88>();
        fill_ring(p, s);
    } else {
        grow_registers<208>();
        multiply_tiles(p, s, warp - 4);
    }
}
