// Package mask turns expert ids into [Skip], the id that every back end passes over.
//
// Ids at or above n become -1 with arithmetic alone, so the same steps run on any device:
//
//	clamp(x, -1, n-1) - n*clamp(x-(n-1), 0, 1)
//
// [Below] is that formula, and [Range] moves it to any run of ids. [Table], [Tokens] and [Capacity]
// cover ban lists, padding and overloaded experts. Skip stays Skip under every mask, so masks compose.
// A mask would also hide a bad id such as -5: pass ids from outside through [Check] first.
//
// Functions that take dst and ids accept the same slice for both.
package mask

import (
	"fmt"
	"math"
)

// Skip is the id of a slot that no expert serves.
const Skip = -1

// Below keeps an id in [0, n) and returns [Skip] for any other.
func Below(id, n int32) int32 {
	n = max(n, 0)
	x := clamp(id, Skip, n) // keeps the subtraction from overflowing at the int32 extremes
	return clamp(x, Skip, n-1) - n*clamp(x-(n-1), 0, 1)
}

// Complement keeps the ids that [Below] drops, counted from n, and returns [Skip] for ids below n.
func Complement(id, n int32) int32 {
	n = max(n, 0)
	return clamp(id, n-1, math.MaxInt32) - n
}

func clamp(x, lo, hi int32) int32 { return min(max(x, lo), hi) }

// Range keeps the ids in [Lo, Hi) and counts them from 0. It needs 0 <= Lo <= Hi.
type Range struct{ Lo, Hi int32 }

// Validate reports bounds that are negative or out of order.
func (r Range) Validate() error {
	if r.Lo < 0 || r.Hi < r.Lo {
		return fmt.Errorf("id range [%d, %d) needs 0 <= lo <= hi", r.Lo, r.Hi)
	}
	return nil
}

// Len returns the number of ids in the range.
func (r Range) Len() int { return int(r.Hi) - int(r.Lo) }

// ID masks one id.
func (r Range) ID(id int32) int32 { return Below(Complement(id, r.Lo), r.Hi-r.Lo) }

// Apply masks ids into dst.
func (r Range) Apply(dst, ids []int32) error {
	if err := r.Validate(); err != nil {
		return err
	}
	if err := sameLength(dst, ids); err != nil {
		return err
	}
	for i, id := range ids {
		dst[i] = r.ID(id)
	}
	return nil
}

// Partition returns consecutive ranges of the given sizes, from id 0. Each id below their sum
// survives exactly one of them.
func Partition(sizes ...int) ([]Range, error) {
	ranges := make([]Range, len(sizes))
	next := 0
	for i, size := range sizes {
		if size < 0 || size > math.MaxInt32-next {
			return nil, fmt.Errorf("part %d has %d ids, after %d: sizes must not be negative, and their sum must fit an int32", i, size, next)
		}
		ranges[i] = Range{int32(next), int32(next + size)}
		next += size
	}
	return ranges, nil
}

func sameLength(dst, ids []int32) error {
	if len(dst) != len(ids) {
		return fmt.Errorf("dst holds %d ids, want %d", len(dst), len(ids))
	}
	return nil
}
