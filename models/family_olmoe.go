package models

import (
	"github.com/moe/moe/experts"
)

func init() {
	add(Family{
		Name:    "olmoe",
		Aliases: []string{"OlmoeForCausalLM"},
		Layer:   func(b *Block) experts.Spec { return qwenLayer(b, "intermediate_size") },
		gguf:    &ggufRule{architecture: "olmoe"},
	})
}
