package cpu

import (
	"iter"
	"slices"
	"unsafe"

	"gonum.org/v1/gonum/blas/gonum"

	"github.com/moe/moe/experts/internal/host"
)

const (
	// panelRows is how many rows of weights a thread decodes, and keeps in its cache while an expert's slots go by.
	panelRows = 16
	// run is the most terms that are summed in float32, so that the error does not grow with K.
	run = 2048
	// lanes is the number of float32 values in 16 bytes.
	lanes = 4
)

// term is a slot with its decoded input.
type term struct {
	host.Slot
	input []float32
}

// multiply gives each thread one panel of one expert at a time.
func multiply(p *host.Product) {
	groups := groupByExpert(p)
	panels := (p.Rows + panelRows - 1) / panelRows
	p.Spread(len(groups)*panels, func(items iter.Seq[int]) {
		panel, out := alignedRows(min(panelRows, p.Rows), p.Cols), make([]float32, panelRows)
		for item := range items {
			group, first := groups[item/panels], item%panels*panelRows
			expert, out := group[0].Expert, out[:min(panelRows, p.Rows-first)]
			for i := range out {
				p.Weights(panel[i], expert, first+i)
			}
			for _, t := range group {
				for i := range out {
					out[i] = float32(dot(t.input, panel[i]) + float64(p.Bias(expert, first+i)))
				}
				p.Store(t.Slot, first, out)
			}
		}
	})
}

// groupByExpert returns the slots of each expert that has any. It decodes each row of input that they read once.
func groupByExpert(p *host.Product) [][]term {
	var firstReaders []term
	groups, inputs := make([][]term, p.Experts), map[int][]float32{}
	for _, slot := range p.Slots {
		input, known := inputs[p.InputRow(slot)]
		if !known {
			input = make([]float32, p.Cols)
			inputs[p.InputRow(slot)] = input
			firstReaders = append(firstReaders, term{slot, input})
		}
		groups[slot.Expert] = append(groups[slot.Expert], term{slot, input})
	}
	p.Spread(len(firstReaders), func(items iter.Seq[int]) {
		for i := range items {
			p.Input(firstReaders[i].input, firstReaders[i].Slot)
		}
	})
	return slices.DeleteFunc(groups, func(group []term) bool { return len(group) == 0 })
}

// dot needs a y that starts on a 16-byte boundary: Sdot adds the values before such a boundary apart
// from the rest, so its result would otherwise depend on the address.
func dot(x, y []float32) (sum float64) {
	var blas gonum.Implementation
	for k := 0; k < len(x); k += run {
		sum += float64(blas.Sdot(min(run, len(x)-k), x[k:], 1, y[k:], 1))
	}
	return sum
}

// alignedRows returns rows that each start on a 16-byte boundary.
func alignedRows(count, length int) [][]float32 {
	stride := (length + lanes - 1) / lanes * lanes
	block := make([]float32, count*stride+lanes)
	block = block[lanes-uintptr(unsafe.Pointer(&block[0]))/4%lanes:]
	rows := make([][]float32, count)
	for i := range rows {
		rows[i] = block[i*stride:][:length]
	}
	return rows
}
