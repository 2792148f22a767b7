package host

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"iter"
	"slices"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/mask"
	"github.com/moe/moe/router"
)

// routeBlock is how many tokens a thread routes at a time.
const routeBlock = 16

type routers struct {
	collected
	rules []router.Router
	pools []mask.Range
}

func (b *backend) LoadRouters(given []router.Router) (io.Closer, error) {
	rules, sizes := slices.Clone(given), make([]int, len(given))
	for i := range rules {
		r := &rules[i]
		r.Weights, r.LogitBias, r.Bias = slices.Clone(r.Weights), slices.Clone(r.LogitBias), slices.Clone(r.Bias)
		r.Banned = slices.Clone(r.Banned)
		sizes[i] = r.Experts
	}
	pools, err := mask.Partition(sizes...)
	return &routers{rules: rules, pools: pools}, err
}

// routing is one call of Route.
type routing struct {
	*routers
	slotIDs
	weights []float32
}

// block is some tokens of one pool.
type block struct {
	pool   int
	tokens []int
}

func (q *queue) Route(loaded io.Closer, batch experts.Batch) error {
	var o opener
	input, logits := o.view(batch.Input), o.view(batch.Logits)
	types, keep, table := o.ints(batch.Types), o.ints(batch.Keep), o.ints(batch.Table)
	replayIDs, replayWeights := o.ints(batch.ReplayIDs), o.floats(batch.ReplayWeights)
	ids, weights := o.view(batch.IDs), o.view(batch.Weights)
	if o.err != nil {
		return o.err
	}
	tokens, slots := batch.IDs.Dim(0), batch.IDs.Dim(1)
	r := routing{
		routers: loaded.(*routers),
		slotIDs: slotIDs{ids: slices.Repeat([]int32{mask.Skip}, tokens*slots), slots: slots},
		weights: make([]float32, tokens*slots),
	}
	members := make([][]int, len(r.pools))
	for t := range tokens {
		pool := 0
		if types != nil {
			pool = min(int(types[t]), len(r.pools)-1)
		}
		padding := keep != nil && keep[t] == 0
		switch {
		case padding && replayIDs == nil:
		case pool < 0:
			r.fault = cmp.Or(r.fault, fmt.Errorf("token %d has type %d: %w", t, pool, experts.ErrTokenType))
		case replayIDs != nil:
			copy(r.ids[t*slots:][:slots], replayIDs[t*slots:])
			r.check(t, t+1, r.pools[pool])
			if padding {
				copy(r.ids[t*slots:], slices.Repeat([]int32{mask.Skip}, slots))
			} else {
				copy(r.weights[t*slots:][:slots], replayWeights[t*slots:])
			}
		default:
			members[pool] = append(members[pool], t)
		}
	}
	unfilled, err := r.chooseAll(q.backend.threads, members, input, logits)
	if err := errors.Join(err, r.limit(table, batch.Capacity)); err != nil {
		return err
	}
	q.report.Unfilled += unfilled
	ids.storeIDs(r.ids, slots)
	for t := range tokens {
		weights.store(t, 0, 0, r.weights[t*slots:][:slots])
	}
	return r.fault
}

// chooseAll runs each pool's router on its members.
func (r *routing) chooseAll(threads int, members [][]int, input, logits view) (unfilled int, err error) {
	var blocks []block
	for pool, tokens := range members {
		for part := range slices.Chunk(tokens, routeBlock) {
			blocks = append(blocks, block{pool, part})
		}
	}
	counts, errs := make([]int, len(blocks)), make([]error, len(blocks))
	Spread(threads, len(blocks), func(items iter.Seq[int]) {
		for i := range items {
			counts[i], errs[i] = r.choose(blocks[i], input, logits)
		}
	})
	for _, n := range counts {
		unfilled += n
	}
	return unfilled, cmp.Or(errs...)
}

func (r *routing) choose(b block, input, given view) (unfilled int, err error) {
	rule := &r.rules[b.pool]
	var logits []float32
	if given.data != nil {
		logits = gather(given, b.tokens, rule.Experts)
	} else {
		logits = make([]float32, len(b.tokens)*rule.Experts)
		if err := rule.Logits(logits, gather(input, b.tokens, rule.Hidden())); err != nil {
			return 0, err
		}
	}
	ids, weights := make([]int32, len(b.tokens)*r.slots), make([]float32, len(b.tokens)*r.slots)
	unfilled, err = rule.Select(ids, weights, logits)
	for i, id := range ids {
		if id != mask.Skip {
			at := b.tokens[i/r.slots]*r.slots + i%r.slots
			r.ids[at], r.weights[at] = r.pools[b.pool].Lo+id, weights[i]
		}
	}
	return unfilled, err
}

// gather returns the first so many values of the given rows of a matrix.
func gather(v view, rows []int, width int) []float32 {
	values := make([]float32, len(rows)*width)
	for i, row := range rows {
		v.load(values[i*width:][:width], row, 0)
	}
	return values
}
