package cuda

import (
	"context"
	"errors"
	"io"

	"github.com/moe/moe/experts"
)

// layer is a fused layer. The experts of all its banks, and the shared one last, stand in one table for
// each projection, so they share every launch whatever their widths.
type layer struct {
	blocks
	routing        routing
	gate, up, down projection
	tensorType     experts.Type // of all three projections, or 0
	banks          pointer
	bankCount      int
	hidden         int
	shared         bool
	identity       bool // a bank has identity experts
	weightInput    bool
	activation     activation
}

func (b *backend) Fuse(spec experts.Spec) (io.Closer, error) {
	f := &layer{
		bankCount: len(spec.Banks), hidden: spec.Hidden, shared: spec.Shared != nil,
		weightInput: spec.WeightInput, activation: activationOf(spec.Activation),
	}
	var banks []bank
	var gate, up, down []experts.Matrix
	add := func(e experts.Expert) { gate, up, down = append(gate, e.Gate), append(up, e.Up), append(down, e.Down) }
	next := 0
	for _, from := range spec.Banks {
		entry := bank{lo: int32(next), hi: int32(next + from.Len()), first: int32(len(gate))}
		if from.Identity > 0 {
			entry.first, f.identity = identityWork, true
		}
		banks, next = append(banks, entry), int(entry.hi)
		for _, e := range from.Experts {
			add(e)
		}
	}
	if f.shared {
		add(*spec.Shared)
	}
	var err error
	f.blocks, err = b.load(func(l *loader) {
		f.routing, f.banks = l.routing(spec.Routers, spec.SharedGate), upload(l, banks)
		f.gate, f.up, f.down = l.projection(gate), l.projection(up), l.projection(down)
	})
	if t := f.gate.tensorType; t == f.up.tensorType && t == f.down.tensorType {
		f.tensorType = t
	}
	return f, err
}

// pass is one call of Forward.
type pass struct {
	*layer
	job      job
	batch    *experts.Batch
	perToken int          // slots, the shared expert's included
	rowType  experts.Type // of the rows between kernels
	at       parts
}

func (*backend) Forward(ctx context.Context, on experts.Queue, loaded io.Closer, batch experts.Batch) error {
	q, f, tokens := on.(*queue), loaded.(*layer), batch.Input.Dim(0)
	p := pass{layer: f, batch: &batch, perToken: f.routing.slotsOf(&batch) + int(flag(f.shared)), rowType: experts.BF16}
	if p.job = q.newJob(f.tensorType, f.gate.experts, tokens, p.perToken); p.job.path == plainPath {
		p.rowType = experts.F32
	}
	step, at, err := q.reserve(tokens, p.perToken, p.need)
	p.at = at
	for first := 0; first < tokens && err == nil && q.err == nil; first += step {
		if err = ctx.Err(); err == nil {
			p.run(q, first, min(step, tokens-first))
		}
	}
	return errors.Join(err, q.done())
}

func (p *pass) need(tokens int) sizes {
	s, slots := p.routing.need(p.batch, tokens), tokens*p.perToken
	p.job.need(&s, slots)
	p.job.needInput(&s, viewOf(p.batch.Input, 0), tokens, p.hidden)
	s[partMix] = 4 * slots
	s[partHidden] = slots * paddedBytes(p.rowType, p.gate.rows)
	if p.job.path != fewTokensPath {
		s[partRows] = slots * paddedBytes(p.rowType, p.hidden)
	}
	if p.job.weights == experts.F16 {
		s[partHiddenScale] = 4 * slots
	}
	if p.weightInput {
		s[partSlotScale] = 4 * slots
	}
	return s
}

// run queues one part of the batch: route, gate and up, down, and the sum over slots.
func (p *pass) run(q *queue, first, tokens int) {
	at, j := &p.at, p.job
	g := groupedParams{slots: slots{at[partWork], int32(tokens), int32(p.perToken)}}
	q.route(&p.routing, p.batch, first, at, selectParams{
		slots: g.slots, banks: p.banks, bankCount: int32(p.bankCount), mix: at[partMix], slotScale: at[partSlotScale],
		shared: int32(j.experts - 1), sharedGated: flag(p.routing.rows > p.routing.ids),
	})

	input := viewOf(p.batch.Input, first)
	hidden := paddedView(at[partHidden], p.rowType, p.perToken, p.gate.rows)
	sum := combineParams{
		out: viewOf(p.batch.Output, first), rows: paddedView(at[partRows], p.rowType, p.perToken, p.hidden), identity: input,
		ids: wordsView(at[partWork], p.perToken), weights: wordsView(at[partMix], p.perToken),
		tokens: int32(tokens), slots: int32(p.perToken), rowsPerToken: int32(p.perToken), width: int32(p.hidden),
		accumulate: flag(p.batch.Accumulate),
	}
	gated, down := &g.products[0], &g.products[1]
	*gated = product{
		first: p.gate.table, second: p.up.table, in: input, out: hidden,
		slotScale: at[partSlotScale], rowsPerToken: 1, activation: p.activation,
	}
	*down = product{first: p.down.table, in: hidden, out: sum.rows, rowsPerToken: int32(p.perToken)}
	if j.experts > 0 {
		q.stage(g.slots, gated, paddedView(at[partInput], j.weights, 1, p.hidden), at[partInputScale])
		q.plan(j, &g, 2, at)
	}

	switch {
	case j.experts == 0:
	case j.path == hopperPath && j.weights == experts.BF16:
		q.multiply(j, &g, 0, 2)
	default:
		q.multiply(j, &g, 0, 1)
		if j.weights == experts.F16 {
			hidden.typ = int32(experts.F16)
			q.stage(g.slots, down, hidden, at[partHiddenScale])
		}
		if j.path == fewTokensPath {
			launch(q, fewSum, grid{blocks: ceilDiv(p.hidden, 16), weights: j.weights}, &fewSumParams{
				slots: g.slots, product: *down, sum: sum,
				parts: int32(sumParts(tokens*p.perToken, p.down.cols)), prefetch: int32(q.backend.tuning.fewPrefetch),
			})
			return
		}
		q.multiply(j, &g, 1, 2)
	}

	combine := combineAnyRows
	if p.rowType == experts.BF16 && (!p.identity || input.direct(experts.BF16, p.hidden)) {
		combine = combineRows
	}
	launch(q, combine, overRows(combine, tokens, p.hidden), &sum)
}
