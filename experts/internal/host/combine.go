package host

import "github.com/moe/moe/experts"

func (q *Queue) Combine(dst experts.Buffer, sum experts.Sum) error {
	var o opener
	out, rows, ids, weights := o.view(dst), o.view(sum.Rows), o.view(sum.IDs), o.view(sum.Weights)
	if o.err != nil {
		return o.err
	}
	slots, rowCount, hidden := sum.Slots(), sum.Rows.Dim(1), dst.Dim(1)
	scratch := q.rows(hidden)
	q.Spread(dst.Dim(0), func(seat, t int) {
		total, row := scratch(seat)
		clear(total)
		for slot := range slots {
			if ids.Given() && ids.int(t, slot) < 0 {
				continue
			}
			weight := float32(1)
			if weights.Given() {
				weight = weights.float(t, slot)
			}
			rows.Load(row, t, slot%rowCount)
			AddScaled(total, weight, row)
		}
		if sum.Accumulate {
			out.Load(row, t, 0)
			AddScaled(total, 1, row)
		}
		out.Store(t, 0, 0, total)
	})
	return nil
}

// AddScaled adds weight·row to total, and rounds the products.
func AddScaled(total []float32, weight float32, row []float32) {
	for i, v := range row {
		total[i] += float32(weight * v) // the conversion keeps every architecture from fusing the two
	}
}
