// Where the parts of a low-rank update B·A lie. Matrix and Product in cuda/params_abi.go give their layouts.
#pragma once
#include "ptx/portable.cuh"

INLINE const uint16_t* row_of_b(const Matrix& m, int64_t row) { return m.update + row * m.rank; }
INLINE const uint16_t* row_of_a(const Matrix& m, int64_t row) { return row_of_b(m, round_up(m.rows, 16)) + row * round_up(m.cols, 8); }

// Returns where a place of the work list has its result for a row of the A of the product's first or second matrix.
INLINE uint16_t* low_at(const Product& p, int64_t place, int side, int row) { return p.low + 2 * place * p.low_rank + row / 16 * 32 + 16 * side + row % 16; }
