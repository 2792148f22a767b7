package conformance

import (
	"slices"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/router"
)

// vocabulary is the number of token ids of a router that lists experts for them.
const vocabulary = 50

// variation gives a layer a feature. t is the type of any weights that it adds.
type variation struct {
	name  string
	apply func(r *rig, m *model, t experts.Type)
}

// variations has each feature alone. They are in an order in which they can be applied one after another.
func variations() []variation {
	all := []variation{
		{"latent", latent},
		{"weighted_shared", weightedShared},
		{"shared_activation", func(_ *rig, m *model, _ experts.Type) {
			m.sharedActivation = &experts.Activation{Function: experts.GELUTanh}
		}},
		{"ungated_shared", func(_ *rig, m *model, _ experts.Type) {
			m.shared.gate, m.weightedShared.gate, m.sharedActivation = stack{}, stack{}, &experts.Activation{Function: experts.ReLU2}
		}},
		{"router_input", func(_ *rig, m *model, _ experts.Type) { m.routerInput = true }},
		{"router_norm", func(r *rig, m *model, _ experts.Type) { m.routerNorm = r.norm(m.hidden) }},
		{"input_norm", func(r *rig, m *model, _ experts.Type) { m.inputNorm = r.norm(m.inner()) }},
		{"expert_norm", func(r *rig, m *model, _ experts.Type) {
			m.expertNorm = r.norm(m.inner())
			m.expertNorm.WeightsFirst = true
		}},
		{"expert_norms", func(r *rig, m *model, _ experts.Type) {
			ids, _ := m.pools.sizes()
			m.expertNorm = r.norm(ids * m.inner())
		}},
		{"shared_norm", func(r *rig, m *model, _ experts.Type) {
			m.sharedNorm, m.sharedGate = r.norm(m.hidden), r.values(experts.F32, m.hidden, 0.1)
		}},
		{"output_norm", func(r *rig, m *model, _ experts.Type) { m.outputNorm = r.norm(oneOf(r, 0, m.hidden)) }},
		{"expert_scales", eachRouter((*rig).withExpertScales)},
		{"token_routing", eachRouter((*rig).byTokenID)},
		{"sparsemixer", eachRouter((*rig).sparseMixer)},
		{"sigmoid_shares", eachRouter((*rig).sigmoidShares)},
		{"logit_cap", eachRouter((*rig).withLogitCap)},
		{"columns", func(r *rig, m *model, _ experts.Type) {
			m.eachBank(func(b *bank) { r.reorder(&b.gate, &b.up, &b.down) })
			r.reorder(&m.latentOut)
		}},
		{"act_order", func(r *rig, m *model, _ experts.Type) { // GPTQ gives an expert's gate and up one order
			for i := range m.banks {
				b := &m.banks[i]
				r.reorder(&b.up, &b.down)
				if b.gate.n > 0 {
					b.gate.columns = b.up.columns
				}
			}
		}},
		{"low_rank", func(r *rig, m *model, _ experts.Type) {
			m.eachBank(func(b *bank) { r.adapt(experts.BF16, 16, &b.gate, &b.up, &b.down) })
		}},
		{"low_rank_in_part", func(r *rig, m *model, _ experts.Type) {
			r.adapt(experts.F32, 3, &m.banks[0].up, &m.shared.down, &m.latentIn)
		}},
		{"low_ranks_differ", func(r *rig, m *model, _ experts.Type) {
			r.adapt(experts.F32, 40, &m.banks[0].gate, &m.banks[1].down)
			r.adapt(experts.F16, 8, &m.banks[0].up, &m.banks[0].down, &m.shared.up)
		}},
		{"weight_on_input", func(_ *rig, m *model, _ experts.Type) { m.weightInput = true }},
	}
	for _, a := range gatedActivations {
		all = append(all, variation{a.name, func(_ *rig, m *model, _ experts.Type) { m.activation = a.Activation }})
	}
	for _, f := range experts.Functions() {
		all = append(all, variation{"ungated_" + f.String(), func(_ *rig, m *model, _ experts.Type) {
			m.activation = experts.Activation{Function: f}
			m.eachBank(func(b *bank) { b.gate = stack{} })
		}})
	}
	return all
}

// combinedVariations are those that published layers have together, and then as many as fit in one layer.
var combinedVariations = [][]string{
	{"router_norm", "input_norm", "expert_scales", "gelu_tanh"},
	{"latent", "ungated_relu2"},
	{"token_routing", "limit_after"},
	{"latent", "input_norm", "expert_norm"},
	{"router_input", "ungated_shared", "relu"},
	{"weighted_shared", "shared_activation", "router_norm", "expert_norms", "output_norm", "expert_scales"},
	{"low_rank", "weight_on_input"},
	{"low_rank", "columns", "latent"},
	{"expert_norms", "shared_norm", "logit_cap"},
	{"act_order", "low_rank", "expert_norms"},
	{"latent", "router_input", "shared_norm", "weight_on_input"},
	{"low_rank", "weight_on_input", "ungated_gelu"},
	{"latent", "shared_activation", "router_input", "router_norm", "input_norm", "expert_norms", "output_norm", "expert_scales", "sparsemixer", "low_rank_in_part"},
}

// vary applies the named variations.
func (r *rig) vary(m model, t experts.Type, names ...string) model {
	found := 0
	for _, v := range variations() {
		if slices.Contains(names, v.name) {
			v.apply(r, &m, t)
			found++
		}
	}
	if found != len(names) {
		r.Fatalf("the suite lacks one of the variations %q", names)
	}
	return m
}

// inner returns the length of the rows that the routed experts take.
func (m model) inner() int {
	if m.latentIn.n > 0 {
		return m.latentIn.rows
	}
	return m.hidden
}

// eachBank changes the routed experts and the shared ones.
func (m *model) eachBank(change func(*bank)) {
	for i := range m.banks {
		change(&m.banks[i])
	}
	change(&m.shared)
	change(&m.weightedShared)
}

func latent(r *rig, m *model, t experts.Type) {
	inner := fitted(t, 64)
	if inner == m.hidden {
		inner *= 2
	}
	m.latentIn, m.latentOut = r.biased(r.stack(t, 1, inner, m.hidden)), r.biased(r.stack(t, 1, m.hidden, inner))
	for i, b := range m.banks {
		if b.identity == 0 {
			m.banks[i] = r.bank(b.up.n, inner, fitted(t, b.up.rows), t)
		}
	}
}

func weightedShared(r *rig, m *model, t experts.Type) {
	m.weightedShared, m.sharedRows = r.bank(2, m.hidden, unit(t), t), r.stack(experts.F32, 1, 2, m.hidden)
	m.pools[0].Score, m.pools[0].CorrectionBias = router.Sigmoid, r.values(experts.F32, m.pools[0].Experts, 0.05)
}

// adapt gives an update of a rank to each of the projections that exist.
func (r *rig) adapt(t experts.Type, rank int, projections ...*stack) {
	for _, w := range projections {
		if w.n > 0 {
			w.lowRank = []stack{r.stack(t, w.n, rank, w.cols), r.stack(t, w.n, w.rows, rank)}
		}
	}
}

// reorder gives each of the projections that exist an order of inputs for each matrix, but for its second.
func (r *rig) reorder(projections ...*stack) {
	for _, w := range projections {
		w.columns = make([][]int32, w.n)
		for e := range w.columns {
			if e != 1 {
				w.columns[e] = r.order(w.cols)
			}
		}
	}
}

func (r *rig) order(n int) []int32 {
	return mapped(r.rng.Perm(n), func(i int) int32 { return int32(i) })
}

func (r *rig) sigmoidShares(rule router.Router) router.Router {
	rule.Score, rule.Normalize, rule.Epsilon = router.Logit, router.SigmoidShares, 0.1
	return rule
}

func (r *rig) withLogitCap(rule router.Router) router.Router {
	rule.LogitCap = 2.5
	return rule
}

func eachRouter(change func(*rig, router.Router) router.Router) func(*rig, *model, experts.Type) {
	return func(r *rig, m *model, _ experts.Type) {
		m.pools = mapped(m.pools, func(rule router.Router) router.Router { return change(r, rule) })
	}
}

func (r *rig) withExpertScales(rule router.Router) router.Router {
	rule.ExpertScales = r.norm(rule.Experts).Weights
	return rule
}

func (r *rig) byTokenID(rule router.Router) router.Router {
	rule.TokenExperts = r.ids(vocabulary, rule.TopK, rule.Experts)
	rule.CorrectionBias, rule.Groups, rule.Banned, rule.MinShare = nil, router.Groups{}, nil, 0
	return rule
}

// sparseMixer has a jitter that takes in some of the other experts, and leaves out the rest.
func (r *rig) sparseMixer(rule router.Router) router.Router {
	rule.Score, rule.Normalize, rule.Epsilon = router.Logit, router.SparseMixer, 0.3
	return rule
}

// anyVariations gives a drawn layer up to three features that it can have together.
func (r *rig) anyVariations(m model, t experts.Type) model {
	identity := slices.ContainsFunc(m.banks, func(b bank) bool { return b.identity > 0 })
	names := []string{
		oneOf(r, "router_input", "router_norm", "expert_scales", "token_routing", "sparsemixer", "sigmoid_shares", "logit_cap"),
		oneOf(r, "latent", "input_norm", "output_norm", "low_rank", "columns", map[bool]string{true: "low_rank_in_part", false: "expert_norms"}[identity]),
		oneOf(r, "ungated_relu2", "ungated_shared", "shared_activation", oneOf(r, gatedActivations...).name),
	}
	r.rng.Shuffle(len(names), func(i, j int) { names[i], names[j] = names[j], names[i] })
	m.invariant = false // a GPU has it only in its fused form
	return r.vary(m, t, names[:1+r.rng.IntN(len(names))]...)
}
