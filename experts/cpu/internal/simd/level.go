// Package simd multiplies panels of weights by rows of input, on one thread, with the processor's vector instructions.
//
// Weights are read where they lie. Floating-point ones meet float32 input. So do those of FP8. Other quantized ones meet
// input that is rounded to integers under one scale for each row: of 16 bits, or on AVX2 of 8 bits with a multiplier for every four.
// Weights that no kernel takes are decoded to float32 a panel at a time.
// The bits of a result depend on its own row of weights, its own row of input and the level alone.
package simd

//go:generate go run -C generate .

import (
	"maps"

	"github.com/moe/moe/experts"
)

// Level is a set of instructions.
type Level struct {
	Name    string
	kernels kernels
	// decoded multiplies weights that have been decoded.
	decoded *kernel
	unit    *matrixUnit // if set, it multiplies BF16 weights whose rows are whole steps
	rowwise bool        // it has the functions on a span
	// streams leaves a single pass over a panel to the processor's own prefetcher, with the rows of each tile far
	// apart so that they form long streams. That reads 1.6 times as fast on Zen 2, and an eighth slower on Emerald Rapids.
	streams bool
}

// Levels lists what the processor can run, the fastest first. The last is plain Go.
var Levels = append(vectorLevels(), &Level{Name: "go", decoded: &kernel{layout: floats, step: 4, byTokens: []routine{{plainF32, 1}}}})

// vectorLevel takes each type's kernel from the last set that has one.
func vectorLevel(name string, sets ...kernels) *Level {
	l := &Level{Name: name, kernels: kernels{}, rowwise: true}
	for _, set := range sets {
		maps.Copy(l.kernels, set)
	}
	l.decoded = l.kernels[experts.F32]
	return l
}
