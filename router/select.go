package router

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"sync"

	"github.com/moe/moe/mask"
)

// excluded is the c of an expert, or the rank of a group, that takes no further part.
var excluded = float32(math.NaN())

// selection is the scratch memory of Select.
type selection struct {
	p, c, ranks [MaxExperts]float32
	kept        [MaxExperts]int32
}

var selections = sync.Pool{New: func() any { return new(selection) }}

// Select fills ids and weights, [T, TopK], from logits, [T, E]: steps 2 to 6 of the rule. It returns
// the number of tokens that had fewer than TopK experts to choose from; what MinShare drops does not count.
func (r *Router) Select(ids []int32, weights, logits []float32) (unfilled int, err error) {
	tokens, err := r.tokens(logits)
	if err != nil {
		return 0, err
	}
	if len(ids) != tokens*r.TopK || len(weights) != len(ids) {
		return 0, fmt.Errorf("router: there is room for %d ids and %d weights, want %d tokens of %d", len(ids), len(weights), tokens, r.TopK)
	}
	s := selections.Get().(*selection)
	defer selections.Put(s)
	p, c, ranks, kept := s.p[:r.Experts], s.c[:r.Experts], s.ranks[:r.Groups.Count], s.kept[:r.Groups.Keep]
	for t := range tokens {
		copy(p, logits[t*r.Experts:])
		r.Score.apply(p)
		copy(c, p)
		for e, b := range r.CorrectionBias {
			c[e] += b
		}
		for _, e := range r.Banned {
			c[e] = excluded
		}
		r.Groups.confine(c, ranks, kept)

		ids, weights := ids[t*r.TopK:][:r.TopK], weights[t*r.TopK:][:r.TopK]
		filled := largest(ids, c)
		if filled < r.TopK {
			unfilled++
		}
		clear(weights)
		if filled > 0 {
			r.weigh(ids[:filled], weights[:filled], p)
		}
	}
	return unfilled, nil
}

// largest fills dst with the places of the largest keys that are not NaN, best first and the lower place
// first among equals, and then with -1. It returns how many it found.
func largest(dst []int32, keys []float32) (found int) {
	for i, key := range keys {
		if isNaN(key) || found == len(dst) && key <= keys[dst[found-1]] {
			continue
		}
		found = min(found+1, len(dst))
		at := found - 1
		for ; at > 0 && key > keys[dst[at-1]]; at-- {
			dst[at] = dst[at-1]
		}
		dst[at] = int32(i)
	}
	for i := found; i < len(dst); i++ {
		dst[i] = mask.Skip
	}
	return found
}

// confine excludes the experts outside the best groups. ranks, [Count], and kept, [Keep], are scratch.
func (g Groups) confine(c, ranks []float32, kept []int32) {
	if g.Keep == g.Count {
		return
	}
	size := len(c) / g.Count
	for group := range ranks {
		ranks[group] = g.rank(c[group*size:][:size])
	}
	largest(kept, ranks)
	for group := range ranks {
		if !slices.Contains(kept, int32(group)) {
			for e := range size {
				c[group*size+e] = excluded
			}
		}
	}
}

func (g Groups) rank(c []float32) float32 {
	var top [2]int32
	switch largest(top[:g.Top], c) {
	case 0:
		return excluded
	case 1:
		return c[top[0]]
	}
	if rank := c[top[0]] + c[top[1]]; !isNaN(rank) {
		return rank
	}
	return float32(math.Inf(-1))
}

// weigh gives the chosen experts their weights, and drops the slots whose share is too small.
func (r *Router) weigh(ids []int32, weights, p []float32) {
	for slot, id := range ids {
		weights[slot] = p[id]
	}
	r.Normalize.apply(weights, r.Epsilon)
	best := float32(math.Inf(-1))
	for slot := range weights {
		weights[slot] *= cmp.Or(r.Scale, 1)
		if weights[slot] > best {
			best = weights[slot]
		}
	}
	if r.MinShare == 0 {
		return
	}
	for slot := r.MinSlots; slot < len(ids); slot++ {
		if weights[slot] < r.MinShare*best {
			ids[slot], weights[slot] = mask.Skip, 0
		}
	}
}

func isNaN(x float32) bool { return math.IsNaN(float64(x)) }
