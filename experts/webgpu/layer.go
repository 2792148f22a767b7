package webgpu

import (
	"context"
	"errors"
	"io"
	"slices"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/router"
)

// layer is a fused layer. Its shared expert is a last bank, behind an id and a slot of its own.
type layer struct {
	blocks
	routers    routers
	banks      []bank
	terms      experts.Buffer // of each id
	width      int            // the largest
	shared     bool
	sharedGate *routers // whose one logit is the gate's
	activation experts.Activation
	invariant  bool
}

type bank struct {
	firstID        int
	gate, up, down weights
	weightInput    bool
}

func (b *backend) Fuse(spec experts.Spec) (io.Closer, error) {
	banks := slices.Clone(spec.Banks)
	if spec.Shared != nil {
		banks = append(banks, experts.Bank{Experts: []experts.Expert{*spec.Shared}})
	}
	for _, bank := range banks {
		for _, e := range bank.Experts {
			for _, m := range []experts.Matrix{e.Gate, e.Up, e.Down} {
				if err := checkType(m.Weights.Type()); err != nil {
					return nil, err
				}
			}
		}
	}
	l := &layer{shared: spec.Shared != nil, activation: spec.Activation, invariant: spec.BatchInvariant}
	return l, b.load(&l.blocks, func(q *queue) {
		l.routers = q.loadRouters(&l.blocks, spec.Routers)
		if spec.SharedGate != nil {
			gate := q.loadRouters(&l.blocks, []router.Router{{Experts: 1, Weights: spec.SharedGate}})
			l.sharedGate = &gate
		}
		var terms []int32
		for i, given := range banks {
			term := weightedTerm
			if given.Identity > 0 {
				term = identityTerm
			} else if spec.WeightInput && i < len(spec.Banks) {
				term = unweightedTerm
			}
			if term != identityTerm {
				l.loadBank(q, bank{firstID: len(terms), weightInput: term == unweightedTerm}, given.Experts)
			}
			terms = append(terms, slices.Repeat([]int32{term}, given.Len())...)
		}
		l.terms = constant(q, &l.blocks, "the banks' ids", terms)
	})
}

func (l *layer) loadBank(q *queue, b bank, given []experts.Expert) {
	var gates, ups, downs []experts.Matrix
	for _, e := range given {
		gates, ups, downs = append(gates, e.Gate), append(ups, e.Up), append(downs, e.Down)
	}
	b.gate, b.up, b.down = q.loadWeights(&l.blocks, gates), q.loadWeights(&l.blocks, ups), q.loadWeights(&l.blocks, downs)
	l.banks, l.width = append(l.banks, b), max(l.width, b.gate.rows)
}

func (b *backend) Forward(ctx context.Context, stream experts.Queue, loaded io.Closer, batch experts.Batch) error {
	q, l := stream.(*queue), loaded.(*layer)
	tokens, hidden, routed := batch.Input.Dim(0), batch.Input.Dim(1), l.routers.topK
	if !batch.ReplayIDs.IsZero() {
		routed = batch.ReplayIDs.Dim(1)
	}
	path := b.choosePath(tokens*routed, l.routers.ids)
	if l.invariant {
		path = tiledPath
	}
	slots := routed + boolWord(l.shared)
	scratch := l.routers.scratch(batch) + slots*(outputColumns(l.width)+outputColumns(hidden)+2+planScratch)
	for part := range q.batchParts(batch, tokens, slots, scratch) {
		if err := ctx.Err(); err != nil {
			return errors.Join(err, q.done())
		}
		q.forward(l, path, part, routed, slots)
	}
	return q.done()
}

// forward runs one part. It writes Output last, since that may be Input.
func (q *queue) forward(l *layer, p path, batch experts.Batch, routed, slots int) {
	tokens, x := batch.Input.Dim(0), q.widen(batch.Input)
	ids, weights := q.temporary(idsRole, experts.I32, tokens, slots), q.temporary(weightsRole, experts.F32, tokens, slots)
	routing := batch
	routing.IDs, routing.Weights = q.keep(ids.Slice(1, 0, routed)), q.keep(weights.Slice(1, 0, routed))
	q.route(l.routers, routing, x)
	q.copy(batch.IDs, routing.IDs)
	q.copy(batch.Weights, routing.Weights)
	if l.shared {
		var gate experts.Buffer
		if l.sharedGate != nil {
			gate = q.logits(*l.sharedGate, x, experts.Buffer{}, batch.Keep)
		}
		q.forEach("share", [3]int{tokens, 1, 1}, []int{l.routers.ids},
			q.keep(ids.Slice(1, routed, slots)), q.keep(weights.Slice(1, routed, slots)), batch.Keep, gate)
	}

	list := q.plan(p, ids, l.terms.Len())
	hidden := q.temporary(hiddenRole, experts.F32, tokens, slots, outputColumns(l.width))
	rows := q.temporary(resultRole, experts.F32, tokens, slots, outputColumns(batch.Input.Dim(1)))
	for _, b := range l.banks {
		up := product{weights: b.up, firstID: b.firstID, dst: hidden, x: x, activation: &l.activation}
		if b.weightInput {
			up.scales = q.keep(weights.Reshape(weights.Len()))
		}
		q.multiply(list, product{weights: b.gate, firstID: b.firstID, dst: hidden, x: x})
		q.multiply(list, up)
		q.multiply(list, product{weights: b.down, firstID: b.firstID, dst: rows, x: hidden})
	}
	q.combine(batch.Output, experts.Sum{Rows: rows, IDs: ids, Weights: weights, Accumulate: batch.Accumulate}, l.terms, x)
}
