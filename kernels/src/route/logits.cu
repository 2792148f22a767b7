// The router's product as a kernel of its own.
#include "route/logits.cuh"

constexpr int kWarps = kSpans;

struct Shape : RouterLayout {
    int first_row, first_token;
    const uint16_t* weights;

    INLINE Shape(const LogitsParams& p, int rows, int tokens) : RouterLayout(p) {
        const int row_blocks = ceil_div(p.rows, rows);
        first_row = blockIdx.x % row_blocks * rows, first_token = blockIdx.x / row_blocks * tokens;
        weights = p.weights + first_row * pitch;
    }
};

// How the input can be read: 16 bytes at a time and as BF16, 16 bytes at a time in any type, or value by value.
enum class Input { kDirect, kAligned, kAny };

// Both ways of reading an input that one kernel has share this memory.
template <int kTokenTiles> INLINE auto& partial_sums() {
    __shared__ float sums[kWarps][kTokenTiles * 4][32];
    return sums;
}

// A warp for each span, reading straight into registers. A round has kRound steps in flight.
template <int kRowTiles, int kTokenTiles, Input kInput, int kRound> INLINE void logits_by_span(const LogitsParams& p) {
    const Shape shape(p, 16 * kRowTiles, 8 * kTokenTiles);
    const int warp = warp_id(), lane = lane_id(), begin = warp * shape.span + 8 * (lane % 4), end = min((warp + 1) * shape.span, p.hidden);

    float sums[kRowTiles][kTokenTiles][4] = {};
    bool waited = false;
#pragma unroll 1
    for (int w = p.terms - 1; w >= 0; w--)
#pragma unroll 1
        for (int base = 0; base < shape.span; base += kRound * kLogitsStep) {
            const uint16_t* rows = shape.weights + w * shape.term_size + lane / 4 * shape.pitch;
            uint4 a[kRound][2 * kRowTiles];
#pragma unroll
            for (int u = 0; u < kRound; u++)
#pragma unroll
                for (int m = 0, k = begin + base + u * kLogitsStep; m < 2 * kRowTiles; m++) a[u][m] = load_cached(rows + 8 * m * shape.pitch + k, k < end);
            if (!waited) {
                // Later rounds find their weights in L2.
                for (int term = 0; term < p.terms && shape.first_token == 0 && (p.terms > 1 || shape.span > kRound * kLogitsStep); term++)
                    if (warp == 0) prefetch_stretch(shape.weights + term * shape.term_size, 2 * 16 * kRowTiles * shape.pitch);
                wait_for_previous_kernel();
            }
            waited = true;
            // Calls visit(u, n, token, k, width) for step u of tile n. The lane's values start at k, and are wanted if that is below width.
            auto each = [&](auto visit) {
#pragma unroll
                for (int i = 0; i < kRound * kTokenTiles; i++) {
                    const int u = i / kTokenTiles, n = i % kTokenTiles, token = shape.first_token + 8 * n + lane / 4;
                    visit(u, n, token, begin + base + u * kLogitsStep, token < p.tokens ? end : 0);
                }
            };
            auto add = [&](int u, int n, const auto& b) {
#pragma unroll
                for (int m = 0; m < kRowTiles; m++) add_step(sums[m][n], a[u][2 * m], a[u][2 * m + 1], b);
            };
            if constexpr (kInput == Input::kDirect) {
                uint4 b[kRound][kTokenTiles];
                each([&](int u, int n, int token, int k, int width) { b[u][n] = load_cached(p.in.row(token) + 2u * k, k < width); });
                each([&](int u, int n, auto...) { add(u, n, b[u][n]); });
            } else if constexpr (kInput == Input::kAligned) {
                LoadedEight b[kRound][kTokenTiles];
                each([&](int u, int n, int token, int k, int width) { b[u][n] = LoadedEight(p.in.row(token), p.in.type, k, k < width); });
                auto add_all = [&](Type type) {
                    each([&](int u, int n, int token, int k, int width) {
                        const Eight values = b[u][n].values(type);
                        if (p.rounded && shape.first_row == 0 && k < width) p.rounded[(token * p.hidden + k) / 8] = pack(kBF16, values);
                        add(u, n, Terms(values, type));
                    });
                };
                p.in.type == kF32 ? add_all(kF32) : add_all(kF16);
            } else {
                each([&](int u, int n, int token, int k, int width) { add(u, n, Terms(load_eight(p.in, p.in.row(token), k, width), p.in.type)); });
            }
        }

    auto& partial = partial_sums<kTokenTiles>();
#pragma unroll
    for (int m = 0; m < kRowTiles; m++) {
        if (m > 0) __syncthreads();
#pragma unroll
        for (int i = 0; i < kTokenTiles * 4; i++) partial[warp][i][lane] = sums[m][i / 4][i % 4];
        __syncthreads();
        for (int i = warp; i < kTokenTiles * 4; i += kWarps) {
            float sum = 0;
#pragma unroll
            for (int w = 0; w < kWarps; w++) sum += partial[w][i][lane];
            const int row = shape.first_row + 16 * m + lane / 4 + i % 4 / 2 * 8, token = shape.first_token + i / 4 * 8 + lane % 4 * 2 + i % 2;
            if (row < p.rows && token < p.tokens) p.logits[int64_t(token) * p.rows + row] = fmaf(sum, scale_of_token(p, token), bias_at(p.bias, row, p.rows));
        }
    }
}

// For many tokens of direct input: the warps share out the tile, and read it from a ring in shared memory.
template <int kRows, int kTokens, int kStages> INLINE void logits_by_tile(const LogitsParams& p) {
    constexpr int kRowWarps = kRows > 64 ? 2 : 4, kRowTiles = kRows / 16 / kRowWarps, kTokenTiles = kTokens / 8 / (kWarps / kRowWarps);
    static_assert(kStages * (kRows + kTokens) * 128 <= kLogitsRingBytes && kLogitsRowPadding % kRows == 0);
    uint4* memory = shared_as<uint4>();
    auto chunk = [&](uint32_t turn, int row, int i) { return &memory[(turn % kStages * (kRows + kTokens) + row) * 8 + (i ^ row % 2 * 4)]; };
    const Shape shape(p, kRows, kTokens);
    const int lane = lane_id(), first_row = warp_id() % kRowWarps * 16 * kRowTiles, first_token = warp_id() / kRowWarps * 8 * kTokenTiles;
    const int span_turns = shape.span / (2 * kLogitsStep), turns_per_span = p.terms * span_turns;

    const char* sources[(kRows + kTokens) / 32];
#pragma unroll
    for (int base = 0; base < kRows + kTokens; base += 32) {
        const int row = base + threadIdx.x / 8;
        sources[base / 32] = base < kRows ? reinterpret_cast<const char*>(shape.weights + row * shape.pitch) : p.in.row(min(shape.first_token + row - kRows, p.tokens - 1));
    }
    int next_base = 0, next_term = p.terms - 1, next_turn = 0;
    auto fetch = [&](int turn) {
        const int k = next_base + 2 * kLogitsStep * next_turn + 8 * (threadIdx.x % 8);
        const int64_t offset = k < p.hidden ? 2u * k : 0, term_offset = offset + 2 * next_term * shape.term_size;
        const uint32_t to = shared_address(chunk(turn, threadIdx.x / 8, threadIdx.x % 8));
#pragma unroll
        for (int base = 0; base < kRows + kTokens; base += 32)
            if (next_base < p.hidden) copy_async(to + 128 * base, sources[base / 32] + (base < kRows ? term_offset : offset), k < p.hidden);
        commit_copies();
        if (++next_turn < span_turns) return;
        next_turn = 0;
        if (--next_term < 0) next_term = p.terms - 1, next_base += shape.span;
    };
    wait_for_previous_kernel();
    for (int turn = 0; turn < kStages - 1; turn++) fetch(turn);

    float totals[kRowTiles][kTokenTiles][4] = {};
    for (int base = 0, turn = 0; base < p.hidden; base += shape.span) {
        float sums[kRowTiles][kTokenTiles][4] = {};
        for (const int end = turn + turns_per_span; turn < end; turn++) {
            wait_copies<kStages - 2>();
            __syncthreads();  // this turn has landed, and the one before it has been read
            fetch(turn + kStages - 1);
#pragma unroll
            for (int step = 0; step < 2; step++) {
                const int i = 4 * step + lane % 4;
                uint4 b[kTokenTiles];
#pragma unroll
                for (int n = 0; n < kTokenTiles; n++) b[n] = *chunk(turn, kRows + first_token + 8 * n + lane / 4, i);
#pragma unroll
                for (int m = 0; m < kRowTiles; m++) {
                    const uint4 upper = *chunk(turn, first_row + 16 * m + lane / 4, i), lower = *chunk(turn, first_row + 16 * m + 8 + lane / 4, i);
#pragma unroll
                    for (int n = 0; n < kTokenTiles; n++) add_step(sums[m][n], upper, lower, b[n]);
                }
            }
        }
#pragma unroll
        for (int i = 0; i < kRowTiles * kTokenTiles * 4; i++) (&totals[0][0][0])[i] += (&sums[0][0][0])[i];
    }
    write_logits<kRowTiles, kTokenTiles>(p, shape.first_row + first_row, shape.first_token + first_token, &totals[0][0][0]);
}

template <int kRowTiles, int kTokenTiles, bool kDirect, int kRound> INLINE void logits_of_input(const LogitsParams& p) {
    if constexpr (!kDirect && kRowTiles * kTokenTiles == 1)
        if (p.in.aligned && p.in.type != kBF16 && p.hidden % 8 == 0) return logits_by_span<1, 1, Input::kAligned, 4>(p);
    logits_by_span<kRowTiles, kTokenTiles, kDirect ? Input::kDirect : Input::kAny, kRound>(p);
}

// A kernel's name is made from its tile of rows by tokens, so the host cannot ask for one tile and get another.
// The blocks of the smallest tiles leave half of a multiprocessor's registers to the kernel in front, and so can start beside it.
#define LOGITS(name, residents, ...) \
    KERNEL __launch_bounds__(kLogitsThreads, residents) name(const __grid_constant__ LogitsParams p) { __VA_ARGS__(p); }
#define BY_SPAN(rows, tokens, round, residents) LOGITS(logits_##rows##x##tokens, residents, logits_of_input<rows / 16, tokens / 8, true, round>)
#define BY_SPAN_OF_ANY_INPUT(rows, tokens, residents) LOGITS(logits_any_##rows##x##tokens, residents, logits_of_input<rows / 16, tokens / 8, false, 1>)
#define BY_TILE(rows, tokens, stages) LOGITS(logits_##rows##x##tokens, 1, logits_by_tile<rows, tokens, stages>)
BY_SPAN(16, 8, 8, 2)
BY_SPAN(32, 16, 6, 1)
BY_SPAN(32, 32, 4, 1)
BY_TILE(64, 32, 8)
BY_TILE(64, 128, 4)
BY_TILE(128, 128, 3)
BY_SPAN_OF_ANY_INPUT(16, 8, 2)
BY_SPAN_OF_ANY_INPUT(64, 32, 1)
