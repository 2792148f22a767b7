// Package reference is the device that the others are judged against: plain loops, with each
// product summed in float64 and rounded once. It is slow.
package reference

import (
	"iter"
	"runtime"
	"slices"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/experts/internal/host"
)

// Open returns a reference device. It takes host buffers as they are, and borrows weights without a copy.
func Open() *experts.Device { return host.Open("reference", runtime.GOMAXPROCS(0), multiply) }

// batchSlots is how many slots of one expert share the decoding of its weights.
const batchSlots = 16

func multiply(p *host.Product) {
	byExpert := make([][]host.Slot, p.Experts)
	for _, slot := range p.Slots {
		byExpert[slot.Expert] = append(byExpert[slot.Expert], slot)
	}
	var batches [][]host.Slot
	for _, slots := range byExpert {
		batches = slices.AppendSeq(batches, slices.Chunk(slots, batchSlots))
	}
	p.Spread(len(batches), func(items iter.Seq[int]) {
		for i := range items {
			compute(p, batches[i])
		}
	})
}

// compute fills the rows of slots that all name one expert.
func compute(p *host.Product, slots []host.Slot) {
	x, y := make([][]float32, len(slots)), make([][]float32, len(slots))
	for i, slot := range slots {
		x[i], y[i] = make([]float32, p.Cols), make([]float32, p.Rows)
		p.Input(x[i], slot)
	}
	expert, w := slots[0].Expert, make([]float32, p.Cols)
	for row := range p.Rows {
		p.Weights(w, expert, row)
		for i := range slots {
			y[i][row] = float32(dot(w, x[i]) + float64(p.Bias(expert, row)))
		}
	}
	for i, slot := range slots {
		p.Store(slot, 0, y[i])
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
