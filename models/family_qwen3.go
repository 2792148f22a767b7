package models

import (
	"slices"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/router"
)

func init() {
	add(Family{
		Name:    "qwen3_moe",
		Aliases: []string{"Qwen3MoeForCausalLM"},
		Layers:  qwenLayers,
		Layer:   func(b *Block) experts.Spec { return qwenLayer(b, "moe_intermediate_size") },
		gguf:    &ggufRule{architecture: "qwen3moe", router: router.Router{Normalize: router.SumPlus}},
	})
}

func qwenLayers(c *Config) []int {
	dense, step := Setting[[]int](c, "mlp_only_layers", nil), c.count("decoder_sparse_step", 1, 1)
	return c.LayersWhere(func(layer int) bool { return !slices.Contains(dense, layer) && (layer+1)%step == 0 })
}

func qwenLayer(b *Block, widthKey string) experts.Spec {
	r := b.router("gate.weight")
	if Setting(b.Config, "norm_topk_prob", false) {
		r.Normalize = router.SumPlus
	}
	return oneBank(r, b.Experts(r.Experts, b.Size(widthKey)))
}
