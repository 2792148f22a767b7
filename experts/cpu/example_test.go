package cpu_test

import (
	"fmt"
	"log"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/experts/cpu"
)

// The CPU computes straight into a Go slice. The row of a skipped slot becomes zero.
func ExampleOpen() {
	dev := must(cpu.Open(cpu.Options{Threads: 2}))
	w := must(dev.LoadWeights([]experts.Matrix{{Weights: must(experts.Wrap([]float32{1, 2, 3, 4}, 2, 2))}}))
	x, ids, y := must(experts.Wrap([]float32{1, 1}, 1, 1, 2)), must(experts.Wrap([]int32{0, -1}, 1, 2)), []float32{9, 9, 9, 9}
	err := must(dev.NewStream()).MulMatID(must(experts.Wrap(y, 1, 2, 2)), w, x, ids)
	fmt.Println(y, err)
	// Output: [3 7 0 0] <nil>
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
