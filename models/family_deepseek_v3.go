package models

import (
	"github.com/moe/moe/experts"
	"github.com/moe/moe/router"
)

const deepseekEpsilon = 1e-20

func init() {
	add(Family{
		Name:    "deepseek_v3",
		Aliases: []string{"DeepseekV3ForCausalLM"},
		Layers:  deepseekLayers(3),
		Layer:   deepseekV3Layer(8, 4, 2.5),
		gguf:    deepseekV3Rule("deepseek2"),
	})
}

// deepseekV3Layer takes the defaults of n_group, topk_group and routed_scaling_factor.
func deepseekV3Layer(groups, kept int, scale float32) func(*Block) experts.Spec {
	return func(b *Block) experts.Spec {
		expect(b.Config, "scoring_func", "sigmoid")
		b.refuseNull("norm_topk_prob")
		if groups > 1 {
			b.refuseNull("n_group", "topk_group")
		}
		r := b.router("gate.weight")
		r.Score, r.CorrectionBias = router.Sigmoid, b.Floats("gate.e_score_correction_bias", r.Experts)
		r.Groups = b.groups(r, router.Groups{Count: b.count("n_group", groups, 1), Keep: b.count("topk_group", kept, 1), Top: 2})
		r.Scale = b.scale("routed_scaling_factor", scale)
		if Setting(b.Config, "norm_topk_prob", true) {
			r.Normalize, r.Epsilon = router.SumPlus, deepseekEpsilon
		}
		return deepseekLayer(b, r, 1)
	}
}

func deepseekV3Rule(architecture string) *ggufRule {
	return &ggufRule{
		architecture: architecture, groupTop: 2, corrected: true, shared: countedShared,
		router: router.Router{Score: router.Sigmoid, Normalize: router.SumPlus, Epsilon: deepseekEpsilon},
	}
}
