package host

import (
	"cmp"
	"math"

	"github.com/moe/moe/experts"
)

func (q *Queue) Activate(dst experts.Buffer, g experts.Gated) error {
	var o opener
	out, gates, ups, scales := o.view(dst), o.view(g.Gate), o.view(g.Up), o.view(g.Scale)
	if o.err != nil {
		return o.err
	}
	slots, width := dst.Dim(1), dst.Dim(2)
	scratch := q.rows(width)
	q.Spread(dst.Dim(0)*slots, func(seat, row int) {
		gate, up := scratch(seat)
		gates.Load(gate, row/slots, row%slots)
		ups.Load(up, row/slots, row%slots)
		scale := float32(1)
		if scales.Given() {
			scale = scales.float(row/slots, row%slots)
		}
		Activate(g.Activation, scale, gate, up)
		out.Store(row/slots, row%slots, 0, gate)
	})
	return nil
}

// Activate replaces each gate by its activation with the same place of up, after multiplying both by a scale.
func Activate(a experts.Activation, scale float32, gates, ups []float32) {
	for i := range gates {
		gate, up := float32(scale*gates[i]), float32(scale*ups[i])
		if a.Limit > 0 {
			gate, up = min(gate, a.Limit), min(max(up, -a.Limit), a.Limit)
		}
		sigmoid := float32(1 / (1 + math.Exp(-float64(cmp.Or(a.Alpha, 1)*gate))))
		gates[i] = gate * sigmoid * (up + a.Offset)
	}
}
