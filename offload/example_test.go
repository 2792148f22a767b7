package offload_test

import (
	"context"
	"fmt"
	"log"

	"github.com/moe/moe"
	"github.com/moe/moe/experts"
	"github.com/moe/moe/experts/cpu"
	"github.com/moe/moe/models"
	"github.com/moe/moe/offload"
)

// With a device from package cuda, the same code keeps as many experts on the GPU as it has room for.
func Example() {
	dev, err := cpu.Open(cpu.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer dev.Close()
	model, err := models.Open("../testdata/models/qwen3_moe", models.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer model.Close()
	spec, err := model.Layer(model.First())
	if err != nil {
		log.Fatal(err)
	}

	cache, err := offload.New(dev, []experts.Spec{spec}, offload.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer cache.Close()
	for _, layer := range cache.Layers() {
		if _, err := layer.Run(context.Background(), moe.Input{X: make([]float32, layer.Hidden())}); err != nil {
			log.Fatal(err)
		}
	}
	fit, all := cache.Room()
	fmt.Printf("%d of %d experts fit, and the hit rate is %.0f%%\n", fit, all, 100*cache.Stats().HitRate())
	// Output: 12 of 12 experts fit, and the hit rate is 100%
}
