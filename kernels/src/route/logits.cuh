// The router's product, at float32 precision on tensor cores: a float32 value is a sum of BF16 terms.
//
// Every kernel except those of logits_hopper.cu adds in the same order, whatever the batch. The columns are cut into
// eight equal spans. Within a span, the products of 32 columns are added one after the other, for each term of the weights
// from the smallest; tensor cores truncate as they accumulate, so that long sum is kept outside them. Then the spans are added.
#pragma once
#include "rows/values.cuh"

constexpr int kSpans = kLogitsThreads / 32;
static_assert(kSpans == 8 && kLogitsStep == 32, "a warp takes a span, and add_step takes 32 columns");

struct RouterLayout {
    int span;
    int64_t pitch, term_size;

    INLINE RouterLayout(const LogitsParams& p)
        : span(round_up(ceil_div(p.hidden, kSpans), 2 * kLogitsStep)), pitch(round_up(p.hidden, kLogitsStep)), term_size(round_up(p.rows, kLogitsRowPadding) * pitch) {}
};

// Eight values as BF16 terms, largest first. Cutting off 8 bits at a time makes them add up exactly. F16 needs only two.
struct Terms {
    uint4 terms[3];
    bool three;

    INLINE Terms(Eight e, Type type) : three(type == kF32) {
#pragma unroll
        for (int i = 0; i < 3; i++) {
            if (i == 2 && !three) break;
            uint32_t pairs[4];
#pragma unroll
            for (int j = 0; j < 4; j++) asm("cvt.rz.bf16x2.f32 %0, %1, %2;" : "=r"(pairs[j]) : "f"(e.v[2 * j + 1]), "f"(e.v[2 * j]));
            terms[i] = {pairs[0], pairs[1], pairs[2], pairs[3]};
#pragma unroll
            for (float& v : e.v) v -= __uint_as_float(__float_as_uint(v) & 0xffff0000);
        }
    }
};

// Lane 4g + q brings columns 8q to 8q + 7 of token g, and the weights that meet their first four and their last four.
// That is not the order of columns that mma names, but both operands are permuted alike, so the sum is the same.
INLINE void multiply_router_step(float (&step)[4], uint4 first, uint4 last, uint4 b) { mma<kBF16>(step, first, b.x, b.y), mma<kBF16>(step, last, b.z, b.w); }

INLINE void add_step(float (&sums)[4], uint4 first, uint4 last, uint4 b) {
    float step[4] = {};
    multiply_router_step(step, first, last, b);
#pragma unroll
    for (int i = 0; i < 4; i++) sums[i] += step[i];
}

INLINE void add_step(float (&sums)[4], uint4 first, uint4 last, const Terms& b) {
    float step[4] = {};
    if (b.three) multiply_router_step(step, first, last, b.terms[2]);
    multiply_router_step(step, first, last, b.terms[1]);
    // The smaller terms of an infinite value are NaN, and the largest alone has the right result.
#pragma unroll
    for (float& v : step) v = isnan(v) ? 0 : v;
    multiply_router_step(step, first, last, b.terms[0]);
#pragma unroll
    for (int i = 0; i < 4; i++) sums[i] += step[i];
}

INLINE float scale_of_token(const LogitsParams& p, int token) { return p.scales && token < p.tokens ? p.scales[token] : 1; }

// Writes a warp's tiles of 16 rows by 8 tokens, whose sums are [kRowTiles][kTokenTiles][4].
template <int kRowTiles, int kTokenTiles> INLINE void write_logits(const LogitsParams& p, int first_row, int first_token, const float* sums) {
    const int row = first_row + lane_id() / 4;
    float biases[2 * kRowTiles];
#pragma unroll
    for (int m = 0; m < 2 * kRowTiles; m++) biases[m] = bias_at(p.bias, row + 8 * m, p.rows);
    auto token_at = [&](int n) { return first_token + n / 2 * 8 + lane_id() % 4 * 2 + n % 2; };
    // Loaded between the stores, each scale would be waited for in turn.
    float scales[2 * kTokenTiles];
#pragma unroll
    for (float& scale : scales) scale = 1;
    if (p.scales) {
#pragma unroll
        for (int n = 0; n < 2 * kTokenTiles; n++) scales[n] = scale_of_token(p, token_at(n));
    }
#pragma unroll
    for (int n = 0; n < 2 * kTokenTiles; n++) {
        const int token = token_at(n), rows = token < p.tokens ? p.rows : 0;
        float* logits = p.logits + int64_t(token) * p.rows + row;
#pragma unroll
        for (int m = 0; m < 2 * kRowTiles; m++)
            if (row + 8 * m < rows) logits[8 * m] = fmaf(sums[4 * (m / 2 * kTokenTiles + n / 2) + m % 2 * 2 + n % 2], scales[n], biases[m]);
    }
}
