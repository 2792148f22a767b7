package models

import (
	"github.com/moe/moe/experts"
	"github.com/moe/moe/router"
)

func init() {
	add(Family{
		Name:    "mixtral",
		Aliases: []string{"MixtralForCausalLM"},
		Blocks:  []string{"block_sparse_moe", "mlp"},
		Layer: func(b *Block) experts.Spec {
			r := b.router("gate.weight")
			r.Normalize = router.SumPlus
			return oneBank(r, b.bank(layout{count: r.Experts, width: b.Size("intermediate_size"), names: projections{"w1", "w3", "w2"}}))
		},
		gguf: &ggufRule{architecture: "llama", router: router.Router{Normalize: router.SumPlus}},
	})
}
