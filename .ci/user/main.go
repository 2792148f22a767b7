// Command user stands for a program in another module. It runs the ERNIE-4.5-VL fixture that it is given.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"slices"

	"github.com/moe/moe"
	"github.com/moe/moe/cuda"
	"github.com/moe/moe/experts"
)

func main() {
	var dev *experts.Device
	if gpu, err := cuda.Open(cuda.Options{}); err == nil {
		defer gpu.Close()
		dev = gpu.Device
	}
	layer, err := moe.Open(dev, os.Args[1], moe.FirstLayer)
	if err != nil {
		log.Fatal(err)
	}
	defer layer.Close()
	x := slices.Repeat([]float32{0.5}, 3*layer.Hidden())
	result, err := layer.Run(context.Background(), moe.Input{X: x, Types: []int32{0, 1, 1}})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(layer.Device(), result.Banks, result.Y[:4])
	if want := []moe.BankUse{{Name: "text", Slots: 2}, {Name: "vision", Slots: 4}}; !slices.Equal(result.Banks, want) {
		log.Fatalf("the banks should have served %v", want)
	}
}
