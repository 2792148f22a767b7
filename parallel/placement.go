package parallel

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/moe/moe/experts"
)

// Everywhere is the place of an identity expert, which each rank applies to its own tokens.
const Everywhere = -1

// Placement has, for each id of a layer, the rank that owns the expert, or [Everywhere].
type Placement []int

// Even gives each rank a run of consecutive experts from every bank. Where the runs cannot be equal, the ranks take turns
// at the longer ones.
func Even(spec experts.Spec, ranks int) (Placement, error) {
	if ranks < 1 {
		return nil, fmt.Errorf("there are %d ranks", ranks)
	}
	if err := spec.Validate(); err != nil {
		return nil, err
	}
	var p Placement
	turn := 0
	for _, bank := range spec.Banks {
		first := len(p)
		p = append(p, slices.Repeat([]int{Everywhere}, bank.Identity)...)
		for range bank.Experts {
			p, turn = append(p, turn), (turn+1)%ranks
		}
		slices.Sort(p[first:])
	}
	return p, nil
}

// Balanced gives each rank as many experts of every bank as [Even] does, and so as many bytes, but chooses them to
// even out the work. loads has the slots that each id served, as moe stats reports them; a slot's work is its
// expert's width. The busiest experts are placed first, each on the rank that has the least work and still has room.
func Balanced(spec experts.Spec, ranks int, loads []int) (Placement, error) {
	p, err := Even(spec, ranks)
	switch {
	case err != nil:
		return nil, err
	case len(loads) != len(p):
		return nil, fmt.Errorf("there are loads for %d ids, but the layer has %d", len(loads), len(p))
	case slices.Min(loads) < 0:
		return nil, fmt.Errorf("a load is %d", slices.Min(loads))
	}
	type expert struct {
		id, bank int
		work     float64
	}
	var all []expert
	room, id := make([][]int, len(spec.Banks)), 0 // for each bank, a rank for each place that is still free
	for b, bank := range spec.Banks {
		room[b] = slices.Clone(p[id:][:len(bank.Experts)])
		for i, e := range bank.Experts {
			all = append(all, expert{id + i, b, float64(loads[id+i]) * float64(e.Gate.Weights.Dim(0))})
		}
		id += bank.Len()
	}
	slices.SortStableFunc(all, func(a, b expert) int { return cmp.Compare(b.work, a.work) })
	work := make([]float64, min(ranks, len(all)))
	for _, e := range all {
		rank := slices.MinFunc(room[e.bank], func(a, b int) int { return cmp.Compare(work[a], work[b]) })
		at := slices.Index(room[e.bank], rank)
		room[e.bank] = slices.Delete(room[e.bank], at, at+1)
		p[e.id] = rank
		work[rank] += e.work
	}
	return p, nil
}

// validate holds a placement to a valid description.
func (p Placement) validate(spec experts.Spec, ranks int) error {
	var identity []bool
	for _, bank := range spec.Banks {
		identity = append(identity, slices.Repeat([]bool{bank.Identity > 0}, bank.Len())...)
	}
	if len(p) != len(identity) {
		return fmt.Errorf("the placement has %d ids, but the layer has %d", len(p), len(identity))
	}
	for id, rank := range p {
		switch {
		case identity[id] && rank != Everywhere:
			return fmt.Errorf("identity expert %d is placed on rank %d, want Everywhere", id, rank)
		case !identity[id] && (rank < 0 || rank >= ranks):
			return fmt.Errorf("expert %d is placed on rank %d, but there are %d ranks", id, rank, ranks)
		}
	}
	return nil
}

// share returns the experts of one rank, in the order of their ids.
func (p Placement) share(banks []experts.Bank, rank int) (own []experts.Bank) {
	for _, bank := range banks {
		part := experts.Bank{Name: bank.Name}
		for i, e := range bank.Experts {
			if p[i] == rank {
				part.Experts = append(part.Experts, e)
			}
		}
		if p = p[bank.Len():]; part.Len() > 0 {
			own = append(own, part)
		}
	}
	return own
}

// localIDs returns each expert's number in its rank's share.
func (p Placement) localIDs(ranks int) []int32 {
	local, next := make([]int32, len(p)), make([]int32, ranks)
	for id, rank := range p {
		if rank != Everywhere {
			local[id] = next[rank]
			next[rank]++
		}
	}
	return local
}
