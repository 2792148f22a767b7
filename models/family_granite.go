package models

import (
	"github.com/moe/moe/experts"
	"github.com/moe/moe/router"
)

func init() {
	add(Family{
		Name:    "granitemoe",
		Aliases: []string{"GraniteMoeForCausalLM"},
		Blocks:  []string{"block_sparse_moe"},
		Layer: func(b *Block) experts.Spec {
			r := b.router(b.either("router.layer.weight", "router.weight"))
			r.Score, r.Normalize = router.Logit, router.SoftmaxOfChosen
			l := layout{count: r.Experts, width: b.Size("intermediate_size")}
			if b.Has("input_linear.") || b.Has("output_linear.") {
				l.gateUp, l.down = "input_linear.weight", "output_linear.weight"
			}
			return oneBank(r, b.bank(l))
		},
		gguf: &ggufRule{architecture: "granitemoe", router: router.Router{Score: router.Logit, Normalize: router.SoftmaxOfChosen}},
	})
}
