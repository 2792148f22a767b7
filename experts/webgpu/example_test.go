package webgpu_test

import (
	"fmt"
	"log"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/experts/reference"
	"github.com/moe/moe/experts/webgpu"
)

// The row of a skipped slot becomes zero. The same calls run on any device, so this falls back to another one.
func ExampleOpen() {
	dev, err := webgpu.Open(webgpu.Options{})
	if err != nil {
		log.Print(err)
		dev = reference.Open()
	}
	defer dev.Close()
	stream := must(dev.NewStream())
	w := must(dev.LoadWeights([]experts.Matrix{{Weights: must(experts.Wrap([]float32{1, 2, 3, 4}, 2, 2))}}))
	x := must(stream.Upload(must(experts.Wrap([]float32{1, 1}, 1, 1, 2))))
	ids := must(stream.Upload(must(experts.Wrap([]int32{0, -1}, 1, 2))))
	y := must(dev.Alloc(experts.F32, 1, 2, 2))
	err = stream.MulMatID(y, w, x, ids)
	fmt.Println(must(must(stream.Download(y)).Float32s()), err)
	// Output: [3 7 0 0] <nil>
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
