package host

import (
	"github.com/moe/moe/experts"
	"github.com/moe/moe/mask"
	"github.com/moe/moe/router"
)

func (q *Queue) Combine(dst experts.Buffer, sum experts.Sum) error {
	var o opener
	out, rows, weights := o.view(dst), o.view(sum.Rows), o.view(sum.Weights)
	ids := slotIDs{IDs: o.ints(nil, sum.IDs), Slots: sum.Slots()}
	if o.err != nil {
		return o.err
	}
	masked := len(ids.IDs) > 0
	if masked {
		ids.check(0, dst.Dim(0), mask.Range{Hi: router.MaxExperts})
	}
	slots, rowCount, hidden := sum.Slots(), sum.Rows.Dim(1), dst.Dim(1)
	scratch := q.rows(hidden)
	q.Spread(dst.Dim(0), func(seat, t int) {
		total, row := scratch(seat)
		clear(total)
		for slot := range slots {
			if masked && ids.IDs[t*slots+slot] == mask.Skip {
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
	return ids.Fault
}

// AddScaled adds weight·row to total, and rounds the products.
func AddScaled(total []float32, weight float32, row []float32) {
	for i, v := range row {
		total[i] += float32(weight * v) // the conversion keeps every architecture from fusing the two
	}
}
