package parallel

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/mask"
)

// Everywhere is the place of an identity expert, which each rank applies to its own tokens.
const Everywhere = -1

// Placement has, for each id of a layer, the rank that owns the expert, or [Everywhere].
type Placement []int

// placedGroups returns the groups of a plan whose ids a placement lists. Every rank runs the others on its own tokens.
func placedGroups(plan experts.Plan) []experts.Group {
	return slices.DeleteFunc(slices.Clone(plan.Routed()), func(g experts.Group) bool { return int(g.IDs.Lo) >= plan.IDs-plan.FixedSlots })
}

// Even gives each rank a run of consecutive experts from every bank. Where the runs cannot be equal, the ranks take turns
// at the longer ones.
func Even(spec experts.Spec, ranks int) (Placement, error) {
	p, _, err := even(spec, ranks)
	return p, err
}

func even(spec experts.Spec, ranks int) (Placement, []experts.Group, error) {
	if ranks < 1 {
		return nil, nil, fmt.Errorf("there are %d ranks", ranks)
	}
	plan, err := spec.Lower()
	if err != nil {
		return nil, nil, err
	}
	p, groups, turn := Placement(slices.Repeat([]int{Everywhere}, plan.IDs-plan.FixedSlots)), placedGroups(plan), 0
	for _, g := range groups {
		owners := p[g.IDs.Lo:][:len(g.Experts)]
		for i := range owners {
			owners[i], turn = turn, (turn+1)%ranks
		}
		slices.Sort(owners)
	}
	return p, groups, nil
}

// Balanced gives each rank as many experts of every bank as [Even] does, and so as many bytes, but chooses them to
// even out the work. loads has the slots that each id served, as moe stats reports them; a slot's work is its
// expert's width. The busiest experts are placed first, each on the rank that has the least work and still has room.
func Balanced(spec experts.Spec, ranks int, loads []int) (Placement, error) {
	p, groups, err := even(spec, ranks)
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
	room := make([][]int, len(groups)) // for each bank, each rank as often as it can still take an expert of it
	for b, g := range groups {
		room[b] = slices.Clone(p[g.IDs.Lo:][:len(g.Experts)])
		for i, e := range g.Experts {
			id := int(g.IDs.Lo) + i
			all = append(all, expert{id, b, float64(loads[id]) * float64(e.Width())})
		}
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

// validate checks that the placement puts each expert of a plan on a rank, and each identity expert everywhere.
func (p Placement) validate(plan experts.Plan, ranks int) error {
	if ids := plan.IDs - plan.FixedSlots; len(p) != ids {
		return fmt.Errorf("the placement has %d ids, but the layer has %d", len(p), ids)
	}
	for _, g := range placedGroups(plan) {
		for id := g.IDs.Lo; id < g.IDs.Hi; id++ {
			switch rank := p[id]; {
			case len(g.Experts) == 0 && rank != Everywhere:
				return fmt.Errorf("identity expert %d is placed on rank %d, want Everywhere", id, rank)
			case len(g.Experts) > 0 && (rank < 0 || rank >= ranks):
				return fmt.Errorf("expert %d is placed on rank %d, but there are %d ranks", id, rank, ranks)
			}
		}
	}
	return nil
}

// inRuns reports whether each rank's experts of every group have consecutive ids, as with [Even].
func (p Placement) inRuns(plan experts.Plan) bool {
	return !slices.ContainsFunc(placedGroups(plan), func(g experts.Group) bool {
		runs := slices.Compact(slices.Clone(p[g.IDs.Lo:g.IDs.Hi]))
		return len(runs) != len(slices.Compact(slices.Sorted(slices.Values(runs))))
	})
}

// split divides the groups of a plan without routers, which has an id for each of p's. share has the experts of one rank,
// with the ids that local gives them. home has the groups that every rank runs on its own tokens, with their own ids.
func (p Placement) split(plan experts.Plan, rank int, local []int32, keepIDs bool) (share, home experts.Plan) {
	share, home = plan, plan
	share.Groups, home.Groups = nil, nil
	for _, g := range plan.Groups {
		if g.Always || p[g.IDs.Lo] == Everywhere {
			home.Groups = append(home.Groups, g)
		} else if own := ownedPart(g, p[g.IDs.Lo:g.IDs.Hi], rank, plan.Hidden); own.Experts != nil {
			first := local[int(g.IDs.Lo)+slices.Index(p[g.IDs.Lo:], rank)]
			own.IDs = mask.Range{Lo: first, Hi: first + int32(len(own.Experts))}
			if share.Groups = append(share.Groups, own); !keepIDs {
				share.IDs = int(own.IDs.Hi)
			}
		}
	}
	return share, home
}

// ownedPart returns a group with only one rank's experts, given the owner of each.
func ownedPart(g experts.Group, owners []int, rank, hidden int) experts.Group {
	part, normByID := g, g.Norm != nil && len(g.Norm.Weights) > hidden
	if part.Experts = nil; normByID {
		part.Norm = new(*g.Norm)
		part.Norm.Weights = nil
	}
	for i, e := range g.Experts {
		if owners[i] != rank {
			continue
		}
		if part.Experts = append(part.Experts, e); normByID {
			part.Norm.Weights = append(part.Norm.Weights, g.Norm.Weights[i*hidden:][:hidden]...)
		}
	}
	return part
}

// localIDs returns each expert's number in its rank's share: its id if keepIDs is set, and otherwise its place among that rank's.
func (p Placement) localIDs(ranks int, keepIDs bool) []int32 {
	local, next := make([]int32, len(p)), make([]int32, ranks)
	for id, rank := range p {
		if keepIDs {
			local[id] = int32(id)
		} else if rank != Everywhere {
			local[id] = next[rank]
			next[rank]++
		}
	}
	return local
}
