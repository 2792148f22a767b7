package host

import (
	"cmp"
	"slices"
	"sync/atomic"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/fault"
	"github.com/moe/moe/mask"
	"github.com/moe/moe/router"
)

// Routers is a copy of a layer's routers.
type Routers struct {
	Collected
	Rules []router.Router
	pools []mask.Range
}

// NewRouters keeps none of the given slices.
func NewRouters(given []router.Router) (*Routers, error) {
	rules, sizes := slices.Clone(given), make([]int, len(given))
	for i := range rules {
		r := &rules[i]
		r.Weights, r.LogitBias, r.CorrectionBias = slices.Clone(r.Weights), slices.Clone(r.LogitBias), slices.Clone(r.CorrectionBias)
		r.Banned = slices.Clone(r.Banned)
		sizes[i] = r.Experts
	}
	pools, err := mask.Partition(sizes...)
	return &Routers{Rules: rules, pools: pools}, err
}

// Routing routes one batch after another: Start, Choose for each token that has a pool, and Finish.
type Routing struct {
	slotIDs
	Weights []float32 // [T, Slots]
	// Pools, [T], is -1 for a token whose slots are settled.
	Pools []int32
	Buffers

	table    mask.Table
	capacity int
	unfilled atomic.Int64
}

// Buffers is what a [Routing] borrows.
type Buffers struct {
	Input, Output, Logits View
	keep, ids, weights    View
	routers               *Routers
}

// Start settles the tokens that need no router. A bad id or type gives no slot, and becomes the Fault.
func (r *Routing) Start(routers *Routers, b *experts.Batch) error {
	var o opener
	r.Buffers = Buffers{o.view(b.Input), o.view(b.Output), o.view(b.Logits), o.view(b.Keep), o.view(b.IDs), o.view(b.Weights), routers}
	types, replayIDs, replayWeights := o.view(b.Types), o.view(b.ReplayIDs), o.view(b.ReplayWeights)
	if r.table, r.capacity = o.ints(r.table, b.Table), b.Capacity; o.err != nil {
		return o.err
	}
	tokens, slots := max(b.Input.Dim(0), b.IDs.Dim(0)), cmp.Or(b.ReplayIDs.Dim(1), routers.Rules[0].TopK)
	r.slotIDs = slotIDs{IDs: Resized(r.IDs, tokens*slots), Slots: slots}
	r.Weights, r.Pools = Resized(r.Weights, tokens*slots), Resized(r.Pools, tokens)
	r.unfilled.Store(0)
	for t := range tokens {
		pool := 0
		if types.Given() {
			pool = min(int(types.int(t, 0)), len(routers.pools)-1)
		}
		r.Pools[t] = -1
		r.skip(t)
		switch {
		case r.Padding(t) && !replayIDs.Given():
		case pool < 0:
			r.Fault = cmp.Or(r.Fault, fault.Record{Kind: fault.TokenType, Token: int32(t), Value: int32(pool)}.Err())
		case replayIDs.Given():
			for slot := range slots {
				r.IDs[t*slots+slot], r.Weights[t*slots+slot] = replayIDs.int(t, slot), replayWeights.float(t, slot)
			}
			if r.check(t, t+1, routers.pools[pool]); r.Padding(t) {
				r.skip(t)
			}
		default:
			r.Pools[t] = int32(pool)
		}
	}
	return nil
}

func (r *Routing) skip(token int) {
	for i := token * r.Slots; i < (token+1)*r.Slots; i++ {
		r.IDs[i], r.Weights[i] = mask.Skip, 0
	}
}

// Padding reports whether the batch's Keep drops a token.
func (r *Routing) Padding(token int) bool { return r.keep.Given() && r.keep.int(token, 0) == 0 }

// Rule returns the router of a token that has a pool.
func (r *Routing) Rule(token int) *router.Router { return &r.routers.Rules[r.Pools[token]] }

// Choose fills a token's slots from the logits of its pool. Different tokens may be chosen for side by side.
func (r *Routing) Choose(token int, logits []float32) {
	ids := r.IDs[token*r.Slots:][:r.Slots]
	unfilled, _ := r.Rule(token).Select(ids, r.Weights[token*r.Slots:][:r.Slots], logits) // the stream has checked the rule
	if unfilled > 0 {
		r.unfilled.Add(1)
	}
	for slot, id := range ids {
		if id != mask.Skip {
			ids[slot] += r.routers.pools[r.Pools[token]].Lo
		}
	}
}

// Finish applies the batch's table and capacity, and writes the slots where it asks for them.
func (r *Routing) Finish(report *experts.Report) error {
	if err := r.limit(r.table, r.capacity); err != nil {
		return err
	}
	report.Unfilled += int(r.unfilled.Load())
	if r.ids.Given() {
		r.ids.storeIDs(r.IDs, r.Slots)
	}
	if r.weights.Given() {
		for t := range r.Pools {
			r.weights.Store(t, 0, 0, r.Weights[t*r.Slots:][:r.Slots])
		}
	}
	return nil
}

// Release lets go of the routers and of the caller's buffers.
func (r *Routing) Release() { r.Buffers = Buffers{} }
