package cuda

import "github.com/moe/moe/experts"

// latentCall is one call of a latent layer's Forward. Its routed experts and its shared one run as layers of their own,
// between rows in scratch memory.
type latentCall struct {
	extent
	layer          *latentLayer
	batch          *batchViews
	route          routeCall // only for the logits
	routed, shared layerCall
	thin           bool // the projections take the kernel for a few tokens
}

// latentViews is the batches of a latent layer's two inner layers.
type latentViews struct{ routed, shared batchViews }

func (h *hardware) latentCall(f *latentLayer, b *batchViews, inner *latentViews) latentCall {
	c := latentCall{
		layer: f, batch: b, route: h.routeCall(&f.routed.routing, b, f.routed.invariant),
		thin: b.tokens <= h.tuning.thinTokens && !f.routed.invariant,
	}
	inner.routed = *b
	inner.routed.input, inner.routed.output, inner.routed.accumulate = rowsOf(0, f.in.rows), rowsOf(0, f.in.rows), false
	if c.route.computesLogits() {
		inner.routed.logits = wordsView(alignment, f.routed.routing.rows) // any address makes them present; each part has its own
	}
	c.routed = h.layerCall(f.routed, &inner.routed)
	if f.shared != nil {
		inner.shared = batchViews{tokens: b.tokens, input: b.input, routerInput: b.input, keep: b.keep, output: rowsOf(0, f.out.rows)}
		c.shared = h.layerCall(f.shared, &inner.shared)
	}
	if c.tokens, c.slotsPerToken = b.tokens, c.routed.slotsPerToken; c.tokens > fullPartTokens {
		c.mostScratch = blockFor(new(c.need(fullPartTokens)).total())
	}
	return c
}

// rowsOf describes a BF16 row for each token.
func rowsOf(data pointer, width int) view { return paddedView(data, experts.BF16, 1, width) }

func (c *latentCall) copiesInput() bool { return !c.batch.input.direct(experts.BF16, c.layer.in.cols) }

// need lets the two inner layers share their regions, since one runs after the other.
func (c *latentCall) need(tokens int) sizes {
	f, s := c.layer, c.routed.need(tokens)
	s[regionLogits] = c.route.need(tokens)[regionLogits]
	if f.shared != nil {
		for i, size := range c.shared.need(tokens) {
			s[i] = max(s[i], size)
		}
	}
	if f.shared != nil || c.copiesInput() {
		s[regionOuter] = tokens * paddedBytes(experts.BF16, f.in.cols)
	}
	s[regionLatentIn] = tokens * paddedBytes(experts.BF16, f.in.rows)
	s[regionLatentOut] = s[regionLatentIn]
	return s
}

func (c *latentCall) schedule(s *schedule, p part) {
	f, b, at := c.layer, c.batch, &s.scratch
	// An inner layer looks for a part at its place in the batch, but scratch memory holds only this part.
	moveTo := func(v *view, region int) { v.data = at[region] - pointer(int64(p.first)*v.outer) }
	in := projectParams{in: b.input.from(p), out: rowsOf(at[regionLatentIn], f.in.rows)}
	out := projectParams{in: rowsOf(at[regionLatentOut], f.in.rows), out: b.output.from(p), keep: b.keep.from(p), accumulate: oneIf(b.accumulate)}
	if c.copiesInput() {
		copied := rowsOf(at[regionOuter], f.in.cols)
		s.combine(combineAnyRows, &combineParams{out: copied, rows: in.in, tokens: int32(p.tokens), slots: 1, rowsPerToken: 1, width: int32(f.in.cols)})
		in.in = copied
	}
	if c.route.computesLogits() {
		if c.thin && b.routerInput.direct(experts.BF16, f.in.cols) {
			in.logits = f.routed.routing.logitsParams(b.routerInput.from(p), p.tokens, at[regionLogits])
		} else {
			c.route.scheduleLogits(s, p)
		}
		moveTo(&c.routed.batch.logits, regionLogits)
	}
	c.project(s, p, f.in, &in)
	moveTo(&c.routed.batch.input, regionLatentIn)
	moveTo(&c.routed.batch.output, regionLatentOut)
	c.routed.schedule(s, p)
	if f.shared != nil {
		moveTo(&c.shared.batch.output, regionOuter)
		c.shared.schedule(s, p)
		out.addend = rowsOf(at[regionOuter], f.out.rows)
	}
	c.project(s, p, f.out, &out)
}

// project completes the arguments of a projection, and schedules it.
func (c *latentCall) project(s *schedule, p part, w dense, args *projectParams) {
	args.weights, args.bias, args.tokens, args.rows, args.cols = w.weights, w.bias, int32(p.tokens), int32(w.rows), int32(w.cols)
	if c.thin {
		rowBlocks := ceilDiv(w.rows, thinRows) + ceilDiv(int(args.logits.rows), thinRows)
		add(s, projectThin, grid{blocks: rowBlocks * ceilDiv(p.tokens, thinInputs)}, args)
		return
	}
	tiles := ceilDiv(w.rows, projectRows) * ceilDiv(p.tokens, projectTokens)
	add(s, projectTiles, grid{blocks: min(tiles, s.multiprocessors), sharedBytes: projectTiles.sharedBytes}, args)
}
