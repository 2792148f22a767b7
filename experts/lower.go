package experts

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/moe/moe/mask"
	"github.com/moe/moe/router"
)

// The names of the groups that are no banks.
const sharedName, weightedSharedName = "shared expert", "weighted shared experts"

func bankName(i int, name string) string { return fmt.Sprintf("bank %d (%s)", i, name) }

// Lower checks the description, and returns its plan. The plan's first groups are the banks, in order.
func (s Spec) Lower() (Plan, error) {
	err := validateHidden(s.Hidden)
	if len(s.Routers) > 0 || s.WeightedShared != nil {
		err = cmp.Or(err, validateRouters(s.Routers))
	}
	if err != nil {
		return Plan{}, err
	}
	p := Plan{Hidden: s.Hidden, Routers: s.Routers, Steps: s.steps(), FP8Activations: s.FP8Activations, BatchInvariant: s.BatchInvariant}
	for _, lower := range []func(*Plan) error{s.lowerBanks, s.lowerWeightedShared, s.lowerShared, (*Plan).Validate} {
		if err := lower(&p); err != nil {
			return Plan{}, err
		}
	}
	return p, nil
}

func (s Spec) steps() Steps {
	steps := Steps{RouterInput: s.RouterInput, RouterNorm: s.RouterNorm}
	if s.Latent != nil {
		steps.Before, steps.After = []Step{{Projection: s.Latent.In}}, []Step{{Projection: s.Latent.Out}}
	}
	if s.InputNorm != nil {
		steps.Before = append(steps.Before, Step{Norm: s.InputNorm})
	}
	if s.OutputNorm != nil {
		steps.Final = []Step{{Norm: s.OutputNorm}}
	}
	return steps
}

// add appends a group that owns the next so many ids.
func (p *Plan) add(g Group, ids int) {
	g.IDs = mask.Range{Lo: int32(p.IDs), Hi: int32(p.IDs + ids)}
	p.Groups, p.IDs = append(p.Groups, g), p.IDs+ids
}

func (s Spec) lowerBanks(p *Plan) error {
	for i, bank := range s.Banks {
		if bank.Identity < 0 || bank.Identity > router.MaxExperts || (bank.Identity > 0) == (len(bank.Experts) > 0) {
			return fmt.Errorf("%s: it has %d experts with weights and %d identity experts, and needs just one kind, up to %d",
				bankName(i, bank.Name), len(bank.Experts), bank.Identity, router.MaxExperts)
		}
		g := Group{Name: bank.Name, Experts: bank.Experts, Norm: s.ExpertNorm}
		if bank.Identity == 0 {
			g.Activation, g.WeightInput = s.Activation, s.WeightInput
		}
		p.add(g, bank.Len())
	}
	// A norm with a row of weights for each id gives each group its own rows.
	if n := p.ExpertHidden(); s.ExpertNorm != nil && len(s.ExpertNorm.Weights) == p.IDs*n {
		for i := range p.Groups {
			g := &p.Groups[i]
			g.Norm = new(*g.Norm)
			g.Norm.Weights = g.Norm.Weights[int(g.IDs.Lo)*n : int(g.IDs.Hi)*n]
		}
	} else if s.ExpertNorm != nil {
		return within("ExpertNorm", s.ExpertNorm.validate(n, 1))
	}
	return nil
}

func (s Spec) sharedActivation() Activation { return *cmp.Or(s.SharedActivation, &s.Activation) }

// lowerWeightedShared makes them routed experts that the router always chooses first, since their correction bias is infinite.
func (s Spec) lowerWeightedShared(p *Plan) error {
	w := s.WeightedShared
	if w == nil {
		return nil
	}
	r, n := s.Routers[0], len(w.Experts)
	switch {
	case n == 0 || len(w.RouterWeights) != n*r.Hidden():
		return fmt.Errorf("%s: there are %d, with %d router weights, want at least one and a row of %d for each", weightedSharedName, n, len(w.RouterWeights), r.Hidden())
	case len(s.Routers) > 1 || r.Groups.Keep < r.Groups.Count || r.TokenExperts != nil || r.MinShare > 0 || r.Score == router.Logit:
		return fmt.Errorf("%s need one router, without groups, routing by token id, a least share or the score Logit: %w", weightedSharedName, errors.ErrUnsupported)
	case len(p.Before) > 0:
		return fmt.Errorf("%s cannot be beside Latent or InputNorm: %w", weightedSharedName, errors.ErrUnsupported)
	}
	extend := func(values []float32, fill float32) []float32 {
		return slices.Concat(values, make([]float32, r.Experts-len(values)), slices.Repeat([]float32{fill}, n))
	}
	r.Weights, r.CorrectionBias = slices.Concat(r.Weights, w.RouterWeights), extend(r.CorrectionBias, float32(math.Inf(1)))
	if r.LogitBias != nil {
		r.LogitBias = extend(r.LogitBias, 0)
	}
	if r.ExpertScales != nil {
		r.ExpertScales = extend(r.ExpertScales, 1)
	}
	r.Experts, r.TopK, r.Groups = r.Experts+n, r.TopK+n, router.Groups{}
	p.Routers, p.FixedSlots = []router.Router{r}, n
	p.add(Group{Name: weightedSharedName, Experts: w.Experts, Activation: s.sharedActivation()}, n)
	return nil
}

func (s Spec) lowerShared(p *Plan) error {
	if s.Shared != nil {
		p.Groups = append(p.Groups, Group{Name: sharedName, Experts: []Expert{*s.Shared}, Activation: s.sharedActivation(), Norm: s.SharedNorm, Always: true, Gate: s.SharedGate})
	} else if s.SharedNorm != nil {
		return errors.New("there is a shared norm but no shared expert")
	} else if s.SharedGate != nil {
		return errors.New("there is a shared gate but no shared expert")
	}
	return nil
}
