package models

import (
	"github.com/moe/moe/experts"
	"github.com/moe/moe/router"
)

func init() {
	activation := experts.Activation{Alpha: 1.702, Limit: 7, Offset: 1}
	add(Family{
		Name:    "gpt_oss",
		Aliases: []string{"GptOssForCausalLM"},
		Layer: func(b *Block) experts.Spec {
			expect(b.Config, "swiglu_limit", activation.Limit)
			r := b.router("router.weight")
			r.Score, r.Normalize, r.LogitBias = router.Logit, router.SoftmaxOfChosen, b.Floats("router.bias", r.Experts)
			spec := oneBank(r, b.bank(layout{
				count: r.Experts, width: b.Size("intermediate_size"), orientation: inputMajor, interleaved: true, biased: true,
			}))
			spec.Activation = activation
			return spec
		},
		gguf: &ggufRule{
			architecture: "gpt-oss", biased: true, activation: activation,
			router: router.Router{Score: router.Logit, Normalize: router.SoftmaxOfChosen},
		},
	})
}
