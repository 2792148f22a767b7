package host

import (
	"fmt"
	"io"
	"iter"
	"slices"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/mask"
)

// Product is the arithmetic that is left of one MulMatID once its ids are checked and its skipped rows
// are cleared. Its methods are safe for concurrent use.
type Product struct {
	Rows, Cols int    // M and K
	Experts    int    // E
	Slots      []Slot // those to compute, in token order

	threads    int
	matrices   []experts.Matrix
	weights    []func(dst []float32, row int) error
	input, dst view
	inputRows  int
}

// Slot is one row of the result.
type Slot struct{ Token, Index, Expert int }

// Spread is [Spread] on the device's threads.
func (p *Product) Spread(n int, worker func(items iter.Seq[int])) { Spread(p.threads, n, worker) }

// InputRow numbers the row of input that a slot reads. Slots with one number read the same values.
func (p *Product) InputRow(s Slot) int { return s.Token*p.inputRows + s.Index%p.inputRows }

// Input fills dst, [K], with a slot's input.
func (p *Product) Input(dst []float32, s Slot) { p.input.load(dst, s.Token, s.Index%p.inputRows) }

// Weights fills dst, [K], with one row of an expert's matrix.
func (p *Product) Weights(dst []float32, expert, row int) {
	_ = p.weights[expert](dst, row) // the stream has checked the shape
}

// Bias returns what an expert adds to one of its outputs.
func (p *Product) Bias(expert, row int) float32 {
	if bias := p.matrices[expert].Bias; bias != nil {
		return bias[row]
	}
	return 0
}

// Store writes a slot's outputs, from the given one on.
func (p *Product) Store(s Slot, first int, values []float32) {
	p.dst.store(s.Token, s.Index, first, values)
}

// weights borrows the weights and scales of its matrices, and has its own copy of their biases.
type weights struct {
	collected
	matrices []experts.Matrix
}

func (b *backend) LoadWeights(given []experts.Matrix) (io.Closer, error) {
	matrices := slices.Clone(given)
	for i := range matrices {
		matrices[i].Bias = slices.Clone(matrices[i].Bias)
	}
	return &weights{matrices: matrices}, nil
}

func (q *queue) MulMatID(dst experts.Buffer, loaded io.Closer, b, ids experts.Buffer) error {
	var o opener
	matrices := loaded.(*weights).matrices
	s := slotIDs{ids: o.ints(ids), slots: ids.Dim(1)}
	p := &Product{
		Rows: dst.Dim(2), Cols: b.Dim(2), Experts: len(matrices),
		threads: q.backend.threads, matrices: matrices, weights: make([]func([]float32, int) error, len(matrices)),
		input: o.view(b), dst: o.view(dst), inputRows: b.Dim(1),
	}
	if o.err != nil {
		return o.err
	}
	for id, m := range matrices {
		if p.weights[id], o.err = m.RowDecoder(); o.err != nil {
			return fmt.Errorf("the weights of expert %d: %w", id, o.err)
		}
	}
	s.check(0, ids.Dim(0), mask.Range{Hi: int32(p.Experts)})
	for i, id := range s.ids {
		slot := Slot{Token: i / s.slots, Index: i % s.slots, Expert: int(id)}
		if id == mask.Skip {
			clear(p.dst.row(slot.Token, slot.Index)[:dst.Type().Bytes(p.Rows)])
		} else {
			p.Slots = append(p.Slots, slot)
		}
	}
	q.backend.multiply(p)
	q.report.Path = q.backend.kind
	return s.fault
}
