package moe

import (
	"context"
	"errors"
	"math"
	"slices"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/steps"
)

// pass is one call of a composed layer. Its temporaries hold one chunk of tokens.
type pass struct {
	steps.Call
	*composed
	gates, ups, rows, local experts.Buffer // flat, since each bank gives them another shape
	total                   experts.Buffer // [chunk, H]
	zeros                   experts.Buffer // I32 [chunk, 1]: the shared expert's id
	gateLogits              experts.Buffer // [chunk, 2]
	gateIDs, gateWeights    experts.Buffer // [chunk, 1]
}

// run routes the whole batch at once, so that the stream checks all of it before anything is written and
// a capacity counts over all of it. The experts then take a chunk at a time.
func (c *composed) run(ctx context.Context, s *experts.Stream, batch experts.Batch) error {
	if s == nil {
		return errors.New("forward: no stream was given")
	}
	slots, err := steps.Slots(&batch, c.hidden, c.topK)
	if err != nil {
		return err
	}
	p, tokens := &pass{Call: steps.Call{Stream: s}, composed: c}, batch.Input.Dim(0)
	if batch.IDs.IsZero() {
		batch.IDs = p.Alloc(experts.I32, tokens, slots)
	}
	if batch.Weights.IsZero() {
		batch.Weights = p.Alloc(experts.F32, tokens, slots)
	}
	p.Do(func() error { return s.Route(c.routers, batch) })
	if p.Err == nil && tokens > 0 {
		chunk := p.reserve(tokens, slots)
		for lo := 0; lo < tokens && p.Err == nil; lo += chunk {
			p.Do(ctx.Err)
			p.chunk(batch, lo, min(lo+chunk, tokens))
		}
	}
	return p.Finish()
}

// reserve allocates the temporaries, and returns how many tokens they hold.
func (p *pass) reserve(tokens, slots int) int {
	inner, outer := 0, 0 // a token's values before and after the down projection
	if p.shared != nil {
		inner, outer = p.shared.width, p.hidden
	}
	for _, b := range p.routed {
		if b.projections != nil {
			inner, outer = max(inner, slots*b.projections.width), slots*p.hidden
		}
	}
	chunk := min(tokens, max(1, p.chunkBytes/experts.F32.Bytes(2*inner+outer+p.hidden+slots)))
	p.gates, p.ups = p.Alloc(experts.F32, chunk*inner), p.Alloc(experts.F32, chunk*inner)
	p.rows, p.local = p.Alloc(experts.F32, chunk*outer), p.Alloc(experts.I32, chunk*slots)
	p.total = p.Alloc(experts.F32, chunk, p.hidden)
	if p.shared != nil {
		p.zeros = steps.Place(&p.Call, "the shared expert's ids", make([]int32, chunk), chunk, 1)
	}
	if p.gate != nil {
		p.gateLogits = steps.Place(&p.Call, "the shared gate's logits", slices.Repeat([]float32{float32(math.Inf(-1))}, 2*chunk), chunk, 2)
		p.gateIDs, p.gateWeights = p.Alloc(experts.I32, chunk, 1), p.Alloc(experts.F32, chunk, 1)
	}
	return chunk
}

// chunk computes the tokens from lo to hi. It writes Output last, since that may be Input.
func (p *pass) chunk(batch experts.Batch, lo, hi int) {
	part := func(b experts.Buffer) experts.Buffer { return p.Slice(b, 0, lo, hi) }
	x, ids, weights := p.Single(part(batch.Input)), part(batch.IDs), part(batch.Weights)
	total, local := p.Slice(p.total, 0, 0, hi-lo), p.Shaped(p.local, hi-lo, ids.Dim(1))
	for i, b := range p.routed {
		p.Do(func() error { return p.Stream.Mask(local, ids, experts.Mask{Experts: p.ids, Range: &b.ids}) })
		sum := experts.Sum{Rows: x, IDs: local, Weights: weights, Accumulate: i > 0}
		switch {
		case b.projections == nil:
		case p.weightInput:
			sum.Rows, sum.Weights = p.apply(b.projections, x, local, weights), experts.Buffer{}
		default:
			sum.Rows = p.apply(b.projections, x, local, experts.Buffer{})
		}
		p.combine(total, sum)
	}
	if p.shared != nil {
		p.addShared(total, x, part(batch.Keep))
	}
	p.combine(part(batch.Output), experts.Sum{Rows: p.Single(total), Accumulate: batch.Accumulate})
}

// apply returns what each slot's expert makes of x, [T, 1, H], times an optional scale.
func (p *pass) apply(e *projections, x, ids, scale experts.Buffer) experts.Buffer {
	tokens, slots := ids.Dim(0), ids.Dim(1)
	gate, up := p.Shaped(p.gates, tokens, slots, e.width), p.Shaped(p.ups, tokens, slots, e.width)
	rows := p.Shaped(p.rows, tokens, slots, p.hidden)
	p.multiply(gate, e.gate, x, ids)
	p.multiply(up, e.up, x, ids)
	p.Do(func() error {
		return p.Stream.Activate(gate, experts.Gated{Gate: gate, Up: up, Scale: scale, Activation: p.activation})
	})
	p.multiply(rows, e.down, gate, ids)
	return rows
}

func (p *pass) addShared(total, x, keep experts.Buffer) {
	tokens := x.Dim(0)
	part := func(b experts.Buffer) experts.Buffer { return p.Slice(b, 0, 0, tokens) }
	zeros, ids, weights := part(p.zeros), p.Shaped(p.local, tokens, 1), part(p.gateWeights)
	p.Do(func() error { return p.Stream.Mask(ids, zeros, experts.Mask{Experts: 1, Keep: keep}) })
	if p.gate != nil {
		gate := experts.Batch{Logits: part(p.gateLogits), IDs: part(p.gateIDs), Weights: weights}
		p.multiply(p.Single(p.Slice(gate.Logits, 1, 0, 1)), p.gate, x, ids)
		p.Do(func() error { return p.Stream.Route(p.sigmoid, gate) })
	}
	rows := p.apply(p.shared, x, ids, experts.Buffer{})
	p.combine(total, experts.Sum{Rows: rows, IDs: ids, Weights: weights, Accumulate: true})
}

func (p *pass) multiply(dst experts.Buffer, w *experts.Weights, b, ids experts.Buffer) {
	p.Do(func() error { return p.Stream.MulMatID(dst, w, b, ids) })
}

func (p *pass) combine(dst experts.Buffer, sum experts.Sum) {
	p.Do(func() error { return p.Stream.Combine(dst, sum) })
}
