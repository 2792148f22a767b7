package webgpu

import (
	"math"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/mask"
)

func (q *queue) Mask(dst, ids experts.Buffer, m experts.Mask) error {
	keep := m.Keep
	for p := range q.parts(ids.Dim(0), ids.Dim(1), 0, dst, ids, keep) {
		m.Keep = p.of(keep)
		q.mask(p.of(dst), p.of(ids), m)
		q.limit(p.of(dst), m.Experts, m.Capacity) // a range leaves each expert's slots as they are, so it may come first
	}
	return q.done()
}

// mask checks ids, and applies every mask but the capacity.
func (q *queue) mask(dst, ids experts.Buffer, m experts.Mask) {
	kept := mask.Range{Hi: int32(m.Experts)}
	if m.Range != nil {
		kept = *m.Range
	}
	q.forEach("mask", [3]int{ids.Dim(0), ids.Dim(1), 1}, []int{m.Experts, int(kept.Lo), int(kept.Hi)}, dst, ids, m.Keep, m.Table, q.status())
}

// limit applies a capacity to checked ids. It counts on from the earlier parts of the batch.
func (q *queue) limit(ids experts.Buffer, count, capacity int) {
	if capacity > 0 {
		q.dispatch(shader{name: "capacity"}, 1, []int{ids.Dim(0), ids.Dim(1), count, min(capacity, math.MaxInt32)},
			ids, q.temporary(servedRole, experts.I32, count))
	}
}
