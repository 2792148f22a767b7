package cpu_test

import (
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/experts/cpu"
)

// product multiplies x, [T, K], by two experts that are stacked in w.
func product(t *testing.T, threads int, w, x experts.Buffer, ids []int32) []float32 {
	t.Helper()
	dev := must(cpu.Open(cpu.Options{Threads: threads}))
	loaded := must(dev.LoadWeights([]experts.Matrix{{Weights: must(w.Index(0, 0))}, {Weights: must(w.Index(0, 1))}}))
	tokens := x.Dim(0)
	y := must(dev.Alloc(experts.F32, tokens, 1, w.Dim(1)))
	require.NoError(t, must(dev.NewStream()).MulMatID(y, loaded, must(x.Reshape(tokens, 1, x.Dim(1))), must(experts.Wrap(ids, tokens, 1))))
	return must(y.Float32s())
}

func TestBitsDependOnNeitherThreadsNorAddressNorBatch(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(17))
	const rows, cols = 37, 2112
	random, ids := rand.New(rand.NewPCG(1, 2)), []int32{0, 1, 1, 0, 1}
	values := make([]float32, 2*rows*cols)
	for i := range values {
		values[i] = float32(random.NormFloat64())
	}
	w, x := must(experts.Wrap(values, 2, rows, cols)), must(experts.Wrap(values[:len(ids)*cols], len(ids), cols))
	want := product(t, 1, w, x, ids)
	for shift := range 17 {
		moved := append(make([]byte, shift), must(w.Bytes())...)[shift:]
		require.Equal(t, want, product(t, 1+shift, must(experts.WrapBytes(experts.F32, moved, 2, rows, cols)), x, ids))
	}
	for token := range ids {
		require.Equal(t, want[token*rows:][:rows], product(t, 2, w, must(x.Slice(0, token, token+1)), ids[token:][:1]))
	}
}

func TestLongSumsStayAccurate(t *testing.T) {
	const cols = 1 << 20
	tenths := slices.Repeat([]float32{.1}, 2*cols)
	y := product(t, 1, must(experts.Wrap(tenths, 2, 1, cols)), must(experts.Wrap(tenths[:cols], 1, cols)), []int32{1})
	assert.InEpsilon(t, cols*.01, y[0], 1e-5)
}

func TestTheNameGivesTheThreadsThatCanWork(t *testing.T) {
	procs := runtime.GOMAXPROCS(0)
	assert.Contains(t, must(cpu.Open(cpu.Options{Threads: procs + 5})).Hardware(), fmt.Sprint(", ", procs, " thread"))
}

func TestRefusals(t *testing.T) {
	_, err := cpu.Open(cpu.Options{Threads: -1})
	require.ErrorContains(t, err, "threads is -1")
	_, err = cpu.Open(cpu.Options{Threads: 1 << 30})
	require.ErrorContains(t, err, "threads is 1073741824")
	_, err = cpu.Open(cpu.Options{Level: "mmx"})
	require.ErrorContains(t, err, `no level "mmx", only `+cpu.Levels()[0])
	_, err = must(cpu.Open(cpu.Options{})).Alloc(experts.F32, 1<<30, 1<<30)
	require.ErrorContains(t, err, "it needs")
}

func TestWeightsAreBorrowed(t *testing.T) {
	dev := must(cpu.Open(cpu.Options{}))
	s, w, y := must(dev.NewStream()), must(dev.Alloc(experts.F32, 1, 1)), []float32{0}
	loaded := must(dev.LoadWeights([]experts.Matrix{{Weights: w}}))
	multiply := func() error {
		return s.MulMatID(must(experts.Wrap(y, 1, 1, 1)), loaded, must(experts.Wrap([]float32{2}, 1, 1, 1)), must(experts.Wrap([]int32{0}, 1, 1)))
	}
	require.NoError(t, s.Copy(w, must(experts.Wrap([]float32{3}, 1, 1))))
	require.NoError(t, multiply())
	require.NoError(t, w.Free())
	require.ErrorIs(t, multiply(), experts.ErrClosed)
	assert.Equal(t, []float32{6}, y)
}
