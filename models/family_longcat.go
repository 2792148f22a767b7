package models

import (
	"github.com/moe/moe/experts"
	"github.com/moe/moe/router"
)

func init() {
	add(Family{
		Name: "longcat_flash",
		Aliases: []string{
			"longcat_flash_ngram",
			"LongcatFlashForCausalLM", "LongcatFlashNgramForCausalLM", "LongcatFlashOmniForCausalLM", "LongcatCausalLM",
		},
		// num_hidden_layers counts the two attention blocks of each layer.
		Layers: func(c *Config) []int { return where(c.atMost(maxLayers, "num_layers"), func(int) bool { return true }) },
		Layer: func(b *Block) experts.Spec {
			expect(b.Config, "norm_topk_prob", false)
			expect(b.Config, "router_bias", false)
			expect(b.Config, "zero_expert_type", "identity")
			count, identity := b.expertCount(), 0
			if !b.null("zero_expert_num") {
				identity = b.count("zero_expert_num", 256, 0)
			}
			r := b.routerOf("router.classifier.weight", count+identity, b.topK())
			r.CorrectionBias, r.Scale = b.Floats("router.e_score_correction_bias", r.Experts), b.scale("routed_scaling_factor", 6)
			width := b.Size("expert_ffn_hidden_size", "moe_intermediate_size")
			spec := oneBank(r, b.bank(layout{count: count, width: width, spare: min(identity, router.MaxExperts)}))
			if identity > 0 {
				spec.Banks = append(spec.Banks, experts.Bank{Name: "identity", Identity: identity})
			}
			return spec
		},
	})
}
