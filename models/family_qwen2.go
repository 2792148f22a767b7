package models

import (
	"github.com/moe/moe/experts"
)

func init() {
	add(Family{
		Name:    "qwen2_moe",
		Aliases: []string{"Qwen2MoeForCausalLM"},
		Layers:  qwenLayers,
		Layer: func(b *Block) experts.Spec {
			spec := qwenLayer(b, "moe_intermediate_size")
			spec.Shared = b.Expert("shared_expert.", b.count("shared_expert_intermediate_size", 5632, 0))
			if spec.Shared != nil {
				spec.SharedGate = b.Floats("shared_expert_gate.weight", b.hidden)
			} else {
				b.ignore("shared_expert_gate.weight")
			}
			return spec
		},
		gguf: &ggufRule{architecture: "qwen2moe", shared: gatedShared},
	})
}
