package reference

import (
	"fmt"
	"io"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/experts/internal/host"
)

type rowDecoder = func(dst []float32, row int) error

func (q *queue) MulMatID(dst experts.Buffer, loaded io.Closer, b, ids experts.Buffer) (err error) {
	matrices := loaded.(*weights).matrices
	decoders := make([]rowDecoder, len(matrices))
	for id, m := range matrices {
		if decoders[id], err = m.RowDecoder(); err != nil {
			return fmt.Errorf("the weights of expert %d: %w", id, err)
		}
	}
	var p host.Product
	if err := p.Start(dst, len(matrices), b, ids); err != nil {
		return err
	}
	all := batches(p.IDs, len(matrices))
	q.Spread(len(all), func(_, i int) {
		id := p.IDs[all[i][0]]
		compute(&p, matrices[id], decoders[id], all[i])
	})
	q.Report.Path = kind
	return p.Fault
}

// compute fills the rows of slots that all name one matrix.
func compute(p *host.Product, m experts.Matrix, decode rowDecoder, slots []int) {
	rows, cols := m.Weights.Dim(0), m.Weights.Dim(1)
	x, y := make([][]float32, len(slots)), make([][]float32, len(slots))
	for i, slot := range slots {
		x[i], y[i] = make([]float32, cols), make([]float32, rows)
		p.Input.Load(x[i], slot/p.Slots, slot%p.InputRows)
	}
	w := make([]float32, cols)
	for row := range rows {
		_ = decode(w, row) // the stream has checked the shape
		bias := 0.0
		if m.Bias != nil {
			bias = float64(m.Bias[row])
		}
		for i := range slots {
			y[i][row] = float32(dot(w, x[i]) + bias)
		}
	}
	for i, slot := range slots {
		p.Dst.Store(slot/p.Slots, slot%p.Slots, 0, y[i])
	}
}

// dot keeps two sums, which the processor runs side by side.
func dot(w, x []float32) float64 {
	var even, odd float64
	k, x := 0, x[:len(w)]
	for ; k < len(w)-1; k += 2 {
		even += float64(w[k]) * float64(x[k])
		odd += float64(w[k+1]) * float64(x[k+1])
	}
	if k < len(w) {
		even += float64(w[k]) * float64(x[k])
	}
	return even + odd
}
