package parallel

import (
	"slices"

	"github.com/moe/moe/mask"
)

// plan is the rows that a rank sends in one call: a token once for each rank that owns any of its experts.
// The rows are in the order of those ranks, and then of the tokens.
type plan struct {
	counts []int   // [ranks]: the rows for each
	picks  []int32 // [rows]: the token of each

	// terms, [T, width], lists the results that make up each token's sum, with -1 for none. A result has its row's
	// number. What the rank computes at home for token t comes last, as number rows+t.
	terms []int32
	width int
}

// plan takes the ids of a batch, [T, slots].
func (l *layer) plan(ids []int32, slots int) plan {
	tokens, bound := len(ids)/slots, make([][]int32, l.ranks)
	for i, id := range ids {
		if id == mask.Skip || l.placement[id] == Everywhere {
			continue
		}
		if list, t := &bound[l.placement[id]], int32(i/slots); len(*list) == 0 || (*list)[len(*list)-1] != t {
			*list = append(*list, t)
		}
	}
	p := plan{picks: slices.Concat(bound...), width: min(slots, l.ranks) + 1}
	for _, list := range bound {
		p.counts = append(p.counts, len(list))
	}
	p.terms = slices.Repeat([]int32{mask.Skip}, tokens*p.width)
	listed := make([]int, tokens)
	for row, t := range p.picks {
		p.terms[int(t)*p.width+listed[t]] = int32(row)
		listed[t]++
	}
	for t := 0; t < tokens && l.home != nil; t++ {
		p.terms[(t+1)*p.width-1] = int32(len(p.picks) + t)
	}
	return p
}

// slotsOf returns the ids and weights, [rows, width], that go with the rows of a plan. Each rank sees its own experts
// by their numbers in its share, and every other slot as -1.
func (l *layer) slotsOf(p plan, ids []int32, weights []float32, slots, width int) ([]int32, []float32) {
	rowIDs, rowWeights := slices.Repeat([]int32{mask.Skip}, len(p.picks)*width), make([]float32, len(p.picks)*width)
	row := 0
	for rank, count := range p.counts {
		for _, t := range p.picks[row:][:count] {
			for s, id := range ids[int(t)*slots:][:slots] {
				if id != mask.Skip && l.placement[id] == rank {
					rowIDs[row*width+s], rowWeights[row*width+s] = l.local[id], weights[int(t)*slots+s]
				}
			}
			row++
		}
	}
	return rowIDs, rowWeights
}

// identitySlots returns the ids as the home layer sees them: 0 for any identity expert, and otherwise -1.
func (l *layer) identitySlots(ids []int32) []int32 {
	home := make([]int32, len(ids))
	for i, id := range ids {
		if id == mask.Skip || l.placement[id] != Everywhere {
			home[i] = mask.Skip
		}
	}
	return home
}
