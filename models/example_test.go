package models_test

import (
	"fmt"
	"log"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/models"
	"github.com/moe/moe/router"
)

func init() {
	err := models.Register(models.Family{Name: "dots1", Layers: dotsLayers, Layer: dotsLayer})
	if err != nil {
		log.Fatal(err)
	}
}

func dotsLayers(c *models.Config) []int {
	dense := models.Setting(c, "first_k_dense_replace", 0)
	return c.LayersWhere(func(layer int) bool { return layer >= dense })
}

func dotsLayer(b *models.Block) experts.Spec {
	if scoring := models.Setting(b.Config, "scoring_func", "sigmoid"); scoring != "sigmoid" {
		b.Failf("scoring_func is %q, want sigmoid", scoring)
	}
	count, width := b.Size("n_routed_experts"), b.Size("moe_intermediate_size")
	r := router.Router{
		Experts:        count,
		TopK:           b.Size("num_experts_per_tok"),
		Weights:        b.Floats("gate.weight", count, b.Hidden()),
		CorrectionBias: b.Floats("gate.e_score_correction_bias", count),
		Score:          router.Sigmoid,
		Groups: router.Groups{
			Count: models.Setting(b.Config, "n_group", 1),
			Keep:  models.Setting(b.Config, "topk_group", 1),
			Top:   2,
		},
		Scale: models.Setting[float32](b.Config, "routed_scaling_factor", 1),
	}
	if models.Setting(b.Config, "norm_topk_prob", false) {
		r.Normalize, r.Epsilon = router.SumPlus, 1e-20
	}
	return experts.Spec{
		Routers: []router.Router{r},
		Banks:   []experts.Bank{{Name: "experts", Experts: b.Experts(count, width)}},
		Shared:  b.Expert("shared_experts.", models.Setting(b.Config, "n_shared_experts", 0)*width),
	}
}

func ExampleRegister() {
	model, err := models.Open("testdata/dots1", models.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer model.Close()
	spec, err := model.Layer(1)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(model.Family(), model.Layers(), spec.Banks[0].Len(), spec.Shared.Down.Weights)
	// Output: dots1 [1 2 3] 8 bf16[24 32]
}
