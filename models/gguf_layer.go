package models

import (
	"github.com/moe/moe/experts"
	"github.com/moe/moe/router"
)

// ggufRule is what a GGUF file leaves to its architecture. Tensors and keys have the same names in all of them.
type ggufRule struct {
	architecture string
	// router has the score, and the normalisation that holds unless expert_weights_norm says otherwise.
	router      router.Router
	groupTop    int  // how many of a group's experts rank it; 0 if there are no groups
	neverNorm   bool // expert_weights_norm is refused
	corrected   bool // there is a correction bias
	biased      bool // the router and the experts have biases
	shared      sharing
	activation  experts.Activation
	weightInput bool
}

type sharing uint8

const (
	notShared     sharing = iota
	countedShared         // by expert_shared_count
	alwaysShared
	gatedShared
)

func (g *ggufRule) key(name string) string { return g.architecture + "." + name }

// gating returns the value of expert_gating_func that agrees with the rule.
func (g *ggufRule) gating() int {
	if g.router.Score == router.Sigmoid || g.router.Normalize == router.SigmoidOfChosen {
		return 2
	}
	return 1
}

func (g *ggufRule) layers(c *Config) []int {
	if Setting(c, g.key("expert_count"), 0) == 0 {
		c.Failf("%s is missing or 0: the model is dense", g.key("expert_count"))
	}
	count := c.atMost(maxLayers, g.key("block_count")) - c.count(g.key("nextn_predict_layers"), 0, 0)
	dense, step := c.count(g.key("leading_dense_block_count"), 0, 0), c.count(g.key("interleave_moe_layer_step"), 1, 1)
	return where(count, func(layer int) bool { return layer >= dense && (layer+1)%step == 0 })
}

func (g *ggufRule) layer(b *Block) experts.Spec {
	r := g.route(b)
	spec := oneBank(r, g.bank(b, r.Experts))
	spec.Activation, spec.WeightInput = g.activation, g.weightInput
	if g.hasShared(b) {
		shared := b.expert(projections{"ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp"}, b.dim("ffn_gate_shexp.weight", 0))
		spec.Shared = &shared
	}
	if g.shared == gatedShared {
		spec.SharedGate = b.Floats("ffn_gate_inp_shexp.weight", b.hidden)
	}
	return spec
}

func (g *ggufRule) route(b *Block) router.Router {
	r := b.routerOf("ffn_gate_inp.weight",
		b.atMost(router.MaxExperts, g.key("expert_count")), b.atMost(router.MaxTopK, g.key("expert_used_count")))
	r.Score, r.Normalize, r.Epsilon = g.router.Score, g.router.Normalize, g.router.Epsilon
	r.Scale = Setting[float32](b.Config, g.key("expert_weights_scale"), 0)
	if g.corrected {
		r.CorrectionBias = b.Floats("exp_probs_b.bias", r.Experts)
	}
	if g.biased {
		r.LogitBias = b.Floats("ffn_gate_inp.bias", r.Experts)
	}
	if g.groupTop > 0 {
		groups := max(b.count(g.key("expert_group_count"), 1, 0), 1)
		r.Groups = b.groups(r, router.Groups{Count: groups, Keep: b.count(g.key("expert_group_used_count"), 1, 0), Top: g.groupTop})
	}
	switch key := g.key("expert_weights_norm"); {
	case g.neverNorm:
		expect(b.Config, key, false)
	case r.Score == router.Logit || !b.has(key):
	case !Setting(b.Config, key, false):
		r.Normalize = router.Unnormalized
	case r.Normalize == router.Unnormalized:
		r.Normalize = router.SumPlus
	}
	return r
}

func (g *ggufRule) bank(b *Block, count int) []experts.Expert {
	const gate, gateUp, down = "ffn_gate_exps", "ffn_gate_up_exps", "ffn_down_exps"
	l := layout{count: count, width: b.dim(down+".weight", 2), biased: g.biased, gateUp: gateUp + ".weight", down: down + ".weight"}
	if b.oneOf(gate, gateUp) == gateUp {
		return b.fused(l)
	}
	return b.stacked(projections{gate, "ffn_up_exps", down}, l)
}

func (g *ggufRule) hasShared(b *Block) bool {
	switch key := g.key("expert_shared_count"); {
	case g.shared != countedShared:
		return g.shared != notShared
	case b.has(key):
		return b.count(key, 0, 0) > 0
	}
	// With a part absent, not finding the tensors proves nothing, so they are demanded.
	return b.Has("ffn_gate_shexp") || b.Has("ffn_up_shexp") || b.Has("ffn_down_shexp") || len(b.store.gaps) > 0
}
