package cuda

import "github.com/moe/moe/experts"

// A layer takes no more scratch memory than a batch of so many tokens would, since larger parts are no faster.
const fullPartTokens = 1 << 14

// layerCall is one call of a fused layer's Forward. Its slots per token include the shared expert's.
type layerCall struct {
	extent
	layer     *fusedLayer
	batch     *batchViews
	route     routeCall
	rule      pathRule
	input     view         // what the experts read; if that is a normed copy, the address is left to each part
	rowType   experts.Type // of the rows between kernels
	oneLaunch bool         // one kernel runs the whole layer
	// pathName is for the report. It is the plain path's if any product takes that path, since it is the slow one.
	pathName string
}

// spread returns the batch's slots, and the number of ids that share them. A shared expert on its own gets every token.
func (c *layerCall) spread() (slots, ids int) {
	if c.layer.bankCount == 0 {
		return c.tokens, 1
	}
	return c.tokens * c.slotsPerToken, c.layer.routing.ids
}

// layerCall makes the choices that hold for every part of a batch.
func (h *hardware) layerCall(f *fusedLayer, b *batchViews) layerCall {
	c := layerCall{
		extent: extent{tokens: b.tokens, slotsPerToken: b.topK + int(oneIf(f.shared))},
		layer:  f, batch: b, route: h.routeCall(&f.routing, b, f.invariant),
		rowType: experts.F32, pathName: plainPath.name,
	}
	c.rule = h.pathRule(c.tokens, c.slotsPerToken, 3*f.hidden*f.width)
	c.rule.few = c.rule.few && !f.invariant
	slots, ids := c.spread()
	c.rule.pairs = h.takesPairs(slots, ids)
	c.rule.fp8 = f.allowsFP8 && c.rule.hopper && !c.rule.few && (f.invariant || slots >= h.tuning.fp8Rows*ids)
	c.rule.longRuns = f.invariant || c.tokens*c.slotsPerToken > 2*thinInputs*f.experts
	c.rule.narrow = !f.invariant && slots < h.tuning.narrowRows*ids

	anyPlain := false
	for i := range f.segments {
		for _, w := range f.segments[i].used() {
			if path := c.rule.path(w.format); path == plainPath {
				anyPlain = true
			} else {
				c.rowType, c.pathName = experts.BF16, path.name
			}
		}
	}
	if c.input = b.input; f.inputNorm.present() {
		c.input = paddedView(0, c.normedType(), 1, f.hidden)
	}
	if c.oneLaunch = !f.hasExtras() && c.fitsOneLaunch(&h.tuning); c.oneLaunch {
		c.pathName = oneLaunchName
	} else if anyPlain {
		c.pathName = plainPath.name
	}
	if c.route.rounds = !c.oneLaunch && !anyPlain && c.logitsCanRound(); c.route.rounds {
		c.input = paddedView(0, experts.BF16, 1, f.hidden)
	}
	if c.tokens > fullPartTokens {
		c.mostScratch = blockFor(new(c.need(fullPartTokens)).total())
	}
	return c
}

// downSums reports whether the kernel of the down product also adds up the slots.
func (c *layerCall) downSums() bool {
	segments := c.layer.segments
	return c.oneLaunch || len(segments) == 1 && len(c.layer.expertNorms) == 0 && c.rule.path(segments[0].down().format) == fewTokensPath
}

// productSelects reports whether the kernel of the first product also chooses the experts, which saves a launch.
// It can only if no kernel before it needs the slots.
func (c *layerCall) productSelects(p part) bool {
	f := c.layer
	if len(f.segments) == 0 || c.batch.capacity > 0 || f.weightInput || f.rank > 0 {
		return false
	}
	first := f.segments[0].first()
	return c.rule.path(first.format) == fewTokensPath && f.segments[0].activatesInProduct() && !c.rule.stages(first, c.input) &&
		p.tokens <= fewChoosing && c.route.inRegisters()
}

func (c *layerCall) need(tokens int) sizes {
	f, s, slots := c.layer, c.route.need(tokens), tokens*c.slotsPerToken
	s.addWorkList(slots, f.experts)
	c.addNorms(&s, tokens)
	c.addAdapters(&s, slots)
	s[regionMix], s[regionHiddenScale], s[regionFactors] = 4*slots, 4*slots, 4*tokens
	s[regionHidden] = slots * paddedBytes(c.rowType, f.width)
	for i := range f.segments {
		segment := &f.segments[i]
		s.addInput(c.rule, segment.first(), c.input, tokens)
		if !segment.activatesInProduct() {
			s.addInput(c.rule, segment.up(), c.input, tokens)
			s[regionUp] = s[regionHidden]
		}
		if c.rule.usesPanels(segment) {
			s.addPanels(segment, slots)
		}
		if !c.downSums() {
			s[regionRows] = slots * paddedBytes(c.rowType, f.hidden)
		}
	}
	if f.weightInput {
		s[regionSlotScale] = 4 * slots
	}
	return s
}

// layerPart is the arguments that the launches of one part of a layer's batch share.
type layerPart struct {
	input, hidden view
	selection     selectParams
	sum           combineParams
}

// schedule adds the norms, the routing, each segment's products, and the sum over the slots.
func (c *layerCall) schedule(s *schedule, p part) {
	var args layerPart
	c.describe(s, p, &args)
	c.scheduleNorms(s, p, args.input)
	if c.oneLaunch {
		c.scheduleOneLaunch(s, p, &args)
		return
	}
	c.route.scheduleLogits(s, p)
	selects := c.productSelects(p)
	if !selects {
		c.route.scheduleSelection(s, &args.selection)
	}
	for i := range c.layer.segments {
		c.scheduleSegment(s, &args, &c.layer.segments[i], selects && i == 0)
	}
	if !c.downSums() {
		c.scheduleExpertNorms(s, &args)
		c.scheduleSum(s, &args)
	}
}

func (c *layerCall) describe(s *schedule, p part, args *layerPart) {
	f, at, perToken := c.layer, &s.scratch, c.slotsPerToken
	args.input, args.hidden = c.batch.input.from(p), paddedView(at[regionHidden], c.rowType, perToken, f.width)
	if f.inputNorm.present() {
		args.input = c.input
		args.input.data = at[regionNormed]
	}
	identity := args.input
	if c.route.rounds {
		args.input = c.input
		args.input.data = at[regionRounded]
	}

	selection := &args.selection
	c.route.describe(s, p, selection)
	selection.slots.work, selection.slots.perToken = at[regionWork], int32(perToken)
	selection.banks, selection.bankCount = f.banks, int32(f.bankCount)
	selection.mix, selection.slotScale, selection.factors = at[regionMix], at[regionSlotScale], wordsView(at[regionFactors], 1)
	selection.shared = int32(f.experts - 1)
	if f.routing.sharedGated {
		selection.sharedGated, selection.gateColumn = 1, int32(f.routing.rows-1)
	}

	args.sum = combineParams{
		out: c.batch.output.from(p), rows: paddedView(at[regionRows], c.rowType, perToken, f.hidden), identity: identity,
		ids: wordsView(at[regionWork], perToken), weights: wordsView(at[regionMix], perToken), factors: selection.factors,
		tokens: int32(p.tokens), slots: int32(perToken), rowsPerToken: int32(perToken), width: int32(f.hidden),
		accumulate: oneIf(c.batch.accumulate),
	}
}

func (c *layerCall) scheduleSum(s *schedule, args *layerPart) {
	f := c.layer
	if c.rowType != experts.BF16 || f.identity && !args.sum.identity.direct(experts.BF16, f.hidden) {
		s.combine(combineAnyRows, &args.sum)
		return
	}
	// The sum is the last to read the rows between kernels. If they still lie in L2 and are whole cache lines, it
	// drops them, and they are never written to memory.
	if f.hidden%64 == 0 && f.width%64 == 0 && 2*args.selection.slots.count()*(f.hidden+f.width) <= s.tuning.spentBytes {
		args.sum.spentBytes, args.sum.spent = int32(2*f.width), args.hidden
	}
	s.combine(combineRows, &args.sum)
}
