package compose

import (
	"cmp"
	"context"
	"errors"

	"github.com/moe/moe/experts"
)

// chunk is the buffers of some tokens of a batch, once they are routed.
type chunk struct {
	tokens, slots         int
	input, output, keep   experts.Buffer
	ids, weights, factors experts.Buffer
	lengths               experts.Buffer
	accumulate            bool
}

// Finisher is a form for [Around] that can write the output of a layer without steps itself, which saves a pass over the rows.
// If it says so for the call in progress, it gets the batch's own Output, and must multiply each token's sum by its entry of any Factors.
type Finisher interface {
	Form
	Finishes() bool
}

// Forward routes the whole batch at once, so that a capacity counts over all of it and errors name the right token.
// The rest takes a chunk of tokens at a time.
func (f *composed) Forward(ctx context.Context, s *experts.Stream, batch experts.Batch) error {
	switch {
	case s == nil:
		return errors.New("forward: no stream was given")
	case s.Device() != f.device:
		return errors.New("forward: the layer is loaded on another device than the stream's")
	}
	slots, err := f.signature.Check(f.device, &batch)
	tokens := batch.Input.Dim(0)
	if err != nil || tokens == 0 && !f.foreign() {
		return err
	}
	c, size := call{composed: f, ctx: ctx, stream: s}, f.chunkSize(&batch, slots)
	if f.foreign() {
		c.memory, c.err = f.foreignMemory(f.measure(&batch, slots, size))
	} else {
		c.memory, c.err = s.Scratch(f.measure(&batch, slots, size))
		for c.err != nil && size > 1 { // a device that is short of memory may have room for smaller chunks
			size = (size + 1) / 2
			c.memory, c.err = s.Scratch(f.measure(&batch, slots, size))
		}
	}
	c.run(&batch, slots, size)
	return cmp.Or(c.err, c.fault)
}

// measure returns the bytes of temporaries that a batch needs, in chunks of the given size.
func (f *composed) measure(batch *experts.Batch, slots, size int) int {
	c := call{composed: f}
	c.run(batch, slots, size)
	return c.peak
}

// chunkSize divides the batch evenly into as few chunks as keep to the bounds.
func (f *composed) chunkSize(batch *experts.Batch, slots int) int {
	tokens := max(batch.Input.Dim(0), 1)
	if f.foreign() {
		return tokens
	}
	// So many tokens make every temporary a whole multiple of the alignment.
	sample := call{composed: f}
	sample.compute(chunk{tokens: alignment, slots: slots + f.fixedSlots, input: batch.Input})
	most := min(max(f.chunkBytes/(sample.peak/alignment), 1), chunkTokens)
	chunks := (tokens + most - 1) / most
	return (tokens + chunks - 1) / chunks
}

func (c *call) run(batch *experts.Batch, slots, size int) {
	all := c.route(batch, slots)
	for lo := 0; c.err == nil; lo += size {
		hi := min(lo+size, all.tokens)
		rows := func(b experts.Buffer) experts.Buffer { return c.slice(b, 0, lo, hi) }
		if c.runs() && !c.foreign() { // a foreign form must be called in any case, since other ranks may wait for it
			c.note(c.ctx.Err())
		}
		c.compute(chunk{
			tokens: hi - lo, slots: all.slots, input: rows(batch.Input), output: rows(batch.Output), keep: rows(batch.Keep),
			ids: rows(all.ids), weights: rows(all.weights), factors: rows(all.factors), lengths: rows(all.lengths), accumulate: batch.Accumulate,
		})
		if hi == all.tokens || c.stream == nil {
			break
		}
	}
	if c.fixedSlots > 0 && !batch.Lengths.IsZero() {
		c.combine(batch.Lengths, experts.Sum{Rows: c.single(c.slice(all.lengths, 1, c.fixedSlots, all.slots))})
	}
}

// route returns the slots of the whole batch, and fills the batch's IDs and Weights.
func (c *call) route(batch *experts.Batch, slots int) chunk {
	all := chunk{tokens: batch.Input.Dim(0), slots: slots + c.fixedSlots, ids: batch.IDs, weights: batch.Weights, lengths: batch.Lengths}
	if !all.lengths.IsZero() && c.fixedSlots > 0 {
		all.lengths = c.temporary(experts.F32, all.tokens, all.slots)
	}
	if all.ids.IsZero() || c.fixedSlots > 0 {
		all.ids = c.temporary(experts.I32, all.tokens, all.slots)
	}
	if c.routers == nil {
		c.mask(all.ids, batch.ReplayIDs, experts.Mask{Experts: c.ids, Keep: batch.Keep})
		all.weights = batch.ReplayWeights
		return all
	}
	if all.weights.IsZero() || c.fixedSlots > 0 {
		all.weights = c.temporary(experts.F32, all.tokens, all.slots)
	}
	all.factors = c.temporary(experts.F32, all.tokens)
	// A back end that declares no features may not know of factors. Scratch memory must not then scale its rows.
	for lo := 0; lo < all.tokens && !c.ones.IsZero() && c.runs(); lo += chunkTokens {
		hi := min(lo+chunkTokens, all.tokens)
		c.note(c.stream.Copy(c.slice(all.factors, 0, lo, hi), c.slice(c.ones, 0, 0, hi-lo)))
	}

	routing, mark := *batch, c.used
	routing.IDs, routing.Weights, routing.Factors, routing.Invariant = all.ids, all.weights, all.factors, c.invariant
	routing.Output, routing.RouterInput, routing.Lengths = experts.Buffer{}, experts.Buffer{}, experts.Buffer{}
	if !batch.RouterInput.IsZero() {
		routing.Input = batch.RouterInput
	}
	if c.routerNorm != nil && batch.Logits.IsZero() && batch.ReplayWeights.IsZero() {
		normed := c.temporary(experts.F32, all.tokens, c.hidden)
		c.normalize(c.single(normed), c.routerNorm, c.single(routing.Input), experts.Buffer{})
		routing.Input = normed
	}
	if c.fixedSlots > 0 {
		routing.Table, routing.Capacity = experts.Buffer{}, 0
	}
	if c.runs() {
		c.note(c.stream.Route(c.routers, routing))
	}
	if c.used = mark; c.fixedSlots > 0 {
		c.finishChosenSlots(batch, all)
	}
	return all
}

// finishChosenSlots masks the slots that come after the fixed ones, and gives the caller only those.
func (c *call) finishChosenSlots(batch *experts.Batch, all chunk) {
	ids, weights := c.slice(all.ids, 1, c.fixedSlots, all.slots), c.slice(all.weights, 1, c.fixedSlots, all.slots)
	count := c.ids - c.fixedSlots
	if !batch.Table.IsZero() || batch.Capacity > 0 {
		c.mask(ids, ids, experts.Mask{Experts: count, Table: batch.Table, Capacity: batch.Capacity})
	}
	if !batch.IDs.IsZero() {
		c.mask(batch.IDs, ids, experts.Mask{Experts: count})
	}
	if !batch.Weights.IsZero() {
		c.combine(batch.Weights, experts.Sum{Rows: c.single(weights)})
	}
}

// compute runs everything after the routing. It writes the output last, since that may be the input.
func (c *call) compute(k chunk) {
	if f, ok := c.routed.form.(Finisher); ok && len(c.before)+len(c.after)+len(c.final) == 0 && f.Finishes() {
		if c.runs() {
			c.note(f.Forward(c.ctx, c.stream, experts.Batch{
				Input: k.input, Output: k.output, Accumulate: k.accumulate, ReplayIDs: k.ids, ReplayWeights: k.weights, Keep: k.keep, Factors: k.factors,
			}))
		}
		return
	}
	mark := c.used
	total := c.temporary(experts.F32, k.tokens, c.hidden)
	routed := k
	routed.output, routed.accumulate = total, false
	// A BF16 token stays BF16 around experts that round their rows anyway, and each product then reads it with no copy.
	inner := experts.F32
	if c.narrow && k.input.Type() == experts.BF16 {
		inner = experts.BF16
	}
	if len(c.after) > 0 {
		routed.output = c.temporary(inner, k.tokens, c.expertHidden)
	}
	routed.input = c.apply(c.before, k.input, experts.Buffer{}, inner, &k)
	c.experts(&c.routed, &routed, c.expertHidden)
	c.apply(c.after, routed.output, total, experts.F32, &k)
	if c.shared.form != nil || c.shared.groups != nil {
		shared := k
		shared.output, shared.accumulate, shared.lengths = total, true, experts.Buffer{}
		c.experts(&c.shared, &shared, c.hidden)
	}
	total = c.apply(c.final, total, experts.Buffer{}, experts.F32, &k)
	c.combine(k.output, experts.Sum{Rows: c.single(total), Weights: c.shaped(k.factors, k.tokens, 1), Accumulate: k.accumulate})
	c.used = mark
}
