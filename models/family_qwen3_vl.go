package models

import (
	"github.com/moe/moe/experts"
	"github.com/moe/moe/router"
)

func init() {
	add(Family{
		Name:    "qwen3_vl_moe",
		Aliases: []string{"qwen3_vl_moe_text", "Qwen3VLMoeForConditionalGeneration"},
		Layers:  qwenLayers,
		Layer: func(b *Block) experts.Spec {
			expect(b.Config, "norm_topk_prob", true)
			r := b.router("gate.weight")
			r.Normalize = router.SumPlus
			// The published tensors are input-major, and those that transformers 5 saves are not.
			return oneBank(r, b.bank(layout{count: r.Experts, width: b.Size("moe_intermediate_size"), orientation: eitherMajor}))
		},
		gguf: &ggufRule{architecture: "qwen3vlmoe", router: router.Router{Normalize: router.SumPlus}},
	})
}
