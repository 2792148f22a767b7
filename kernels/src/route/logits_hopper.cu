// The router's product for many tokens on Hopper. It is as precise as logits.cu, but adds in another order.
#include "ptx/hopper.cuh"
#include "ptx/wgmma.cuh"
#include "route/logits.cuh"

constexpr int kCols = 64;

// In a turn, each of two warpgroups multiplies 64 rows by 64 columns. In a tile of 128 rows the two take different rows.
// In a tile of 64 they take different columns, and add their sums at the end.
//
// kSplits: the input is F16 or F32. Each thread then replaces what it has copied with its three BF16 terms, which the tensor cores
// take for so many more tokens.
template <int kRows, int kTokens, int kStages, bool kSplits> INLINE void logits_by_warpgroup(const LogitsParams& p) {
    constexpr int kWidth = kSplits ? 3 * kTokens : kTokens, kTermBytes = 2 * kCols * kTokens;
    constexpr int kSteps = 128 / kRows, kHeight = kRows + kTokens, kStepBytes = 2 * kCols * (kRows + kWidth);
    static_assert(!kSplits || kTokens == 32, "a thread copies one chunk of the input in each step");
    const bool wide = kSplits && p.in.type == kF32;
    const RouterLayout layout(p);
    const int row_blocks = ceil_div(p.rows, kRows), first_row = blockIdx.x % row_blocks * kRows, first_token = blockIdx.x / row_blocks * kTokens;
    const int line = threadIdx.x / 8, chunk = threadIdx.x % 8, group = warp_id() / 4, turns = p.terms * ceil_div(p.hidden, kSteps * kCols);
    const uint32_t ring = shared_address(dynamic_shared);

    const uint16_t* sources[kHeight / 32];
#pragma unroll
    for (int i = 0; i < kHeight / 32; i++)
        sources[i] = 32 * i < kRows ? p.weights + (p.terms - 1) * layout.term_size + (first_row + 32 * i + line) * layout.pitch
                                    : &p.in.at<uint16_t>(min(first_token + 32 * i + line - kRows, p.tokens - 1));
    auto own_chunk = [&](uint32_t turn, int step) { return (turn % kStages * kSteps + step) * kStepBytes + 128 * line + 16 * (chunk ^ line % 8); };
    int next_col = 0;
    auto fetch = [&](uint32_t turn) {
        if (turn < turns) {
#pragma unroll
            for (int step = 0; step < kSteps; step++, next_col += kCols) {
                const uint32_t to = ring + own_chunk(turn, step), col = next_col + 8 * chunk, at = col < p.hidden ? col : 0;
#pragma unroll
                for (int i = 0; i < kHeight / 32; i++) copy_async(to + 128 * 32 * i, sources[i] + (wide && 32 * i == kRows ? 2 * at : at), col < p.hidden);
                if (wide) copy_async(to + 128 * kRows + kTermBytes, sources[kRows / 32] + 2 * at + 8, col < p.hidden);
            }
        }
        commit_copies();
        if (next_col < p.hidden) return;
        next_col = 0;
#pragma unroll
        for (int i = 0; i < kRows / 32; i++) sources[i] -= layout.term_size;
    };
    auto split = [&](uint32_t turn) {
#pragma unroll
        for (int step = 0; step < kSteps; step++) {
            uint4* own = shared_as<uint4>() + (own_chunk(turn, step) + 128 * kRows) / 16;
            LoadedEight loaded;
            loaded.low = own[0], loaded.high = own[kTermBytes / 16];
            const Eight values = loaded.values(wide ? kF32 : kF16);
            const Terms parts(values, kF32);
#pragma unroll
            for (int i = 0; i < 3; i++) own[i * kTermBytes / 16] = parts.terms[i];
            const int token = first_token + line;
            const uint32_t col = (turn * kSteps + step) * kCols + 8 * chunk;
            if (p.rounded && first_row == 0 && token < p.tokens && col < p.hidden) p.rounded[(int64_t(token) * p.hidden + col) / 8] = pack(kBF16, values);
        }
    };
    wait_for_previous_kernel();
#pragma unroll 1
    for (int turn = 0; turn < kStages - 1; turn++) fetch(turn);
    auto receive = [&](uint32_t turn) {
        wait_copies<kStages - 2>();
        if (kSplits && turn < turns) split(turn);
    };
    receive(0);

    float sums[kTokens / 2] = {};
#pragma unroll 1
    for (uint32_t turn = 0; turn < turns; turn++) {
        float step[kWidth / 2];
#pragma unroll
        for (float& v : step) pin(v = 0);
        fence_async_proxy();
        __syncthreads();  // this turn has landed, and the one before it has been read
        const uint32_t rows = ring + (turn % kStages * kSteps + group % kSteps) * kStepBytes;
        const uint64_t a = operand_at(rows + group / kSteps * 64 * 128, 1024), b = operand_at(rows + kRows * 128, 1024);
        wgmma_begin();
#pragma unroll
        for (int i = 0; i < kCols / 16; i++) wgmma<kBF16, kWidth>(step, a + 2 * i, b + 2 * i);
        wgmma_commit();
        fetch(turn + kStages - 1);
        receive(turn + 1);
        wgmma_wait<0>();
#pragma unroll
        for (float& v : step) pin(v);
#pragma unroll
        for (int i = 0; i < kTokens / 2; i++) {
            if constexpr (kSplits) {
                // The smaller terms of an infinite value are NaN, and the largest alone has the right result.
                const float smaller = step[kTokens / 2 + i] + step[kTokens + i];
                step[i] += isnan(smaller) ? 0 : smaller;
            }
            sums[i] += step[i];
        }
    }

    if constexpr (kSteps == 2) {
        float* handed = shared_as<float>() + threadIdx.x % 128;
        __syncthreads();
#pragma unroll
        for (int i = 0; i < kTokens / 2; i++)
            if (group) handed[128 * i] = sums[i];
        __syncthreads();
        if (group) return;
#pragma unroll
        for (int i = 0; i < kTokens / 2; i++) sums[i] += handed[128 * i];
    }
    write_logits<1, kTokens / 8>(p, first_row + 16 * warp_id(), first_token, sums);
}

// The host works out the grid and the shared memory from the three numbers in a kernel's name.
#define TILE(name, ...) \
    KERNEL __launch_bounds__(kLogitsThreads, 1) name(const __grid_constant__ LogitsParams p) { logits_by_warpgroup<__VA_ARGS__>(p); }
#define LOGITS(rows, tokens, stages) TILE(logits_##rows##x##tokens##x##stages, rows, tokens, stages, false)
#define SPLITTING(rows, tokens, stages) TILE(logits_split_##rows##x##tokens##x##stages, rows, tokens, stages, true)
LOGITS(64, 32, 6)
LOGITS(64, 64, 6)
LOGITS(64, 128, 4)
LOGITS(128, 128, 6)
LOGITS(128, 160, 6)
SPLITTING(64, 32, 5)
SPLITTING(128, 32, 7)
