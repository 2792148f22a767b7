package models

import (
	"slices"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/router"
)

func init() {
	add(Family{
		Name:    "llama4",
		Aliases: []string{"llama4_text", "Llama4ForConditionalGeneration", "Llama4ForCausalLM"},
		Blocks:  []string{"feed_forward"},
		Layers: func(c *Config) []int {
			if listed := Setting[[]int](c, "moe_layers", nil); listed != nil {
				return c.LayersWhere(func(layer int) bool { return slices.Contains(listed, layer) })
			}
			step := c.count("interleave_moe_layer_step", 1, 1)
			return c.LayersWhere(func(layer int) bool { return (layer+1)%step == 0 })
		},
		Layer: func(b *Block) experts.Spec {
			r, width := b.router("router.weight"), b.Size("intermediate_size")
			r.Score, r.Normalize = router.Logit, router.SigmoidOfChosen
			spec := oneBank(r, b.bank(layout{count: r.Experts, width: width, orientation: inputMajor}))
			spec.Shared, spec.WeightInput = b.Expert("shared_expert.", width), true
			return spec
		},
		gguf: &ggufRule{
			architecture: "llama4", shared: alwaysShared, weightInput: true,
			router: router.Router{Score: router.Logit, Normalize: router.SigmoidOfChosen},
		},
	})
}
