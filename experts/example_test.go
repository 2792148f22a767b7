package experts_test

import (
	"fmt"
	"log"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/experts/cpu"
	"github.com/moe/moe/mask"
	"github.com/moe/moe/router"
)

// A layer of your own from the composed operations. Id 0 is a gated unit whose gate, up and down
// are all one matrix, and id 1 is an identity expert.
func Example() {
	const tokens, slots, hidden = 1, 2, 2
	dev := must(cpu.Open(cpu.Options{}))
	s := must(dev.NewStream())
	routers := must(dev.LoadRouters(router.Router{Experts: 2, TopK: slots, Weights: []float32{1, 0, 0, 0.5}}))
	w := must(dev.LoadWeights([]experts.Matrix{{Weights: must(experts.Wrap([]float32{2, 0, 0, 2}, hidden, hidden))}}))

	x, y := must(s.Upload(must(experts.Wrap([]float32{5, 10}, tokens, hidden)))), must(dev.Alloc(experts.F32, tokens, hidden))
	ids, local := must(dev.Alloc(experts.I32, tokens, slots)), must(dev.Alloc(experts.I32, tokens, slots))
	weights, input := must(dev.Alloc(experts.F32, tokens, slots)), must(x.Reshape(tokens, 1, hidden))
	a, b := must(dev.Alloc(experts.F32, tokens, slots, hidden)), must(dev.Alloc(experts.F32, tokens, slots, hidden))

	check(s.Route(routers, experts.Batch{Input: x, IDs: ids, Weights: weights}))

	check(s.Mask(local, ids, experts.Mask{Experts: 2, Range: &mask.Range{Lo: 0, Hi: 1}}))
	check(s.MulMatID(a, w, input, local))
	check(s.MulMatID(b, w, input, local))
	check(s.Activate(a, experts.Gated{Gate: a, Up: b}))
	check(s.MulMatID(b, w, a, local))
	check(s.Combine(y, experts.Sum{Rows: b, IDs: local, Weights: weights}))

	check(s.Mask(local, ids, experts.Mask{Experts: 2, Range: &mask.Range{Lo: 1, Hi: 2}}))
	check(s.Combine(y, experts.Sum{Rows: input, IDs: local, Weights: weights, Accumulate: true}))

	must(s.Sync())
	fmt.Printf("%.1f\n", must(must(s.Download(y)).Float32s()))
	check(dev.Close())
	// Output: [102.5 405.0]
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}
