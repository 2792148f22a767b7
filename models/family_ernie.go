package models

import (
	"github.com/moe/moe/experts"
	"github.com/moe/moe/router"
)

const ernieEpsilon = 1e-12

func init() {
	add(Family{
		Name:    "ernie4_5_moe",
		Aliases: []string{"Ernie4_5_MoeForCausalLM"},
		Layers: func(c *Config) []int {
			return ernieLayers(c, Setting(c, "moe_layer_start_index", 1), Setting(c, "moe_layer_end_index", -1))
		},
		Layer: func(b *Block) experts.Spec {
			r, width := b.router("gate.weight"), b.Size("moe_intermediate_size")
			bias := b.Floats(b.either(ernieBias, "gate."+ernieBias), r.Experts)
			spec := oneBank(ernieRouter(b, r, bias), b.Experts(r.Experts, width))
			spec.Shared = b.shared("moe_num_shared_experts", width)
			return spec
		},
		gguf: &ggufRule{
			architecture: "ernie4_5-moe", corrected: true, shared: countedShared,
			router: router.Router{Normalize: router.SumAtLeast, Epsilon: ernieEpsilon},
		},
	})
}

const ernieBias = "moe_statics.e_score_correction_bias"

func ernieLayers(c *Config, first, last int) []int {
	step := c.count("moe_layer_interval", 1, 1)
	return c.LayersWhere(func(layer int) bool { return layer >= first && (last == -1 || layer <= last) && (layer+1)%step == 0 })
}

func ernieRouter(b *Block, r router.Router, bias []float32) router.Router {
	expect(b.Config, "moe_gate_act", "softmax")
	expect(b.Config, "moe_norm_gate_logits", true)
	expect(b.Config, "use_bias", false)
	r.CorrectionBias, r.Normalize, r.Epsilon = bias, router.SumAtLeast, Setting[float32](b.Config, "moe_norm_min", ernieEpsilon)
	return r
}
