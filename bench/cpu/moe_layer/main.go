// Command moe_layer is our side of versus_peers.py, which describes what it reads and prints. It makes a random layer,
// writes it to a folder for the peers, and then times it on the CPU device.
//
//	moe_layer FOLDER THREADS COPIES HIDDEN WIDTH EXPERTS TOPK TYPE [LEVEL]
package main

import (
	"context"
	"fmt"
	"log"
	"math"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/moe/moe"
	"github.com/moe/moe/experts"
	"github.com/moe/moe/experts/cpu"
	"github.com/moe/moe/internal/synthetic"
	"github.com/moe/moe/router"
)

const (
	// sampleRows are repeated to fill a projection. The peers repack rows in sixteens, and seven of those divide no expert.
	sampleRows = 7 * 16
	// inputTokens is how many tokens the calls take their batches from.
	inputTokens = 2048
)

func main() {
	log.SetFlags(0)
	if len(os.Args) < 9 {
		log.Fatal("usage: moe_layer FOLDER THREADS COPIES HIDDEN WIDTH EXPERTS TOPK TYPE [LEVEL]")
	}
	number := func(i int) int { return must(strconv.Atoi(os.Args[i])) }
	threads, copies, hidden, width, count, topK := number(2), number(3), number(4), number(5), number(6), number(7)
	typ := must(experts.ParseType(os.Args[8]))
	device := must(cpu.Open(cpu.Options{Threads: threads, Level: strings.Join(os.Args[9:], "")}))

	input := shared("input", must(synthetic.Gaussian(1, 1, experts.F32, inputTokens, hidden)))
	logits := shared("router", must(synthetic.Gaussian(2, 1/math.Sqrt(float64(hidden)), experts.F32, count, hidden)))
	rule := router.Router{Experts: count, TopK: topK, Weights: must(logits.Float32s()), Normalize: router.SumAtLeast}
	gate, up, down := sample("gate", 3, typ, hidden), sample("up", 4, typ, hidden), sample("down", 5, typ, width)
	var layers []*moe.Layer
	for range copies {
		bank := experts.Bank{Name: "routed"}
		gates, ups, downs := repeated(gate, count, width), repeated(up, count, width), repeated(down, count, hidden)
		for i := range count {
			bank.Experts = append(bank.Experts, experts.Expert{Gate: gates[i], Up: ups[i], Down: downs[i]})
		}
		layers = append(layers, must(moe.New(device, experts.Spec{Hidden: hidden, Routers: []router.Router{rule}, Banks: []experts.Bank{bank}})))
	}
	stream, outputs := must(device.NewStream()), must(device.Alloc(experts.F32, inputTokens, hidden))
	clear(must(outputs.Bytes())) // touches its pages
	runtime.GC()
	fmt.Println("ready")

	for {
		var tokens, first, calls int
		if _, err := fmt.Scanln(&tokens, &first, &calls); err != nil {
			return
		}
		output, start := must(outputs.Slice(0, 0, tokens)), time.Now()
		for call := first; call < first+calls; call++ {
			at := call % (inputTokens / tokens) * tokens
			batch := experts.Batch{Input: must(input.Slice(0, at, at+tokens)), Output: output}
			check(layers[call%copies].Forward(context.Background(), stream, batch))
		}
		must(stream.Sync())
		micros := time.Since(start).Seconds() * 1e6 / float64(calls)
		fmt.Println(micros, strings.Trim(fmt.Sprint(must(must(output.Slice(0, tokens-1, tokens)).Float32s())), "[]"))
	}
}

// shared writes a buffer to the folder, and returns it.
func shared(name string, b experts.Buffer) experts.Buffer {
	check(os.WriteFile(filepath.Join(os.Args[1], name), must(b.Bytes()), 0o600))
	return b
}

// sample returns the random rows that a projection repeats.
func sample(name string, seed uint64, typ experts.Type, cols int) experts.Buffer {
	deviation := 1 / math.Sqrt(float64(cols))
	if typ == experts.Q8_0 { // random codes would include -128, which no quantizer writes and ik_llama.cpp's AVX-512 kernels get wrong
		return shared(name, must(synthetic.Gaussian(seed, deviation, typ, sampleRows, cols)))
	}
	return shared(name, must(synthetic.Matrix(seed, deviation, typ, sampleRows, cols)).Weights)
}

// repeated fills so many matrices of so many rows with the rows of a sample. If the type keeps scales beside its weights,
// which none of the peers' does, each matrix has its own copy of them, so that they too come from memory.
func repeated(sample experts.Buffer, count, rows int) (matrices []experts.Matrix) {
	typ, cols, from := sample.Type(), sample.Dim(1), must(sample.Bytes())
	data := make([]byte, typ.Bytes(count*rows*cols))
	var filling sync.WaitGroup
	for at := 0; at < len(data); at += len(from) {
		filling.Go(func() { copy(data[at:], from) })
	}
	filling.Wait()
	var scaled experts.Matrix
	if !must(synthetic.Matrix(6, 1, typ, 1, cols)).Scales.IsZero() {
		scaled = must(synthetic.Matrix(6, 1/math.Sqrt(float64(cols)), typ, rows, cols))
	}
	for each := range slices.Chunk(data, len(data)/count) {
		weights := must(experts.WrapBytes(typ, each, rows, cols))
		matrices = append(matrices, experts.Matrix{Weights: weights, Scales: clone(scaled.Scales), Offsets: clone(scaled.Offsets), Block: scaled.Block})
	}
	return matrices
}

func clone(b experts.Buffer) experts.Buffer {
	if b.IsZero() {
		return b
	}
	return must(experts.WrapBytes(b.Type(), slices.Clone(must(b.Bytes())), b.Dim(0), b.Dim(1)))
}

func check(err error) {
	if err != nil {
		log.Fatal("moe_layer: ", err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}
