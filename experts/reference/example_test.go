package reference_test

import (
	"errors"
	"fmt"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/experts/reference"
)

// Summed in float32, 1e8 + 1 - 1e8 would be 0.
func ExampleOpen() {
	dev, sum := reference.Open(), []float32{0}
	terms, termsErr := experts.Wrap([]float32{1e8, 1, -1e8}, 1, 3)
	ones, onesErr := experts.Wrap([]float32{1, 1, 1}, 1, 1, 3)
	ids, idsErr := experts.Wrap([]int32{0}, 1, 1)
	dst, dstErr := experts.Wrap(sum, 1, 1, 1)
	w, loadErr := dev.LoadWeights([]experts.Matrix{{Weights: terms}})
	s, streamErr := dev.NewStream()
	err := errors.Join(termsErr, onesErr, idsErr, dstErr, loadErr, streamErr, s.MulMatID(dst, w, ones, ids))
	fmt.Println(sum, err)
	// Output: [1] <nil>
}
