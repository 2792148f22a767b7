package host

import (
	"iter"

	"github.com/moe/moe/experts"
)

func (q *queue) Combine(dst experts.Buffer, sum experts.Sum) error {
	var o opener
	out, rows, ids, weights := o.view(dst), o.view(sum.Rows), o.ints(sum.IDs), o.floats(sum.Weights)
	if o.err != nil {
		return o.err
	}
	slots, rowCount, hidden := sum.Slots(), sum.Rows.Dim(1), dst.Dim(1)
	Spread(q.backend.threads, dst.Dim(0), func(tokens iter.Seq[int]) {
		total, row := make([]float32, hidden), make([]float32, hidden)
		for t := range tokens {
			clear(total)
			for slot := range slots {
				if ids != nil && ids[t*slots+slot] < 0 {
					continue
				}
				weight := float32(1)
				if weights != nil {
					weight = weights[t*slots+slot]
				}
				rows.load(row, t, slot%rowCount)
				addScaled(total, weight, row)
			}
			if sum.Accumulate {
				out.load(row, t, 0)
				addScaled(total, 1, row)
			}
			out.store(t, 0, 0, total)
		}
	})
	return nil
}

func addScaled(total []float32, weight float32, row []float32) {
	for i, v := range row {
		total[i] += float32(weight * v) // the conversion keeps every architecture from fusing the two
	}
}
