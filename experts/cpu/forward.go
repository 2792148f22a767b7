package cpu

import (
	"context"
	"io"
	"math"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/experts/cpu/internal/simd"
	"github.com/moe/moe/experts/internal/host"
	"github.com/moe/moe/mask"
)

// strip is how many of a token's outputs one thread adds up at a time.
const strip = 512

// Forward routes the whole batch, since a capacity counts over all of it, and then runs the experts a chunk at a time.
func (b *backend) Forward(ctx context.Context, on experts.Queue, loaded io.Closer, batch experts.Batch) error {
	q, l := on.(*queue), loaded.(*fusedLayer)
	defer q.release()
	if err := q.route(ctx, l.routers, &batch); err != nil {
		return err
	}
	q.layer, q.hidden, q.adding = l, batch.Input.Dim(1), batch.Accumulate
	tokens, slots := batch.Input.Dim(0), q.routing.Slots+1
	adapted := l.adapters[gateProjection].floats() + l.adapters[upProjection].floats() + l.adapters[downProjection].floats()
	size, err := q.chunks(tokens, slots*(q.hidden+2*l.up.rows+adapted+64)+2*q.hidden, func(size int) {
		q.x.Reserve(size, q.hidden, l.tokenForms())
		q.h.Reserve(size*slots, l.up.rows, l.down.forms|l.adapters[downProjection].a.forms)
		q.reserveAdapted(size * slots)
		q.y.Reserve(size*slots, q.hidden, 0)
		q.gates = host.Resized(q.gates, size)
	})
	if err != nil {
		return err
	}
	for q.first = 0; q.first < tokens; q.first += size {
		if err := q.forward(ctx, min(size, tokens-q.first)); err != nil {
			return err
		}
	}
	q.ran(l.gate.decoded || l.up.decoded || l.down.decoded)
	return q.routing.Fault
}

// forward runs one chunk. It writes the output last, since that may be the input.
func (q *queue) forward(ctx context.Context, tokens int) error {
	l := q.layer
	q.sortSlots(tokens)
	if err := q.work.check(&l.gate, &l.up, &l.down); err != nil {
		return err
	}
	for p := range l.adapters {
		if d := &l.adapters[p]; d.present() {
			if err := q.work.check(&d.a); err != nil {
				return err
			}
		}
	}
	if err := q.run(ctx, tokens, (*queue).loadToken); err != nil {
		return err
	}
	if err := q.runIf(ctx, l.adapters[gateProjection].present() || l.adapters[upProjection].present(), 2*len(q.work.groups), (*queue).adaptGateAndUp); err != nil {
		return err
	}
	if err := q.run(ctx, q.work.divide(&l.up, q.Threads), (*queue).gateAndUp); err != nil {
		return err
	}
	if err := q.run(ctx, len(q.work.slots), (*queue).prepareActivations); err != nil {
		return err
	}
	if err := q.runIf(ctx, l.adapters[downProjection].present(), len(q.work.groups), (*queue).adaptDown); err != nil {
		return err
	}
	if err := q.run(ctx, q.work.divide(&l.down, q.Threads), (*queue).down); err != nil {
		return err
	}
	if err := q.runIf(ctx, l.normed, len(q.work.slots), (*queue).normalizeResult); err != nil {
		return err
	}
	if err := q.runIf(ctx, q.routing.Lengths.Given(), tokens, (*queue).measure); err != nil {
		return err
	}
	return q.run(ctx, tokens*q.strips(), (*queue).combine)
}

// runIf runs a step that only some layers or batches need.
func (q *queue) runIf(ctx context.Context, needed bool, items int, step func(q *queue, s *seat, item int)) error {
	if !needed {
		return nil
	}
	return q.run(ctx, items, step)
}

// sortSlots makes the work list of the chunk, in which each token has one more slot for the shared expert.
func (q *queue) sortSlots(tokens int) {
	l, r := q.layer, &q.routing
	q.ids = host.Resized(q.ids, tokens*(r.Slots+1))[:0]
	for t := q.first; t < q.first+tokens; t++ {
		for _, id := range r.IDs[t*r.Slots:][:r.Slots] {
			if id != mask.Skip && !l.roles[id].multiplies {
				id = mask.Skip
			}
			q.ids = append(q.ids, id)
		}
		if r.Padding(t) {
			q.ids = append(q.ids, mask.Skip)
		} else {
			q.ids = append(q.ids, l.shared)
		}
	}
	q.work.sort(q.ids, len(l.roles), r.Slots+1)
}

func (q *queue) loadToken(s *seat, row int) {
	l, x := q.layer, q.x.Row(row, q.hidden)
	if q.routing.Padding(q.first + row) {
		return
	}
	q.routing.Input.Load(x, q.first+row, 0)
	q.x.Prepare(&s.Scratch, row, q.hidden, l.tokenForms())
	if q.gates[row] = 1; l.sharedGate != nil {
		logit := 0.0
		for i, w := range l.sharedGate {
			logit += float64(w) * float64(x[i])
		}
		q.gates[row] = float32(1 / (1 + math.Exp(-logit)))
	}
}

// gateAndUp computes one panel of an expert's activations, for a group of its slots.
func (q *queue) gateAndUp(s *seat, item int) {
	l, r := q.layer, &q.routing
	g, up := q.work.item(item)
	role, inputs, next := &l.roles[g.id], q.work.inputs[g.lo:g.hi], q.work.after(item)
	activations := q.h.Values[g.lo*q.h.Stride+up.First:]
	ups, stride := s.outputs(up.Count)
	// Each product fetches ahead the panel that comes after it, which for the next item is its gate if it has one.
	if nextGroup, _ := q.work.item(item + 1); next.Matrix != nil && l.roles[nextGroup.id].gated {
		next.Matrix = &l.gate.matrices[nextGroup.id]
	}
	if role.gated {
		gate := simd.Panel{Matrix: &l.gate.matrices[g.id], First: up.First, Count: up.Count}
		q.project(s, gateProjection, g, gate, up, activations, q.h.Stride)
		q.project(s, upProjection, g, up, next, ups, stride)
	} else {
		q.project(s, upProjection, g, up, next, activations, q.h.Stride)
	}
	for i, slot := range q.work.slots[g.lo:g.hi] {
		scale, row := float32(1), activations[i*q.h.Stride:][:up.Count]
		if role.weightInput {
			scale = r.Weights[q.first*r.Slots+int(slot-inputs[i])] // each earlier token has one more slot here
		}
		if role.gated {
			q.level.Activate(role.activation, scale, row, ups[i*stride:])
		} else {
			q.level.ActivateUngated(role.activation, scale, row)
		}
	}
}

// prepareActivations makes a place's activations its input.
func (q *queue) prepareActivations(s *seat, place int) {
	down := &q.layer.down.matrices[q.ids[q.work.slots[place]]]
	q.h.Prepare(&s.Scratch, place, down.Cols, down.Forms()|q.layer.adapters[downProjection].a.forms)
	q.work.inputs[place] = int32(place)
}

func (q *queue) down(s *seat, item int) {
	g, panel := q.work.item(item)
	q.project(s, downProjection, g, panel, q.work.after(item), q.y.Values[g.lo*q.y.Stride+panel.First:], q.y.Stride)
}

func (q *queue) strips() int { return (q.hidden + strip - 1) / strip }

// term returns the weight and the values of what a slot adds to a row of the chunk. A skipped slot has no values.
func (q *queue) term(row, slot int) (weight float32, values []float32) {
	r := &q.routing
	at, place := (q.first+row)*r.Slots+slot, int(q.work.places[row*(r.Slots+1)+slot])
	switch id := r.IDs[at]; {
	case id == mask.Skip:
		return 0, nil
	case q.layer.roles[id].identity:
		return r.Weights[at], q.x.Row(row, q.hidden)
	case place < 0: // no group owns the id
		return 0, nil
	case q.layer.roles[id].weightInput:
		return 1, q.y.Row(place, q.hidden)
	}
	return r.Weights[at], q.y.Row(place, q.hidden)
}

// measure writes the lengths of a token's terms.
func (q *queue) measure(s *seat, row int) {
	lengths := s.out[:q.routing.Slots]
	for slot := range lengths {
		weight, values := q.term(row, slot)
		squares := 0.0
		for _, v := range values {
			squares += float64(v) * float64(v)
		}
		lengths[slot] = float32(math.Abs(float64(weight)) * math.Sqrt(squares))
	}
	q.routing.Lengths.Store(q.first+row, 0, 0, lengths)
}

// combine adds up one strip of a token: its slots in order, its shared expert, and what the output held.
func (q *queue) combine(s *seat, item int) {
	r, row, first := &q.routing, item/q.strips(), item%q.strips()*strip
	token, places := q.first+row, q.work.places[row*(r.Slots+1):]
	total := s.out[:min(strip, q.hidden-first)]
	clear(total)
	for slot := range r.Slots {
		if weight, values := q.term(row, slot); values != nil {
			q.level.AddScaled(total, weight, values[first:])
		}
	}
	if place := places[r.Slots]; place >= 0 {
		q.level.AddScaled(total, q.gates[row], q.y.Row(int(place), q.hidden)[first:])
	}
	if factor := r.Factors[token]; factor != 1 {
		for i := range total {
			total[i] = factor
		}
	}
	if q.adding {
		held := s.out[strip:][:len(total)]
		r.Output.Load(held, token, first)
		q.level.AddScaled(total, 1, held)
	}
	r.Output.Store(token, 0, first, total)
}
