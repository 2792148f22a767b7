package router_test

import (
	"fmt"
	"log"

	"gonum.org/v1/gonum/mat"

	"github.com/moe/moe/router"
)

func Example() {
	r := router.Router{Experts: 3, TopK: 2, Weights: []float32{1, 0, 0, 1, -1, -1}, Normalize: router.SumAtLeast}
	ids, weights, err := r.Route(mat.NewDense(2, 2, []float64{1, 2, -1, 0}))
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%s\n%v\n%.3f\n", r.Describe(), ids, mat.Formatted(weights))
	// Output:
	// score 3 experts by the softmax of their logits; choose the top 2 by score; weight them by their scores over their sum
	// [1 0 2 1]
	// ⎡0.731  0.269⎤
	// ⎣0.731  0.269⎦
}
