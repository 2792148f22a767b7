package experts

import (
	"iter"
	"slices"

	"github.com/moe/moe/mask"
	"github.com/moe/moe/router"
)

// Plan is a layer as back ends and forms take it: a flat list of groups of experts, and the steps around them.
// [Spec.Lower] makes one, and [Plan.Subset] a part of one. It shares the weights and slices of its description.
type Plan struct {
	// Hidden is the length of a token of the input and of the output.
	Hidden int
	// IDs is the number of ids. A slot whose id no group owns is skipped.
	IDs int
	// Routers own all the ids. A plan without routers takes its slots from the batch's ReplayIDs and ReplayWeights,
	// and of the batch's optional buffers only Keep and Lengths.
	Routers []router.Router
	// Groups are in the order of their ids. Only the last may be Always.
	Groups []Group
	Steps

	FP8Activations, BatchInvariant bool // as in Spec
}

// Group is experts that share a width, an activation, a weighting and a type for each projection.
type Group struct {
	Name string
	// IDs is the ids that the group owns. It is empty if the group is Always.
	IDs mask.Range
	// Experts has an expert for each id. Identity experts have none.
	Experts    []Expert
	Activation Activation
	// WeightInput applies a slot's weight to the expert's input instead of its output.
	WeightInput bool
	// Norm, if set, applies to each expert's output before it is weighted. Its Weights are [N], or a row for each of Experts.
	Norm *Norm

	// Always marks the shared expert: one expert that takes every token but padding, in no slot of the batch.
	// Its weight is 1, or sigmoid(Gate·x) if Gate is set.
	Always bool
	Gate   []float32
}

// Projections returns the gates, the ups and the downs of the group's experts. Ungated experts have no gates.
func (g Group) Projections() (all [3][]Matrix) {
	for _, e := range g.Experts {
		if all[1], all[2] = append(all[1], e.Up), append(all[2], e.Down); e.HasGate() {
			all[0] = append(all[0], e.Gate)
		}
	}
	return all
}

// Steps is what a layer does around its groups. The composed form runs it, so a fused form never sees any,
// unless it declares one of two features. With [InputNorms] it may get RouterInput, RouterNorm and a Before of one norm, in a plan
// with no shared expert. With [Latents] it may get those after a projection in Before, with a projection as After and with a shared expert.
type Steps struct {
	// RouterInput and RouterNorm are those of Spec.
	RouterInput bool
	RouterNorm  *Norm
	// FixedSlots is how many of a token's first slots always hold the last so many ids, which are weighted shared experts.
	// The layer's caller sees neither those slots nor those ids.
	FixedSlots int
	// Before makes the input of the groups that own ids, and After takes their sum. The shared expert goes round both.
	// Final takes the sum of everything.
	Before, After, Final []Step
}

// Step transforms each token by itself, with a norm if it has one, and otherwise with a projection.
type Step struct {
	Norm       *Norm
	Projection Matrix
}

// HasSteps reports whether there is any step.
func (s Steps) HasSteps() bool {
	return s.RouterInput || s.RouterNorm != nil || s.FixedSlots != 0 || len(s.Before)+len(s.After)+len(s.Final) > 0
}

// onlyNormsInput reports whether the plan's steps are no more than those of [InputNorms].
func (p Plan) onlyNormsInput() bool {
	before := len(p.Before) == 0 || len(p.Before) == 1 && p.Before[0].Norm != nil
	return before && len(p.Routers) > 0 && p.FixedSlots == 0 && len(p.After)+len(p.Final) == 0 && p.Shared() == nil
}

// onlyLatent reports whether the plan's steps are those of [Latents].
func (p Plan) onlyLatent() bool {
	if len(p.Before) == 0 || p.Before[0].Norm != nil || len(p.After) != 1 || p.After[0].Norm != nil {
		return false
	}
	p.Groups, p.Before, p.After = p.Routed(), p.Before[1:], nil
	return p.onlyNormsInput()
}

// Routed returns the groups that own ids.
func (p Plan) Routed() []Group {
	if p.Shared() != nil {
		return slices.Clip(p.Groups[:len(p.Groups)-1])
	}
	return p.Groups
}

// Shared returns the group that is Always, or nil.
func (p Plan) Shared() *Group {
	if last := len(p.Groups) - 1; last >= 0 && p.Groups[last].Always {
		return &p.Groups[last]
	}
	return nil
}

// ExpertHidden returns the length of the rows that the routed groups take and give.
func (p Plan) ExpertHidden() int { return lengthAfter(p.Before, p.Hidden) }

// lengthAfter returns the length of the rows that steps make of rows of n values.
func lengthAfter(steps []Step, n int) int {
	for _, step := range steps {
		if step.Norm == nil {
			n = step.Projection.Weights.Dim(0)
		}
	}
	return n
}

// Subset returns a plan of only the given groups of p, with the same ids but with no routers and no steps.
// A routed group takes what Before gives, and the shared expert takes the token itself, so they cannot be in one
// subset if p has such steps.
func (p Plan) Subset(groups ...Group) Plan {
	if len(groups) > 0 && !groups[0].Always {
		p.Hidden = p.ExpertHidden()
	}
	p.Routers, p.Steps, p.Groups = nil, Steps{}, groups
	return p
}

// matrices yields every matrix of the groups and of the steps.
func (p Plan) matrices() iter.Seq[Matrix] {
	var all []Matrix
	for _, g := range p.Groups {
		for _, e := range g.Experts {
			all = append(all, e.matrices()...)
		}
	}
	for _, step := range slices.Concat(p.Before, p.After, p.Final) {
		if step.Norm == nil {
			all = append(all, step.Projection)
		}
	}
	return slices.Values(all)
}
