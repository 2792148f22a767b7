package experts

import (
	"errors"
	"fmt"
	"slices"

	"github.com/moe/moe/router"
)

// Feature names something that a layer may need beyond the core, which every back end runs. The core is SwiGLU with its alpha,
// limit and offset; biases; identity experts; a shared expert; weights on an expert's input; the masks; and routers with any
// score up to SqrtSoftplus, any normalisation up to SigmoidOfChosen, biases, groups, bans and a least share.
//
// A back end declares its features through [Extended] and [Fuser], and is never given another. So nothing is computed as
// something else: what the fused form lacks runs composed, and what the operations lack is refused by name.
type Feature string

// The features of operations, beside those of [Function.Feature]. A fused form may have them too.
const (
	UngatedExperts Feature = "ungated experts"
	LimitAfter     Feature = "a limit after the activation function"
	SoftCaps       Feature = "soft caps in the activation"
	Norms          Feature = "RMS norms"
	ExpertScales   Feature = "scales for each expert"
	TokenRouting   Feature = "routing by token id"
	SparseMixing   Feature = "sparsemixer"
	SigmoidSharing Feature = "sigmoids over their sum as weights"
	LogitCaps      Feature = "a cap on the router's logits"
	Permutes       Feature = "an order of inputs for each matrix"
	ScoredReplay   Feature = "replayed ids without weights"
)

// The features that only a fused form needs to declare, since the composed form builds them from operations.
const (
	NoRouters        Feature = "a layer without routers"
	MixedActivations Feature = "groups of experts with different activations"
	ExpertNorms      Feature = "a norm after each expert"
	InputNorms       Feature = "norms of the routers' and the experts' input"
	Latents          Feature = "latent projections"
	LowRanks         Feature = "low-rank updates"
)

// SlotLengths is the feature of a fused form that fills [Batch.Lengths]. The operations have no way to compose it.
const SlotLengths Feature = "the lengths of slots"

// functionFeatures is made once, so that checking an activation allocates nothing.
var functionFeatures = func() (all [len(functions)]Feature) {
	for i, f := range functions {
		all[i] = Feature("the activation function " + f.name)
	}
	return all
}()

// Feature returns the feature of computing f. SiLU is part of the core, so no layer asks for its feature.
func (f Function) Feature() Feature {
	if int(f) >= len(functions) {
		return Feature(f.String())
	}
	return functionFeatures[f]
}

// Require returns an [errors.ErrUnsupported] that names the first of the features that the device's operations lack.
func (d *Device) Require(features ...Feature) error {
	extended, ok := d.Backend().(Extended)
	for _, f := range features {
		if !ok || !extended.Runs(f) {
			return d.lacks(f)
		}
	}
	return nil
}

func (d *Device) lacks(f Feature) error {
	return fmt.Errorf("%s does not run %s: %w", d.Kind(), f, errors.ErrUnsupported)
}

// Features lists the features of operations that a valid plan needs, in either form.
func (p Plan) Features() []Feature {
	needs := routerFeatures(p.Routers)
	norms := p.RouterNorm != nil
	for _, g := range p.Groups {
		if len(g.Experts) > 0 {
			needs = g.Activation.appendFeatures(needs, g.Experts[0].HasGate())
		}
		norms = norms || g.Norm != nil
	}
	for _, step := range slices.Concat(p.Before, p.After, p.Final) {
		norms = norms || step.Norm != nil
	}
	for m := range p.matrices() {
		needs = appendIf(needs, m.Columns != nil, Permutes)
	}
	needs = appendIf(needs, norms, Norms)
	slices.Sort(needs)
	return slices.Compact(needs)
}

// structure lists the features that a plan needs only of a fused form.
func (p Plan) structure() []Feature {
	needs := appendIf(nil, len(p.Routers) == 0, NoRouters)
	var first *Group
	for i, g := range p.Groups {
		if len(g.Experts) == 0 {
			continue
		}
		if first == nil {
			first = &p.Groups[i]
		}
		e := g.Experts[0]
		needs = appendIf(needs, g.Activation != first.Activation || e.HasGate() != first.Experts[0].HasGate(), MixedActivations)
		needs = appendIf(needs, g.Norm != nil, ExpertNorms)
		needs = appendIf(needs, e.Gate.LowRank != nil || e.Up.LowRank != nil || e.Down.LowRank != nil, LowRanks)
	}
	return needs
}

func (a Activation) appendFeatures(needs []Feature, gated bool) []Feature {
	needs = appendIf(needs, a.Function != SiLU, a.Function.Feature())
	needs = appendIf(needs, !gated, UngatedExperts)
	needs = appendIf(needs, a.LimitAfter && a.Limit != 0, LimitAfter)
	return appendIf(needs, a.GateCap != 0 || a.UpCap != 0, SoftCaps)
}

func routerFeatures(routers []router.Router) (needs []Feature) {
	for i := range routers {
		r := &routers[i]
		needs = appendIf(needs, r.ExpertScales != nil, ExpertScales)
		needs = appendIf(needs, r.TokenExperts != nil, TokenRouting)
		needs = appendIf(needs, r.Normalize == router.SparseMixer, SparseMixing)
		needs = appendIf(needs, r.Normalize == router.SigmoidShares, SigmoidSharing)
		needs = appendIf(needs, r.LogitCap != 0, LogitCaps)
	}
	return needs
}

func appendIf(needs []Feature, needed bool, f Feature) []Feature {
	if needed {
		return append(needs, f)
	}
	return needs
}
