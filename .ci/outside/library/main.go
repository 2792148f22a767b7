// Command library is the program of docs/embedding.md, which CI builds in a module of its own.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"slices"

	"github.com/moe/moe"
)

func main() {
	layer, err := moe.Open(nil, os.Args[1], moe.FirstLayer) // nil stands for the CPU
	if err != nil {
		log.Fatal(err)
	}
	defer layer.Close()
	x := slices.Repeat([]float32{0.5}, 3*layer.Hidden()) // three tokens, one after the other
	result, err := layer.Run(context.Background(), moe.Input{X: x, Types: []int32{0, 1, 1}})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(result.Banks, result.IDs, result.Y[:4])
}
