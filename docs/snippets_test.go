package docs_test

import (
	"fmt"
	"go/scanner"
	"go/token"
	"io/fs"
	"os"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/moe/moe"
	"github.com/moe/moe/cuda"
	"github.com/moe/moe/experts"
	"github.com/moe/moe/experts/cpu"
	"github.com/moe/moe/internal/testkit/gputest"
	"github.com/moe/moe/internal/testkit/mpitest"
	"github.com/moe/moe/models"
	"github.com/moe/moe/offload"
	"github.com/moe/moe/parallel"
	"github.com/moe/moe/parallel/mpi"
	"github.com/moe/moe/router"
)

// The tests below, the packages' examples and the programs that CI builds outside the module hold the manual's Go blocks, token for token but for comments and the checks of err.
func TestEverySnippetIsPartOfATest(t *testing.T) {
	sources := read(t, "docs/snippets_test.go") + read(t, ".ci/outside/command/main.go") + read(t, ".ci/outside/library/main.go")
	for _, pattern := range []string{"example*_test.go", "*/example*_test.go", "*/*/example*_test.go"} {
		examples, err := fs.Glob(checkout, pattern)
		require.NoError(t, err)
		for _, name := range examples {
			sources += read(t, name)
		}
	}
	tests := tokensOf(sources)
	tests = strings.ReplaceAll(tests, tokensOf("require.NoError(t, err)"), "")
	eachBlock(t, "go", func(t *testing.T, b block) {
		assert.True(t, strings.Contains(tests, tokensOf(b.code)), "no test has this code:\n%s", b.code)
	})
}

func tokensOf(code string) string {
	var s scanner.Scanner
	var all strings.Builder
	s.Init(token.NewFileSet().AddFile("", -1, len(code)), []byte(code), nil, 0)
	for _, kind, text := s.Scan(); kind != token.EOF; _, kind, text = s.Scan() {
		if kind == token.SEMICOLON {
			text = ""
		}
		fmt.Fprint(&all, kind, text, " ")
	}
	return all.String()
}

// The checkpoint that stands for the reader's, whose MoE layer is layer 3.
const checkpoint, hidden = "../testdata/models/deepseek_v3", 64

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func closeLater[T interface{ Close() error }](t *testing.T, c T) T {
	t.Cleanup(func() { assert.NoError(t, c.Close()) })
	return c
}

func halves(count int) []float32 { return slices.Repeat([]float32{0.5}, count) }

func filled(typ experts.Type, shape ...int) experts.Buffer {
	count := 1
	for _, size := range shape {
		count *= size
	}
	return must(experts.Encode(typ, halves(count), shape...))
}

func host(t *testing.T) *experts.Device { return closeLater(t, must(cpu.Open(cpu.Options{}))) }

func someSpec(t *testing.T) experts.Spec {
	return must(closeLater(t, must(models.Open(checkpoint, models.Options{}))).Layer(3))
}

// expected is the checkpoint's output for one token of halves.
func expected(t *testing.T) []float32 {
	return must(closeLater(t, must(moe.New(nil, someSpec(t)))).Run(t.Context(), moe.Input{X: halves(hidden)})).Y
}

func TestOpenAndRun(t *testing.T) {
	ctx, path, x, types := t.Context(), "../testdata/models/ernie4_5_vl_moe", halves(2*96), []int32{0, 1}

	layer, err := moe.Open(nil, path, moe.FirstLayer)
	require.NoError(t, err)
	defer layer.Close()
	result, err := layer.Run(ctx, moe.Input{X: x, Types: types})
	require.NoError(t, err)

	assert.Len(t, result.Y, len(x))
	assert.Len(t, result.Weights, 4)
	assert.Less(t, slices.Max(result.IDs[:2]), slices.Min(result.IDs[2:]), "vision ids follow the text ids")
}

func TestBuildALayer(t *testing.T) {
	dev, h := host(t), 8
	gate, up, down := filled(experts.BF16, 2, 16, h), filled(experts.BF16, 2, 16, h), filled(experts.BF16, 2, h, 16)
	smallGate, smallUp, smallDown := filled(experts.BF16, 2, 4, h), filled(experts.BF16, 2, 4, h), filled(experts.BF16, 2, h, 4)
	routerWeights := make([]float32, 8*h)
	routerWeights[3*h], routerWeights[7*h] = 2, 1

	big, err := experts.StackedBank("big", gate, up, down)
	require.NoError(t, err)
	small, err := experts.StackedBank("small", smallGate, smallUp, smallDown)
	require.NoError(t, err)
	zero := experts.Bank{Name: "identity", Identity: 4}
	rule := router.Router{Experts: big.Len() + small.Len() + 4, TopK: 2, Weights: routerWeights}
	layer, err := moe.New(dev, experts.Spec{Hidden: h, Routers: []router.Router{rule}, Banks: []experts.Bank{big, small, zero}})
	require.NoError(t, err)

	assert.Equal(t, []int32{3, 7}, must(layer.Run(t.Context(), moe.Input{X: halves(h)})).IDs)
}

func TestQuantizedWeights(t *testing.T) {
	m, k := 2, 256
	blocks := must(filled(experts.Q4_K, m, k).Bytes())
	codes, scales := filled(experts.F8E4M3, m, k), must(experts.Wrap([]float32{2, 4}, 1, 2))
	square := filled(experts.BF16, 1, k, k)
	spec := experts.Spec{
		Hidden: k, Routers: []router.Router{{Experts: 1, TopK: 1, Weights: halves(k)}},
		Banks: []experts.Bank{must(experts.StackedBank("experts", square, square, square))},
	}

	w, err := experts.WrapBytes(experts.Q4_K, blocks, m, k)
	require.NoError(t, err)
	fp8 := experts.Matrix{Weights: codes, Scales: scales, Block: [2]int{128, 128}}
	values, err := fp8.Float32s()
	require.NoError(t, err)
	smaller, err := spec.Quantize(experts.Q4_K)
	require.NoError(t, err)

	assert.InDeltaSlice(t, halves(m*k), must(w.Float32s()), 0.01)
	assert.Equal(t, []float32{1, 2}, values[127:129])
	assert.Equal(t, experts.Q4_K, smaller.Banks[0].Experts[0].Down.Weights.Type())
}

func TestForwardOnAStream(t *testing.T) {
	ctx, dev, x := t.Context(), host(t), filled(experts.F32, 1, hidden)
	layer := must(moe.New(dev, someSpec(t)))

	s, err := dev.NewStream()
	require.NoError(t, err)
	err = layer.Forward(ctx, s, experts.Batch{Input: x, Output: x, Accumulate: true})
	require.NoError(t, err)
	report, err := s.Sync()
	require.NoError(t, err)

	assert.Contains(t, report.Path, "cpu/")
	want := expected(t)
	for i, got := range must(x.Float32s()) {
		assert.InDelta(t, 0.5+want[i], got, 1e-5)
	}
}

func TestOpenTheCPU(t *testing.T) {
	dev, err := cpu.Open(cpu.Options{Threads: 8})
	require.NoError(t, err)

	assert.Contains(t, closeLater(t, dev).String(), fmt.Sprint(min(8, runtime.GOMAXPROCS(0)), " thread"))
}

func TestACallersStreamAndMemoryOnCUDA(t *testing.T) {
	ctx, path, tokens := t.Context(), checkpoint, 2
	gpu := closeLater(t, must(gputest.Driver(t).Open(0, 0)))
	myStream, myPointer := must(gpu.NewStream()), must(gpu.Alloc(2*tokens*hidden))
	require.NoError(t, gpu.MemsetAsync(myStream, myPointer, 0x3c, 2*tokens*hidden))

	dev, err := cuda.Open(cuda.Options{})
	require.NoError(t, err)
	layer, err := moe.Open(dev, path, 3)
	require.NoError(t, err)

	stream, err := cuda.WrapStream(dev, myStream)
	require.NoError(t, err)
	x, err := cuda.Wrap(dev, myPointer, experts.BF16, tokens, hidden)
	require.NoError(t, err)
	err = layer.Forward(ctx, stream, experts.Batch{Input: x, Output: x, Accumulate: true})
	require.NoError(t, err)

	assert.Contains(t, must(stream.Sync()).Path, "cuda/")
	assert.Equal(t, make([]error, 4), []error{layer.Close(), dev.Close(), gpu.Free(myPointer), gpu.DestroyStream(myStream)})
}

func TestOffload(t *testing.T) {
	gputest.Driver(t)
	ctx, specs := t.Context(), slices.Repeat([]experts.Spec{someSpec(t)}, 4)
	dev := closeLater(t, must(cuda.Open(cuda.Options{})))
	stream := must(dev.NewStream())
	batch := experts.Batch{Input: must(stream.Upload(filled(experts.F32, 1, hidden))), Output: must(dev.Alloc(experts.F32, 1, hidden))}

	cache, err := offload.New(dev, specs, offload.Options{Memory: 12 << 30})
	require.NoError(t, err)
	defer cache.Close()

	err = cache.Layers()[3].Forward(ctx, stream, batch)
	require.NoError(t, err)
	fmt.Println(cache.Stats().HitRate())

	assert.Contains(t, must(stream.Sync()).Path, "cuda/")
}

func TestRanks(t *testing.T) {
	if os.Getenv("OMPI_COMM_WORLD_RANK") == "" {
		out, notes, err := mpitest.Run(t, "-n", "2", os.Args[0], "-test.run", "^TestRanks$")
		require.NoError(t, err, "%s%s", out, notes)
		assert.Equal(t, 2, strings.Count(out, "PASS"), out)
		return
	}
	ctx, dev, spec, ownTokens := t.Context(), host(t), someSpec(t), halves(hidden)

	world, err := mpi.Open(ctx)
	require.NoError(t, err)
	defer world.Close(ctx)
	group, err := parallel.Join(dev, world, parallel.Options{})
	require.NoError(t, err)
	defer group.Close()
	layer, err := group.Load(spec, nil)
	require.NoError(t, err)
	result, err := layer.Run(ctx, moe.Input{X: ownTokens})
	require.NoError(t, err)

	assert.InDeltaSlice(t, expected(t), result.Y, 1e-5)
}
