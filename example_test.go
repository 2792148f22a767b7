package moe_test

import (
	"context"
	"fmt"
	"log"
	"slices"

	"github.com/moe/moe"
	"github.com/moe/moe/experts"
	"github.com/moe/moe/router"
)

// Run one text token and two vision tokens through a checkpoint's first MoE layer.
func ExampleOpen() {
	layer := must(moe.Open(nil, "testdata/models/ernie4_5_vl_moe", moe.FirstLayer))
	x := slices.Repeat([]float32{0.5}, 3*layer.Hidden())
	result := must(layer.Run(context.Background(), moe.Input{X: x, Types: []int32{0, 1, 1}}))
	fmt.Println(result.Banks, result.Skipped, layer.Close())
	// Output: [{text 2} {vision 4}] 0 <nil>
}

// Two big experts and two small ones behind one router. The token goes to one of each.
func ExampleNew() {
	big := must(experts.StackedBank("big", filled(2, 8, 2), filled(2, 8, 2), filled(2, 2, 8)))
	small := must(experts.StackedBank("small", filled(2, 4, 2), filled(2, 4, 2), filled(2, 2, 4)))
	rule := router.Router{Experts: 4, TopK: 2, Weights: []float32{1, 0, 0, 0, 0, 0, 0, 1}, Normalize: router.SumAtLeast}
	layer := must(moe.New(nil, experts.Spec{Hidden: 2, Routers: []router.Router{rule}, Banks: []experts.Bank{big, small}}))
	result := must(layer.Run(context.Background(), moe.Input{X: []float32{1, 1}}))
	fmt.Printf("%v %v %.3f %v\n", result.IDs, result.Banks, result.Y, layer.Close())
	// Output: [0 3] [{big 1} {small 1}] [2.193 2.193] <nil>
}

// filled returns bf16 weights that are all 0.5.
func filled(count, rows, cols int) experts.Buffer {
	return must(experts.Encode(experts.BF16, slices.Repeat([]float32{0.5}, count*rows*cols), count, rows, cols))
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
