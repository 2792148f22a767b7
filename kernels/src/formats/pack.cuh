// Rearranges a matrix from its layout in files to that of packed.cuh. A thread for each word of the result.
// Rows and columns that pad the last tile and unit get codes and headers of zero.
#pragma once
#include "formats/packed.cuh"

template <class F> INLINE void pack_word(const PackParams& p) {
    using U = Unit<F>;
    const int64_t word = int64_t(blockIdx.x) * blockDim.x + threadIdx.x, unit = word / (U::kBytes / 4);
    const int units = ceil_div(p.cols, U::kColumns), at = word % (U::kBytes / 4) * 4;
    const int64_t first_row = unit / units * 16, first_column = unit % units * U::kColumns;
    if (first_row >= p.rows) return;
    auto inside = [&](int row, int column) { return first_row + row < p.rows && first_column + column < p.cols; };
    auto block = [&](int row, int column) { return Bytes{p.from + (first_row + row) * p.pitch + (first_column + column) / F::kBlock * F::kBytes}; };

    uint32_t bits = 0;
    if (const int first = at - U::kSteps * U::kStepBytes; first >= 0) {
        for (int place = first; place < first + 4; place++) {
            const int i = !F::kShifts ? place : place < 4 * U::kHeaders ? place + place / 4 : 5 * (place - 4 * U::kHeaders) + 4;  // before the split
            const int row = i / U::kRowHeader, column = i % U::kRowHeader / F::kHeader * F::kBlock;
            if (inside(row, column)) bits |= F::header_byte(p, block(row, column), first_row + row, first_column + column, i % F::kHeader) << place % 4 * 8;
        }
    } else if constexpr (F::kBits > 0) {
        using C = Codes<F::kBits>;
        const bool high = at % U::kStepBytes >= 128 * C::kLow;
        const int width = high ? C::kHigh : C::kLow, vector = min(width, 4), place = at % U::kStepBytes / 4 - (high ? 32 * C::kLow : 0);
        const int lane = place / vector % 32, own_word = place / (32 * vector) * vector + place % vector;
        if constexpr (F::kCodebookBytes > 0) {
            if (const int row = row_of_pair(lane, lane); inside(row, 0)) bits = F::run_word(block(row, 0), run_of_lane(at / U::kStepBytes, lane), own_word + (high ? C::kLow : 0));
        } else {
            for (int bit = 0; bit < 32; bit += width) {
                const int pair = (16 * own_word + bit % 16) / width;
                const int row = row_of_pair(lane, pair), column = at / U::kStepBytes * kStepCols + column_of_pair(lane, pair) + bit / 16;
                if (!inside(row, column)) continue;
                const uint32_t code = F::code(block(row, column), column % F::kBlock) >> (high ? C::kLow : 0) & (1 << width) - 1;
                if constexpr (F::Values::kBytePairs) bits |= code << bit % 16 * 2 + bit / 16 * 4;
                else bits |= F::Values::place(code, bit % 16 / width, width) << bit / 16 * 16;
            }
        }
    }
    p.to[word] = at < U::kSteps * U::kStepBytes ? F::Values::regrouped(bits) : bits;
}

template <class F> INLINE void pack_if_packed(const PackParams& p) {
    if constexpr (F::kPacked) pack_word<F>(p);
}

KERNEL __launch_bounds__(kPackThreads) pack_matrix(const __grid_constant__ PackParams p) {
    wait_for_previous_kernel();
    pack_if_packed<Format>(p);
}
