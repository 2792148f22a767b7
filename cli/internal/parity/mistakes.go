package parity

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/moe/moe/experts"
)

// miscomputation is a wrong way to the output. Whichever of its changes are nil are not made.
type miscomputation struct {
	cause string
	layer func(*experts.Plan)
	slots choices
	// shared is how many more times the shared expert is added, and input how many times the input is.
	shared, input float32
}

// choices returns the slots that a mistake may give a token.
type choices func(t int) ([]Slots, error)

type miscomputations []miscomputation

func (all *miscomputations) add(applies bool, m miscomputation) {
	if applies {
		*all = append(*all, m)
	}
}

// miscomputations returns the mistakes that the layer allows. Of two that fit a dump equally, the earlier is named.
func (c *comparison) miscomputations() (all miscomputations) {
	c.addMistakesInSum(&all)
	c.addMistakesInExperts(&all)
	c.addMistakesInSteps(&all)
	return append(all, c.mistakesInRouting(false)...)
}

// mistakesInRouting returns the single mistakes in the weights, then those in the scores and the choice, and then if asked the combined ones.
func (c *comparison) mistakesInRouting(combined bool) miscomputations {
	var single, several miscomputations
	for _, m := range misweighings(c.plan.Routers[0]) {
		mistake := miscomputation{cause: m.cause(), slots: only(func(t int) (Slots, error) { return m.weigh(c.tokens[t], c.ours[t]) })}
		single.add(len(m.causes) == 1, mistake)
		several.add(len(m.causes) > 1 && combined, mistake)
	}
	for _, m := range c.misroutes() {
		single.add(true, miscomputation{cause: m.cause, slots: m.choices})
	}
	return append(single, several...)
}

func (c *comparison) addMistakesInSum(all *miscomputations) {
	shared, scale := c.plan.Shared(), cmp.Or(c.plan.Routers[0].Scale, 1)
	identity := c.anyGroup(func(g experts.Group) bool { return len(g.Experts) == 0 })
	reweighed := func(weight func(id int32, w float32) float32) choices {
		return only(func(t int) (Slots, error) { return c.ours[t].reweighed(weight), nil })
	}
	identityTimes := func(factor float32) choices {
		return reweighed(func(id int32, w float32) float32 {
			if c.identity(id) {
				return w * factor
			}
			return w
		})
	}
	all.add(shared != nil, miscomputation{cause: "the shared expert is left out", layer: func(p *experts.Plan) { p.Groups = p.Routed() }})
	all.add(shared != nil, miscomputation{cause: "the shared expert is added twice", shared: 1})
	all.add(shared != nil && scale != 1, miscomputation{cause: "the scale is applied to the shared expert too", shared: scale - 1})
	all.add(shared != nil && shared.Gate != nil, miscomputation{cause: "the shared expert's gate is left out", layer: eachGroup(func(g *experts.Group) { g.Gate = nil })})
	all.add(c.plan.FixedSlots > 0, miscomputation{cause: "the shared experts that the router weights are left out", slots: only(func(t int) (Slots, error) {
		return Slots{IDs: c.ours[t].IDs, Weights: c.ours[t].Weights}, nil
	})})
	all.add(identity, miscomputation{cause: "the identity slots are left out, but each must add its weight times the input", slots: identityTimes(0)})
	all.add(identity && scale != 1, miscomputation{cause: "the scale misses the identity slots", slots: identityTimes(1 / scale)})
	all.add(true, miscomputation{cause: "the input is added to the output, but the residual is no part of the layer", input: 1})
	all.add(true, miscomputation{cause: "the weights are not applied", slots: reweighed(func(int32, float32) float32 { return 1 })})
	all.add(c.anyGroup(func(g experts.Group) bool { return g.WeightInput }), miscomputation{
		cause: "the weights multiply the experts' outputs, but belong on their inputs", layer: eachGroup(func(g *experts.Group) { g.WeightInput = false }),
	})
	weighsOutput := func(g experts.Group) bool { // the engine cannot weigh the input of an expert that has a bias
		return len(g.Experts) > 0 && !g.Always && !g.WeightInput && !slices.ContainsFunc(g.Experts, hasBias)
	}
	all.add(c.anyGroup(weighsOutput), miscomputation{
		cause: "the weights multiply the experts' inputs, but belong on their outputs",
		layer: eachGroup(func(g *experts.Group) { g.WeightInput = g.WeightInput || weighsOutput(*g) }),
	})
}

func (c *comparison) addMistakesInExperts(all *miscomputations) {
	inExperts := func(cause string, applies func(experts.Expert) bool, change func(*experts.Expert)) {
		all.add(c.anyGroup(func(g experts.Group) bool { return len(g.Experts) > 0 && applies(g.Experts[0]) }), miscomputation{
			cause: cause, layer: eachGroup(func(g *experts.Group) {
				g.Experts = slices.Clone(g.Experts)
				for e := range g.Experts {
					change(&g.Experts[e])
				}
			}),
		})
	}
	// inActivation changes the activation of every group that can have the changed one.
	inActivation := func(cause string, change func(*experts.Activation)) {
		changed := func(g experts.Group) experts.Activation {
			a := g.Activation
			if change(&a); len(g.Experts) == 0 || g.Experts[0].HasGate() && a.Function == experts.Sigmoid {
				return g.Activation
			}
			return a
		}
		all.add(c.anyGroup(func(g experts.Group) bool { return changed(g) != g.Activation }),
			miscomputation{cause: cause, layer: eachGroup(func(g *experts.Group) { g.Activation = changed(*g) })})
	}
	inExperts("gate and up are swapped", experts.Expert.HasGate, func(e *experts.Expert) {
		if e.HasGate() {
			e.Gate, e.Up = e.Up, e.Gate
		}
	})
	inActivation("the activation's limit is not applied", func(a *experts.Activation) { a.Limit = 0 })
	inActivation("the gate's limit is on the wrong side of the activation function", func(a *experts.Activation) { a.LimitAfter = a.Limit != 0 && !a.LimitAfter })
	inActivation("the activation's soft caps are not applied", func(a *experts.Activation) { a.GateCap, a.UpCap = 0, 0 })
	var own experts.Activation
	if i := slices.IndexFunc(c.plan.Groups, func(g experts.Group) bool { return len(g.Experts) > 0 }); i >= 0 {
		own = c.plan.Groups[i].Activation
	}
	for _, f := range experts.Functions() {
		if f != own.Function {
			inActivation(fmt.Sprintf("the activation function is %v, but should be %v", f, own.Function), func(a *experts.Activation) { a.Function, a.Alpha = f, 0 })
		}
	}
	inActivation("the shared expert has the routed experts' activation function, not its own", func(a *experts.Activation) { a.Function, a.Alpha = own.Function, own.Alpha })
	inActivation("the activation is plain SwiGLU", func(a *experts.Activation) { *a = experts.Activation{} })
	inExperts("the experts' biases are left out", hasBias, func(e *experts.Expert) { e.Gate.Bias, e.Up.Bias, e.Down.Bias = nil, nil, nil })
	inExperts("the order of the inputs, which act-order quantization stores, is ignored",
		func(e experts.Expert) bool {
			return e.Gate.Columns != nil || e.Up.Columns != nil || e.Down.Columns != nil
		},
		func(e *experts.Expert) { e.Gate.Columns, e.Up.Columns, e.Down.Columns = nil, nil, nil })
	inExperts("the low-rank adapter is left out",
		func(e experts.Expert) bool { return cmp.Or(e.Gate.LowRank, e.Up.LowRank, e.Down.LowRank) != nil },
		func(e *experts.Expert) { e.Gate.LowRank, e.Up.LowRank, e.Down.LowRank = nil, nil, nil })
}

func hasBias(e experts.Expert) bool {
	return e.Gate.Bias != nil || e.Up.Bias != nil || e.Down.Bias != nil
}

func (c *comparison) addMistakesInSteps(all *miscomputations) {
	isNorm := func(s experts.Step) bool { return s.Norm != nil }
	all.add(slices.ContainsFunc(c.plan.Before, isNorm), miscomputation{cause: "the norm before the experts is left out", layer: func(p *experts.Plan) {
		p.Before = slices.DeleteFunc(slices.Clone(p.Before), isNorm)
	}})
	all.add(c.anyGroup(func(g experts.Group) bool { return g.Norm != nil }), miscomputation{
		cause: "the norm after each expert is left out", layer: eachGroup(func(g *experts.Group) { g.Norm = nil }),
	})
	all.add(len(c.plan.Final) > 0, miscomputation{cause: "the norm of the output is left out", layer: func(p *experts.Plan) { p.Final = nil }})
}

func (c *comparison) anyGroup(test func(experts.Group) bool) bool {
	return slices.ContainsFunc(c.plan.Groups, test)
}

// eachGroup returns the change of a plan that changes all its groups.
func eachGroup(change func(*experts.Group)) func(*experts.Plan) {
	return func(p *experts.Plan) {
		p.Groups = slices.Clone(p.Groups)
		for i := range p.Groups {
			change(&p.Groups[i])
		}
	}
}
