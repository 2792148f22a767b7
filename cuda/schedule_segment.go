package cuda

// scheduleSegment adds the products of one segment, in as few launches as their formats and paths allow.
// If selects is set, the first product's kernel chooses the experts.
func (c *layerCall) scheduleSegment(s *schedule, args *layerPart, segment *segment, selects bool) {
	selection := &selectParams{}
	if selects {
		selection = &args.selection
	}
	of := args.selection.slots
	of.lo, of.hi = int32(segment.lo), int32(segment.hi)
	hasShared := c.layer.shared && segment.hi == c.layer.experts

	first := s.fromInput(c.rule, of, segment.first(), args.input, args.hidden, 1)
	first.slotScale = s.scratch[regionSlotScale]
	activates := segment.activatesInProduct()
	if activates {
		first.activation, first.ungated = segment.activation, oneIf(!segment.gated)
		if segment.gated {
			first.second, first.lowRank = segment.up().table, max(first.lowRank, int32(segment.up().rank))
		}
	}
	down := c.rule.multiplication(segment.down(), args.hidden, args.sum.rows, c.slotsPerToken)
	c.split(&first, &s.tuning)
	c.split(&down, &s.tuning)
	// Tensor cores read padded rows, which only a product on tensor cores that activates leaves behind.
	// Some formats also need a scale for each row, which no product gives.
	padded := !segment.down().ragged || activates && first.path != plainPath
	restage := down.path != plainPath && (down.format.scalesInput() && down.path != narrowPath || !padded || down.ordered)
	oneList := activates && first.path == down.path

	list := groupedParams{slots: of}
	switch {
	case !activates:
		s.multiplyAlone(of, hasShared, &first)
		c.scheduleUpApart(s, args, segment, of, hasShared)
	case first.path == fewTokensPath:
		s.multiplyFew(of, &first, selection)
	case !oneList:
		s.multiplyAlone(of, hasShared, &first)
	case first.path.takesBoth() && first.format == down.format && !restage && down.lowRank == 0, c.rule.usesPanels(segment):
		list = s.sort(of, hasShared, &first, &down)
		s.multiply(&list, 0, &first, &down)
		return
	default:
		list = s.sort(of, hasShared, &first, &down)
		s.multiply(&list, 0, &first)
	}

	if restage {
		s.stage(of, &down, args.hidden, s.scratch[regionHiddenScale])
	}
	switch {
	case c.downSums():
		s.sumFew(of, &down, selection, &args.sum)
	case oneList:
		s.multiply(&list, 1, &down)
	default:
		s.multiplyAlone(of, hasShared, &down)
	}
}

// scheduleUpApart adds an up product whose format is not the gate's, and then the activation, whose rows replace
// the gate's. The activation also rewrites the rows of other segments' slots, which are done with or not yet written.
func (c *layerCall) scheduleUpApart(s *schedule, args *layerPart, segment *segment, of slots, hasShared bool) {
	up := s.fromInput(c.rule, of, segment.up(), args.input, paddedView(s.scratch[regionUp], c.rowType, c.slotsPerToken, c.layer.width), 1)
	up.slotScale = s.scratch[regionSlotScale]
	s.multiplyAlone(of, hasShared, &up)
	s.activate(&activateParams{
		out: args.hidden, gate: args.hidden, up: up.out,
		tokens: of.tokens, slots: of.perToken, width: int32(up.rows), activation: segment.activation,
	})
}
