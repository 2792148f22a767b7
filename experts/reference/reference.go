// Package reference is the device that the others are judged against: plain loops, with each
// product summed in float64 and rounded once. It is slow.
package reference

import (
	"iter"
	"runtime"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/experts/internal/host"
)

// Open returns a reference device. It takes host buffers as they are, and borrows weights without a copy.
func Open() *experts.Device { return host.Open("reference", runtime.GOMAXPROCS(0), multiply) }

func multiply(p *host.Product) {
	p.Spread(len(p.Slots), func(items iter.Seq[int]) {
		x, w, y := make([]float32, p.Cols), make([]float32, p.Cols), make([]float32, p.Rows)
		for i := range items {
			slot := p.Slots[i]
			p.Input(x, slot)
			for row := range y {
				p.Weights(w, slot.Expert, row)
				sum := 0.0
				for k := range w {
					sum += float64(w[k]) * float64(x[k])
				}
				y[row] = float32(sum + float64(p.Bias(slot.Expert, row)))
			}
			p.Store(slot, 0, y)
		}
	})
}
