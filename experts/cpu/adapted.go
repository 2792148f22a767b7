package cpu

import (
	"cmp"
	"math"
	"slices"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/experts/cpu/internal/simd"
	"github.com/moe/moe/experts/internal/host"
	"github.com/moe/moe/internal/budget"
)

// The projections of an expert.
const (
	gateProjection = iota
	upProjection
	downProjection
	projectionCount
)

// adapters is the low-rank updates B·A and the orders of inputs of one projection, by id. It is empty if no matrix has either.
type adapters struct {
	a       weights
	b       [][]float32 // transposed, so that an update is a sum of rows, which are padded for the vector code
	columns [][]int32
	ordered int // the most columns of a matrix that has an order
}

func (d *adapters) present() bool { return d.b != nil }

// load takes what the matrix of an id has beside its weights. There are so many ids.
func (d *adapters) load(level *simd.Level, id int32, ids int, m experts.Matrix) error {
	if m.LowRank == nil && m.Columns == nil {
		return nil
	}
	if !d.present() {
		d.a.matrices, d.b, d.columns = make([]simd.Matrix, ids), make([][]float32, ids), make([][]int32, ids)
	}
	d.columns[id], d.ordered = slices.Clone(m.Columns), max(d.ordered, len(m.Columns))
	if m.LowRank == nil {
		return nil
	}
	b, readErr := m.LowRank.B.Float32s()
	pitch, rank := simd.Padded(m.LowRank.B.Dim(0)), m.LowRank.B.Dim(1)
	transposed, err := budget.Make[float32](rank * pitch)
	if err := cmp.Or(readErr, err); err != nil {
		return err
	}
	for i, v := range b {
		transposed[i%rank*pitch+i/rank] = v
	}
	d.b[id] = transposed
	return d.a.load(level, id, experts.Matrix{Weights: m.LowRank.A})
}

// floats returns the scratch memory that the adapters take for each place.
func (d *adapters) floats() int { return d.a.rows + d.ordered }

// adaptedInputs is what the products of one projection read beside their usual input, by place.
type adaptedInputs struct {
	low     []float32  // A times the input
	ordered simd.Input // the input in the order of the matrix's columns
}

// reserveAdapted makes room for the adapted inputs of so many places.
func (q *queue) reserveAdapted(places int) {
	for p, w := range q.layer.projections() {
		if d, in := &q.layer.adapters[p], &q.adapted[p]; d.present() {
			in.low = host.Resized(in.low, places*d.a.rows)
			in.ordered.Reserve(min(d.ordered, 1)*places, d.ordered, w.forms)
		}
	}
}

func (q *queue) adaptGateAndUp(s *seat, item int) { q.adapt(s, gateProjection+item%2, item/2, &q.x) }
func (q *queue) adaptDown(s *seat, item int)      { q.adapt(s, downProjection, item, &q.h) }

// adapt fills the adapted inputs of one group of the work list.
func (q *queue) adapt(s *seat, projection, group int, from *simd.Input) {
	d, in, g := &q.layer.adapters[projection], &q.adapted[projection], q.work.groups[group]
	if !d.present() {
		return
	}
	a, inputs := &d.a.matrices[g.id], q.work.inputs[g.lo:g.hi]
	for first := 0; first < a.Rows; first += simd.MaxPanel {
		panel := simd.Panel{Matrix: a, First: first, Count: min(a.Rows-first, simd.MaxPanel)}
		panel.Multiply(&s.Scratch, in.low[g.lo*d.a.rows+first:], d.a.rows, from, inputs, simd.Panel{})
	}
	columns := d.columns[g.id]
	for i := 0; i < len(inputs) && columns != nil; i++ {
		row, ordered := from.Row(int(inputs[i]), len(columns)), in.ordered.Row(g.lo+i, len(columns))
		for j, input := range columns {
			ordered[j] = row[input]
		}
		in.ordered.Prepare(&s.Scratch, g.lo+i, len(columns), q.layer.projections()[projection].matrices[g.id].Forms())
	}
}

// project writes the products of a panel of a projection with a group's inputs, its update included, at every stride of out.
func (q *queue) project(s *seat, projection int, g group, panel, next simd.Panel, out []float32, stride int) {
	d, in, from, inputs := &q.layer.adapters[projection], &q.adapted[projection], &q.x, q.work.inputs[g.lo:g.hi]
	if projection == downProjection {
		from = &q.h
	}
	if d.present() && d.columns[g.id] != nil {
		from, inputs = &in.ordered, s.places[:len(inputs)]
		for i := range inputs {
			inputs[i] = int32(g.lo + i)
		}
	}
	panel.Multiply(&s.Scratch, out, stride, from, inputs, next)
	for i := 0; i < len(inputs) && d.present(); i++ {
		for r, factor := range in.low[(g.lo+i)*d.a.rows:][:d.a.matrices[g.id].Rows] {
			q.level.AddScaled(out[i*stride:][:panel.Count], factor, d.b[g.id][r*simd.Padded(panel.Rows)+panel.First:])
		}
	}
}

// normalizeResult applies an expert's norm, if it has one, to its result at a place.
func (q *queue) normalizeResult(_ *seat, place int) {
	n := q.layer.roles[q.ids[q.work.slots[place]]].norm
	if n == nil {
		return
	}
	row, squares := q.y.Row(place, q.hidden), 0.0
	for i, v := range row {
		term := float64(v)
		if n.WeightsFirst {
			term *= float64(n.Weights[i])
		}
		squares += term * term
	}
	scale := 1 / math.Sqrt(squares/float64(len(row))+float64(n.Epsilon))
	for i, v := range row {
		row[i] = float32(float64(v) * scale * float64(n.Weights[i]))
	}
}

// normsOf returns the norm of each of a group's experts, with a row of weights of its own or a shared one.
func normsOf(g experts.Group, hidden int) []*experts.Norm {
	norms := make([]*experts.Norm, len(g.Experts))
	if g.Norm == nil {
		return norms
	}
	weights := slices.Clone(g.Norm.Weights)
	if weights == nil {
		weights = slices.Repeat([]float32{1}, hidden)
	}
	for i := range norms {
		norms[i] = &experts.Norm{Weights: weights[i*hidden%len(weights):][:hidden], Epsilon: g.Norm.Epsilon, WeightsFirst: g.Norm.WeightsFirst}
	}
	return norms
}
