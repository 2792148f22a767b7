package cpu

import (
	"cmp"
	"io"
	"slices"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/experts/cpu/internal/simd"
	"github.com/moe/moe/experts/internal/host"
	"github.com/moe/moe/mask"
)

// fusedLayer is a loaded plan. Its shared expert has the id after the last routed one.
type fusedLayer struct {
	host.Collected
	routers        *routers
	gate, up, down weights
	adapters       [projectionCount]adapters
	roles          []role // by id
	normed         bool   // some role has a norm
	shared         int32  // -1 for none
	sharedGate     []float32
}

func (l *fusedLayer) projections() [projectionCount]*weights {
	return [...]*weights{&l.gate, &l.up, &l.down}
}

// tokenForms returns the forms in which the layer's matrices take a token.
func (l *fusedLayer) tokenForms() simd.Forms {
	return l.gate.forms | l.up.forms | l.adapters[gateProjection].a.forms | l.adapters[upProjection].a.forms
}

// role is what a slot does with its expert. The zero value is for an id that no group owns, whose slots are skipped.
type role struct {
	multiplies, identity bool
	gated, weightInput   bool
	activation           experts.Activation
	norm                 *experts.Norm
}

func (b *backend) Fuses(f experts.Feature) bool {
	switch f {
	case experts.NoRouters, experts.MixedActivations, experts.SlotLengths, experts.ExpertNorms, experts.LowRanks:
		return true
	}
	return b.Runs(f)
}

func (b *backend) Fuse(plan experts.Plan) (_ io.Closer, err error) {
	l := &fusedLayer{routers: &routers{Routers: host.NoRouters(plan.IDs)}, roles: make([]role, plan.IDs+1), shared: mask.Skip}
	if len(plan.Routers) > 0 {
		l.routers, err = b.loadRouters(plan.Routers)
	}
	for _, w := range l.projections() {
		w.matrices = make([]simd.Matrix, len(l.roles))
	}
	for _, g := range plan.Groups {
		if g.Always {
			l.shared, l.sharedGate = int32(plan.IDs), slices.Clone(g.Gate)
			g.IDs = mask.Range{Lo: l.shared, Hi: l.shared + 1}
		}
		norms := normsOf(g, plan.Hidden)
		l.normed = l.normed || g.Norm != nil
		for id := g.IDs.Lo; id < g.IDs.Hi; id++ {
			if len(g.Experts) == 0 {
				l.roles[id].identity = true
				continue
			}
			e := &g.Experts[id-g.IDs.Lo]
			l.roles[id] = role{multiplies: true, gated: e.HasGate(), weightInput: g.WeightInput, activation: g.Activation, norm: norms[id-g.IDs.Lo]}
			for p, m := range [...]experts.Matrix{e.Gate, e.Up, e.Down} {
				if p != gateProjection || e.HasGate() {
					err = cmp.Or(err, l.projections()[p].load(b.level, id, m), l.adapters[p].load(b.level, id, len(l.roles), m))
				}
			}
		}
	}
	return l, err
}
