package cuda

// runSegment queues the products of one segment, in as few launches as their formats and paths allow.
func (p *pass) runSegment(q *queue, segment *segment, input view, selects bool) {
	var selection selectParams
	if selects {
		selection = p.selection
	}
	s := p.selection.slots
	s.lo, s.hi = int32(segment.lo), int32(segment.hi)
	hidden := paddedView(p.at[partHidden], p.rowType, p.perToken, p.width)
	gate, down := q.input(&p.job, s, &segment.gate, input, hidden, 1), p.step(&segment.down, hidden, p.sum.rows, p.perToken)
	gate.slotScale = p.at[partSlotScale]
	// Only a gated product on tensor cores pads its rows, and none scales them.
	restage := down.path != plainPath && (down.format.scalesInput() || segment.down.ragged && (!segment.paired() || gate.path == plainPath))

	var plan groupedParams
	onePlan := segment.paired() && gate.path == down.path
	if segment.paired() {
		gate.second, gate.activation = segment.up.table, p.activation
	}
	switch {
	case !segment.paired():
		q.single(&p.job, s, &gate)
		p.finishUnpaired(q, s, segment, input, hidden)
	case gate.path == fewTokensPath:
		plan.slots = s
		q.multiplyFew(s, &gate, selection)
	case !onePlan:
		q.single(&p.job, s, &gate)
	case gate.path.kernel == groupedHopper && gate.format == down.format && !restage:
		plan = q.plan(&p.job, s, &gate, &down)
		q.multiply(&plan, 0, &gate, &down)
		return
	default:
		plan = q.plan(&p.job, s, &gate, &down)
		q.multiply(&plan, 0, &gate)
	}

	if restage {
		q.stage(s, &down, hidden, p.at[partHiddenScale])
	}
	switch {
	case p.summed():
		q.sumFew(s, &down, selection, p.sum)
	case onePlan:
		q.multiply(&plan, 1, &down)
	default:
		q.single(&p.job, s, &down)
	}
}

// finishUnpaired queues the up product and the activation, which replaces the gate's rows. It also passes over
// the rows of other slots, which nothing reads.
func (p *pass) finishUnpaired(q *queue, s slots, segment *segment, input, hidden view) {
	up := q.input(&p.job, s, &segment.up, input, paddedView(p.at[partUp], p.rowType, p.perToken, p.width), 1)
	up.slotScale = p.at[partSlotScale]
	q.single(&p.job, s, &up)
	launch(q, activateRows, overRows(activateRows, s.count(), segment.gate.rows), &activateParams{
		out: hidden, gate: hidden, up: up.out, tokens: s.tokens, slots: s.perToken, width: int32(segment.gate.rows), activation: p.activation,
	})
}
