package models

import (
	"fmt"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/router"
)

func init() {
	add(Family{
		Name:    "deepseek_v2",
		Aliases: []string{"DeepseekV2ForCausalLM"},
		Layers:  deepseekLayers(0),
		Layer: func(b *Block) experts.Spec {
			expect(b.Config, "scoring_func", "softmax")
			expect(b.Config, "norm_topk_prob", false)
			expect(b.Config, "topk_method", "greedy", "group_limited_greedy")
			r := b.router("gate.weight")
			r.Scale = b.scale("routed_scaling_factor", 1)
			if Setting(b.Config, "topk_method", "greedy") != "greedy" {
				r.Groups = b.groups(r, router.Groups{Count: b.Size("n_group"), Keep: b.Size("topk_group"), Top: 1})
			}
			return deepseekLayer(b, r, 2)
		},
		gguf: &ggufRule{architecture: "deepseek2", groupTop: 1, neverNorm: true, shared: countedShared},
	})
}

func deepseekLayers(dense int) func(*Config) []int {
	return func(c *Config) []int {
		expect(c, "moe_layer_freq", 1)
		first := c.count("first_k_dense_replace", dense, 0)
		return c.LayersWhere(func(layer int) bool { return layer >= first })
	}
}

func deepseekLayer(b *Block, r router.Router, sharedByDefault int) experts.Spec {
	const key = "n_shared_experts"
	width := b.Size("moe_intermediate_size")
	spec := oneBank(r, b.Experts(r.Experts, width))
	if b.has(key) || b.null(key) {
		spec.Shared = b.shared(key, width)
	} else {
		spec.Shared = b.Expert("shared_experts.", sharedByDefault*width)
	}
	return spec
}

// groups checks a router's groups, and returns none if all of them are kept.
func (b *Block) groups(r router.Router, g router.Groups) router.Groups {
	switch {
	case g.Count == 1 && g.Keep <= 1, g.Count == g.Keep:
		return router.Groups{}
	case r.Experts%g.Count != 0 || g.Keep > g.Count || g.Keep*(r.Experts/g.Count) < r.TopK:
		b.fail(fmt.Errorf("%d experts cannot be chosen from %d of %d equal groups of %d, by %s", r.TopK, g.Keep, g.Count, r.Experts, b.sizesRead()))
	}
	return g
}
