package cuda

import (
	"context"
	"io"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/mask"
)

// Each operation describes its buffers to the scheduler, and has the queue run the call.

// optional returns the view of a buffer that may be absent.
func optional(b *experts.Buffer) view {
	if b.IsZero() {
		return view{}
	}
	return viewOf(*b, 0)
}

func viewsOf(b *experts.Batch, r *routing, tokens int) batchViews {
	v := batchViews{
		tokens: tokens, capacity: b.Capacity, topK: r.topK, accumulate: b.Accumulate,
		input: optional(&b.Input), output: optional(&b.Output),
		types: optional(&b.Types), tokenIDs: optional(&b.TokenIDs), keep: optional(&b.Keep), logits: optional(&b.Logits),
		replayIDs: optional(&b.ReplayIDs), replayWeights: optional(&b.ReplayWeights), table: optional(&b.Table).data,
		ids: optional(&b.IDs), weights: optional(&b.Weights), factors: optional(&b.Factors),
	}
	if v.routerInput = optional(&b.RouterInput); !v.routerInput.present() {
		v.routerInput = v.input
	}
	if v.replayIDs.present() {
		v.topK = b.ReplayIDs.Dim(1)
	}
	return v
}

func (b *backend) Forward(ctx context.Context, on experts.Queue, loaded io.Closer, batch experts.Batch) error {
	q := on.(*queue)
	if f, ok := loaded.(*latentLayer); ok {
		q.batch = viewsOf(&batch, &f.routed.routing, batch.Input.Dim(0))
		c := b.latentCall(f, &q.batch, &q.inner)
		q.path = c.routed.pathName
		return q.run(ctx, c.extent, c.need, c.schedule)
	}
	f := loaded.(*fusedLayer)
	q.batch = viewsOf(&batch, &f.routing, batch.Input.Dim(0))
	c := b.layerCall(f, &q.batch)
	q.path = c.pathName
	return q.run(ctx, c.extent, c.need, c.schedule)
}

func (q *queue) Route(loaded io.Closer, batch experts.Batch) error {
	r := &loaded.(*loadedRouters).routing
	q.batch = viewsOf(&batch, r, batch.IDs.Dim(0))
	c := q.backend.routeCall(r, &q.batch, batch.Invariant)
	return q.run(context.Background(), extent{tokens: q.batch.tokens, slotsPerToken: q.batch.topK}, c.need, c.schedule)
}

// extentOf returns the extent of a batch whose buffer has a row for each token, and a column for each slot.
func extentOf(b experts.Buffer) extent { return extent{tokens: b.Dim(0), slotsPerToken: b.Dim(1)} }

func (q *queue) Mask(dst, ids experts.Buffer, m experts.Mask) error {
	c := maskCall{
		extent: extentOf(ids), out: viewOf(dst, 0), in: viewOf(ids, 0), keep: optional(&m.Keep), table: addressOf(m.Table),
		experts: m.Experts, capacity: m.Capacity, kept: mask.Range{Hi: int32(m.Experts)},
	}
	if m.Range != nil {
		c.kept = *m.Range
	}
	return q.run(context.Background(), c.extent, c.need, c.schedule)
}

func (q *queue) MulMatID(dst experts.Buffer, loaded io.Closer, b, ids experts.Buffer) error {
	w := loaded.(*loadedWeights)
	c := mulMatCall{
		extent: extentOf(ids), weights: &w.projection, experts: w.experts,
		out: viewOf(dst, 0), in: viewOf(b, 0), ids: viewOf(ids, 0), rowsPerToken: b.Dim(1),
	}
	c.rule = q.backend.pathRule(c.tokens, c.slotsPerToken, w.rows*w.cols)
	c.rule.pairs = q.backend.takesPairs(c.tokens*c.slotsPerToken, c.experts)
	q.path = c.rule.path(w.format).name
	return q.run(context.Background(), c.extent, c.need, c.schedule)
}

func (q *queue) Activate(dst experts.Buffer, g experts.Gated) error {
	c := activateCall{
		out: viewOf(dst, 0), gate: optional(&g.Gate), up: viewOf(g.Up, 0), scale: optional(&g.Scale),
		slots: int32(dst.Dim(1)), width: int32(dst.Dim(2)), activation: activationOf(g.Activation),
	}
	return q.run(context.Background(), extentOf(dst), noScratch, c.schedule)
}

func (q *queue) Normalize(dst experts.Buffer, n experts.Normalized) error {
	c := normalizeCall{
		out: viewOf(dst, 0), in: viewOf(n.Rows, 0), weights: optional(&n.Weights), ids: optional(&n.IDs),
		slots: int32(dst.Dim(1)), width: int32(dst.Dim(2)), experts: int32(n.Weights.Dim(0)),
		epsilon: n.Epsilon, weightsFirst: oneIf(n.WeightsFirst),
	}
	if !c.ids.present() { // the weights are one row
		c.weights.outer, c.weights.aligned = 0, oneIf(c.weights.data%16 == 0)
	}
	return q.run(context.Background(), extentOf(dst), noScratch, c.schedule)
}

func (q *queue) Permute(dst experts.Buffer, p experts.Permuted) error {
	c := permuteCall{
		out: viewOf(dst, 0), in: viewOf(p.Rows, 0), ids: viewOf(p.IDs, 0), columns: viewOf(p.Columns, 0),
		slots: int32(dst.Dim(1)), rowsPerToken: int32(p.Rows.Dim(1)), width: int32(dst.Dim(2)), experts: int32(p.Columns.Dim(0)),
	}
	return q.run(context.Background(), extentOf(dst), noScratch, c.schedule)
}

func (q *queue) Combine(dst experts.Buffer, sum experts.Sum) error {
	c := combineCall{
		out: viewOf(dst, 0), rows: viewOf(sum.Rows, 0), weights: optional(&sum.Weights),
		slots: int32(sum.Slots()), rowsPerToken: int32(sum.Rows.Dim(1)), width: int32(dst.Dim(1)), accumulate: oneIf(sum.Accumulate),
	}
	if c.slots > 0 {
		c.ids = optional(&sum.IDs)
	}
	return q.run(context.Background(), extent{tokens: dst.Dim(0), slotsPerToken: sum.Slots()}, c.need, c.schedule)
}

// Gather computes dst[t] = Σ_s rows[index[t][s]], over the entries of index that are not negative.
// It serves package parallel, and checks no argument.
func (q *queue) Gather(dst, rows, index experts.Buffer, accumulate bool) error {
	c := gatherCall{
		out: viewOf(dst, 0), rows: viewOf(rows, 0), ids: viewOf(index, 0),
		slots: int32(index.Dim(1)), width: int32(dst.Dim(1)), accumulate: oneIf(accumulate),
	}
	return q.run(context.Background(), extent{tokens: dst.Dim(0), slotsPerToken: index.Dim(1)}, noScratch, c.schedule)
}
