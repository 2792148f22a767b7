// The router's product, at float32 precision on tensor cores: a float32 value is a sum of BF16 terms.
//
// But for logits_hopper.cu, every kernel adds in one order, whatever the batch. The columns are cut into
// eight equal spans. Within a span, the products of 32 columns are added one after the other, term by term from
// the smallest; tensor cores truncate as they accumulate, so that long sum is kept outside them. Then the spans are added.
#pragma once
#include "values.cuh"

constexpr int kSpans = 8, kStep = 32;

struct RouterLayout {
    int span;
    int64_t pitch, term_size;

    INLINE RouterLayout(const LogitsParams& p)
        : span(round_up(ceil_div(p.hidden, kSpans), 2 * kStep)), pitch(round_up(p.hidden, kStep)), term_size(round_up(p.rows, 128) * pitch) {}
};

// Lane 4g + q brings columns 8q to 8q + 7 of token g, and the weights that meet their first four and their last four.
// Both sides permute the sum's terms alike.
INLINE void add_step(float (&sums)[4], uint4 first, uint4 last, uint4 b) {
    float step[4] = {};
    mma<kBF16>(step, first, b.x, b.y);
    mma<kBF16>(step, last, b.z, b.w);
#pragma unroll
    for (int i = 0; i < 4; i++) sums[i] += step[i];
}

// Writes a warp's tiles of 16 rows by 8 tokens, whose sums are [kRowTiles][kTokenTiles][4].
template <int kRowTiles, int kTokenTiles> INLINE void write_logits(const LogitsParams& p, int first_row, int first_token, const float* sums) {
    const int row = first_row + lane_id() / 4;
    float biases[2 * kRowTiles];
#pragma unroll
    for (int m = 0; m < 2 * kRowTiles; m++) biases[m] = bias_at(p.bias, row + 8 * m, p.rows);
#pragma unroll
    for (int n = 0; n < 2 * kTokenTiles; n++) {
        const int token = first_token + n / 2 * 8 + lane_id() % 4 * 2 + n % 2, rows = token < p.tokens ? p.rows : 0;
        float* logits = p.logits + int64_t(token) * p.rows + row;
#pragma unroll
        for (int m = 0; m < 2 * kRowTiles; m++)
            if (row + 8 * m < rows) logits[8 * m] = sums[4 * (m / 2 * kTokenTiles + n / 2) + m % 2 * 2 + n % 2] + biases[m];
    }
}
