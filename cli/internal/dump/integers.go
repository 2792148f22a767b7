package dump

import (
	"fmt"
	"math"

	"github.com/moe/moe/internal/budget"
	"github.com/moe/moe/models/tensorfile"
)

// exactBelow is, for each float type, the least whole number that a larger one may have been rounded to. F64 is read as F32.
var exactBelow = map[string]float64{"BF16": 1 << 8, "F16": 1 << 11, "F32": 1 << 24, "F64": 1 << 24}

// Integers returns the values of a tensor of ids or types. They may be floats, as in a dump that casts every tensor.
func Integers(t tensorfile.Tensor) ([]int32, error) {
	limit, isFloat := exactBelow[t.DType]
	if !isFloat {
		return t.Int32s()
	}
	floats, err := t.Float32s()
	if err != nil {
		return nil, err
	}
	values, err := budget.Make[int32](len(floats))
	if err != nil {
		return nil, fmt.Errorf("tensor %q: %w", t.Name, err)
	}
	for i, f := range floats {
		if v := float64(f); v != math.Trunc(v) || math.Abs(v) >= limit {
			return nil, fmt.Errorf("tensor %q has %v at position %d: want an integer type, or in %s whole numbers below %.0f", t.Name, f, i, t.DType, limit)
		}
		values[i] = int32(f)
	}
	return values, nil
}
