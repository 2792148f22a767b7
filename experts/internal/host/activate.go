package host

import (
	"cmp"
	"iter"
	"math"

	"github.com/moe/moe/experts"
)

func (q *queue) Activate(dst experts.Buffer, g experts.Gated) error {
	var o opener
	out, gates, ups, scales := o.view(dst), o.view(g.Gate), o.view(g.Up), o.floats(g.Scale)
	if o.err != nil {
		return o.err
	}
	slots, width := dst.Dim(1), dst.Dim(2)
	Spread(q.backend.threads, dst.Dim(0)*slots, func(rows iter.Seq[int]) {
		gate, up := make([]float32, width), make([]float32, width)
		for row := range rows {
			gates.load(gate, row/slots, row%slots)
			ups.load(up, row/slots, row%slots)
			scale := float32(1)
			if scales != nil {
				scale = scales[row]
			}
			for i := range gate {
				gate[i] = activate(g.Activation, float32(scale*gate[i]), float32(scale*up[i]))
			}
			out.store(row/slots, row%slots, 0, gate)
		}
	})
	return nil
}

func activate(a experts.Activation, gate, up float32) float32 {
	if a.Limit > 0 {
		gate, up = min(gate, a.Limit), min(max(up, -a.Limit), a.Limit)
	}
	sigmoid := float32(1 / (1 + math.Exp(-float64(cmp.Or(a.Alpha, 1)*gate))))
	return gate * sigmoid * (up + a.Offset)
}
