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
	q, l := on.(*queue), loaded.(*layer)
	defer q.release()
	if err := q.route(ctx, l.routers, &batch); err != nil {
		return err
	}
	q.layer, q.hidden, q.adding = l, batch.Input.Dim(1), batch.Accumulate
	tokens, slots := batch.Input.Dim(0), q.routing.Slots+1
	size := q.chunks(tokens, slots*(q.hidden+2*l.gate.rows+64)+2*q.hidden)
	q.x.Reserve(size, q.hidden, l.gate.forms|l.up.forms)
	q.h.Reserve(size*slots, l.gate.rows, l.down.forms)
	q.y.Reserve(size*slots, q.hidden, 0)
	q.gates = host.Resized(q.gates, size)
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
	if err := q.plan.check(&l.gate, &l.up, &l.down); err != nil {
		return err
	}
	if err := q.run(ctx, tokens, (*queue).loadToken); err != nil {
		return err
	}
	if err := q.run(ctx, q.plan.divide(&l.gate, q.Threads), (*queue).gateAndUp); err != nil {
		return err
	}
	if err := q.run(ctx, len(q.plan.slots), (*queue).prepareActivations); err != nil {
		return err
	}
	if err := q.run(ctx, q.plan.divide(&l.down, q.Threads), (*queue).down); err != nil {
		return err
	}
	return q.run(ctx, tokens*q.strips(), (*queue).combine)
}

// sortSlots plans the products of the chunk's slots, and of one more for each token: its shared expert's.
func (q *queue) sortSlots(tokens int) {
	l, r := q.layer, &q.routing
	q.ids = host.Resized(q.ids, tokens*(r.Slots+1))[:0]
	for t := q.first; t < q.first+tokens; t++ {
		for _, id := range r.IDs[t*r.Slots:][:r.Slots] {
			if id != mask.Skip && l.identity(id) {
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
	q.plan.sort(q.ids, len(l.gate.matrices), r.Slots+1)
}

func (q *queue) loadToken(s *seat, row int) {
	l, x := q.layer, q.x.Row(row, q.hidden)
	if q.routing.Padding(q.first + row) {
		return
	}
	q.routing.Input.Load(x, q.first+row, 0)
	q.x.Prepare(&s.Scratch, row, q.hidden, l.gate.forms|l.up.forms)
	if q.gates[row] = 1; l.sharedGate != nil {
		logit := 0.0
		for i, w := range l.sharedGate {
			logit += float64(w) * float64(x[i])
		}
		q.gates[row] = float32(1 / (1 + math.Exp(-logit)))
	}
}

func (q *queue) gateAndUp(s *seat, item int) {
	l, r := q.layer, &q.routing
	g, gate := q.plan.item(item)
	up, inputs := simd.Panel{Matrix: &l.up.matrices[g.id], First: gate.First, Count: gate.Count}, q.plan.inputs[g.lo:g.hi]
	gates := q.h.Values[g.lo*q.h.Stride+gate.First:]
	ups, stride := s.outputs(up.Count)
	gate.Multiply(&s.Scratch, gates, q.h.Stride, &q.x, inputs, up)
	up.Multiply(&s.Scratch, ups, stride, &q.x, inputs, q.plan.after(item))
	for i, slot := range q.plan.slots[g.lo:g.hi] {
		scale := float32(1)
		if l.weightInput && int32(g.id) != l.shared {
			scale = r.Weights[q.first*r.Slots+int(slot-inputs[i])] // each earlier token has one more slot here
		}
		q.level.Activate(l.activation, scale, gates[i*q.h.Stride:][:gate.Count], ups[i*stride:])
	}
}

// prepareActivations makes a place's activations its input.
func (q *queue) prepareActivations(s *seat, place int) {
	down := &q.layer.down.matrices[q.ids[q.plan.slots[place]]]
	q.h.Prepare(&s.Scratch, place, down.Cols, down.Forms())
	q.plan.inputs[place] = int32(place)
}

func (q *queue) down(s *seat, item int) { q.multiply(s, item, &q.h) }

func (q *queue) strips() int { return (q.hidden + strip - 1) / strip }

// combine adds up one strip of a token: its slots in order, its shared expert, and what the output held.
func (q *queue) combine(s *seat, item int) {
	r, row, first := &q.routing, item/q.strips(), item%q.strips()*strip
	token, places := q.first+row, q.plan.places[row*(r.Slots+1):]
	total := s.out[:min(strip, q.hidden-first)]
	clear(total)
	add := func(weight float32, in *simd.Input, row int) {
		q.level.AddScaled(total, weight, in.Row(row, q.hidden)[first:])
	}
	for slot, id := range r.IDs[token*r.Slots:][:r.Slots] {
		switch weight := r.Weights[token*r.Slots+slot]; {
		case id == mask.Skip:
		case places[slot] < 0:
			add(weight, &q.x, row)
		case q.layer.weightInput:
			add(1, &q.y, int(places[slot]))
		default:
			add(weight, &q.y, int(places[slot]))
		}
	}
	if place := places[r.Slots]; place >= 0 {
		add(q.gates[row], &q.y, int(place))
	}
	if q.adding {
		held := s.out[strip:][:len(total)]
		r.Output.Load(held, token, first)
		q.level.AddScaled(total, 1, held)
	}
	r.Output.Store(token, 0, first, total)
}
