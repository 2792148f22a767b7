package cuda

import (
	"context"
	"errors"
	"io"

	"github.com/moe/moe/experts"
)

// pass is one call of Forward.
type pass struct {
	*layer
	job
	batch    *experts.Batch
	perToken int          // slots, the shared expert's included
	rowType  experts.Type // of the rows between kernels

	// Of the part of the batch that is being queued:
	selection selectParams
	sum       combineParams
}

func (b *backend) Forward(ctx context.Context, on experts.Queue, loaded io.Closer, batch experts.Batch) error {
	q, f, tokens := on.(*queue), loaded.(*layer), batch.Input.Dim(0)
	p := pass{layer: f, batch: &batch, perToken: f.routing.slotsOf(&batch) + int(oneIf(f.shared)), rowType: experts.F32}
	p.job = b.newJob(tokens, p.perToken, 3*f.hidden*f.width)
	p.few = p.few && !f.invariant
	p.fp8 = f.allowsFP8 && p.hopper && !p.few && (f.invariant || tokens*p.perToken >= b.tuning.fp8Rows*f.routing.ids)
	// The report names the plain path if any product takes it, since that is the slow one.
	slowest := (*path)(nil)
	for i := range f.segments {
		for _, w := range f.segments[i].projections() {
			if path := p.path(w.format); slowest == nil || path == plainPath {
				slowest = path
			}
			if p.path(w.format) != plainPath {
				p.rowType = experts.BF16
			}
		}
	}
	if q.path = plainPath.name; slowest != nil {
		q.path = slowest.name
	}

	part, at, err := q.reserve(tokens, p.perToken, p.need)
	p.at = at
	for first := 0; first < tokens && err == nil && q.err == nil; first += part {
		if err = ctx.Err(); err == nil {
			p.run(q, first, min(part, tokens-first))
		}
	}
	return errors.Join(err, q.done())
}

// summed reports whether the kernel of the down product also adds up the slots.
func (p *pass) summed() bool {
	return len(p.segments) == 1 && p.path(p.segments[0].down.format) == fewTokensPath
}

func (p *pass) need(tokens int) sizes {
	s, slots := p.routing.need(p.batch, tokens), tokens*p.perToken
	needList(&s, slots, p.experts)
	s[partMix], s[partHiddenScale] = 4*slots, 4*slots
	s[partHidden] = slots * paddedBytes(p.rowType, p.width)
	for i := range p.segments {
		segment := &p.segments[i]
		p.needInput(&s, &segment.gate, viewOf(p.batch.Input, 0), tokens)
		p.needInput(&s, &segment.up, viewOf(p.batch.Input, 0), tokens)
		if !segment.paired() {
			s[partUp] = s[partHidden]
		}
		if !p.summed() {
			s[partRows] = slots * paddedBytes(p.rowType, p.hidden)
		}
	}
	if p.weightInput {
		s[partSlotScale] = 4 * slots
	}
	return s
}

// run queues one part of the batch: the routing, each segment's products, and the sum over slots.
func (p *pass) run(q *queue, first, tokens int) {
	at, input := &p.at, viewOf(p.batch.Input, first)
	p.selection = selectParams{
		slots: slots{work: at[partWork], tokens: int32(tokens), perToken: int32(p.perToken)},
		banks: p.banks, bankCount: int32(p.bankCount), mix: at[partMix], slotScale: at[partSlotScale],
		shared: int32(p.experts - 1), sharedGated: oneIf(p.routing.rows > p.routing.ids),
	}
	p.sum = combineParams{
		out: viewOf(p.batch.Output, first), rows: paddedView(at[partRows], p.rowType, p.perToken, p.hidden), identity: input,
		ids: wordsView(at[partWork], p.perToken), weights: wordsView(at[partMix], p.perToken),
		tokens: int32(tokens), slots: int32(p.perToken), rowsPerToken: int32(p.perToken), width: int32(p.hidden),
		accumulate: oneIf(p.batch.Accumulate),
	}
	q.startRouting(&p.routing, p.batch, first, at, &p.selection)
	selects := p.productSelects(input)
	if !selects {
		q.finishRouting(&p.selection, p.batch.Capacity, at)
	}
	for i := range p.segments {
		p.runSegment(q, &p.segments[i], input, selects && i == 0)
	}
	if p.summed() {
		return
	}
	combine := combineAnyRows
	if p.rowType == experts.BF16 && (!p.identity || input.direct(experts.BF16, p.hidden)) {
		combine = combineRows
	}
	launch(q, combine, overRows(combine, tokens, p.hidden), &p.sum)
}

// productSelects reports whether the first product's kernel can choose the experts itself, which saves a launch.
// Nothing may need the slots before it.
func (p *pass) productSelects(input view) bool {
	if len(p.segments) == 0 || p.batch.Capacity > 0 || p.weightInput {
		return false
	}
	s := &p.segments[0]
	return p.path(s.gate.format) == fewTokensPath && s.paired() && !p.staged(&s.gate, input) &&
		p.sum.tokens <= fewChoosing && p.routing.inRegisters
}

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
