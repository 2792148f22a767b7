package cpu_test

import (
	"context"
	"runtime"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/experts/cpu"
	"github.com/moe/moe/internal/synthetic"
	"github.com/moe/moe/router"
)

const hidden, width, count, topK, tokens = 768, 256, 24, 3, 70

func normal(seed uint64, shape ...int) experts.Buffer {
	return must(synthetic.Gaussian(seed, 1, experts.F32, shape...))
}

func expert(seed uint64, t experts.Type) experts.Expert {
	matrix := func(i uint64, rows, cols int) experts.Matrix {
		return must(synthetic.Matrix(3*seed+i, 0.05, t, rows, cols))
	}
	return experts.Expert{Gate: matrix(0, width, hidden), Up: matrix(1, width, hidden), Down: matrix(2, hidden, width)}
}

// mixedSpec has banks of two types, identity experts, and a gated shared expert of the given type.
func mixedSpec(shared experts.Type) experts.Spec {
	return experts.Spec{
		Hidden:  hidden,
		Routers: []router.Router{{Experts: count, TopK: topK, Score: router.Sigmoid, Weights: must(normal(1, count, hidden).Float32s())}},
		Banks: []experts.Bank{
			{Experts: slices.Repeat([]experts.Expert{expert(1, experts.Q4_K), expert(2, experts.Q4_K)}, 10)},
			{Identity: 2}, {Experts: []experts.Expert{expert(3, experts.BF16), expert(4, experts.BF16)}},
		},
		Shared: new(expert(5, shared)), SharedGate: must(normal(2, hidden).Float32s()), WeightInput: true,
	}
}

// rig is a layer on a device, and a batch for it.
type rig struct {
	*experts.Stream
	layer *experts.Fused
	batch experts.Batch
}

func newRig(t *testing.T, options cpu.Options, spec experts.Spec) rig {
	dev := must(cpu.Open(options))
	t.Cleanup(func() { require.NoError(t, dev.Close()) })
	keep := slices.Repeat([]int32{1, 1, 1, 1, 0}, tokens/5)
	return rig{must(dev.NewStream()), must(dev.Fuse(must(spec.Lower()))), experts.Batch{
		Input: normal(3, tokens, hidden), Output: normal(4, tokens, hidden), Keep: must(experts.Wrap(keep, tokens)), Capacity: 9,
		IDs: must(dev.Alloc(experts.I32, tokens, topK)), Weights: must(dev.Alloc(experts.F32, tokens, topK)),
	}}
}

func (r rig) output(t *testing.T) []float32 {
	require.NoError(t, r.Forward(t.Context(), r.layer, r.batch))
	return must(r.batch.Output.Float32s())
}

// slotProducts returns a call of MulMatID on the batch's input and ids, and its result.
func (r rig) slotProducts(spec experts.Spec) (func() error, experts.Buffer) {
	w := must(r.Device().LoadWeights(slices.Repeat([]experts.Matrix{spec.Shared.Gate}, count)))
	x, y := must(r.batch.Input.Reshape(tokens, 1, hidden)), must(r.Device().Alloc(experts.BF16, tokens, topK, width))
	return func() error { return r.MulMatID(y, w, x, r.batch.IDs) }, y
}

func TestBitsDependOnNeitherThreadsNorChunks(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(7))
	spec := mixedSpec(experts.Q6_K)
	for _, level := range cpu.Levels() {
		var want []float32
		for i, chunkBytes := range []int{1 << 30, 1 << 30, 1 << 20, 1 << 16} {
			r := newRig(t, cpu.Options{Level: level, Threads: 1 + 2*i}, spec)
			cpu.SetChunkBytes(r.Stream, chunkBytes)
			got := r.output(t)
			multiply, y := r.slotProducts(spec)
			require.NoError(t, multiply())
			if got = append(got, must(y.Float32s())...); i == 0 {
				want = got
			}
			require.True(t, slices.Equal(want, got), "%s, %d threads, chunks of %d bytes", level, 1+2*i, chunkBytes)
		}
	}
}

func TestPathNamesTheLevelAndAnyDecoding(t *testing.T) {
	for width, suffix := range map[int]string{32: "", 24: "-decoded"} { // no kernel takes a row of 24 FP8 codes
		spec, up := mixedSpec(experts.Q8_0), must(synthetic.Matrix(1, 1, experts.F8E4M3, width, hidden))
		spec.Shared = &experts.Expert{Gate: up, Up: up, Down: must(synthetic.Matrix(2, 1, experts.F8E4M3, hidden, width))}
		for _, level := range cpu.Levels() {
			r, want := newRig(t, cpu.Options{Level: level}, spec), "cpu/"+level+suffix
			if r.output(t); level == "go" {
				want = "cpu/go-decoded"
			}
			assert.Equal(t, want, must(r.Sync()).Path)
		}
	}
}

// countdown is a context that is cancelled once it has been asked so often.
type countdown struct {
	context.Context
	left atomic.Int32
}

func (c *countdown) Err() error {
	if c.left.Add(-1) < 0 {
		return context.Canceled
	}
	return nil
}

func TestContextStopsACallAtAnyStep(t *testing.T) {
	r := newRig(t, cpu.Options{}, mixedSpec(experts.Q8_0))
	want, stopped := r.output(t), 0
	for asked := int32(0); ; asked += 1 + asked/2 {
		ctx := &countdown{Context: t.Context()}
		ctx.left.Store(asked)
		err := r.Forward(ctx, r.layer, r.batch)
		if ctx.left.Load() >= 0 {
			require.NoError(t, err)
			break
		}
		stopped++
		require.ErrorIs(t, err, context.Canceled)
		require.True(t, slices.Equal(want, r.output(t)), "the call after a cancelled one is wrong")
	}
	assert.Greater(t, stopped, 5)
}

func TestFreedWeightsAreRefusedBeforeTheyAreRead(t *testing.T) {
	spec := mixedSpec(experts.Q8_0)
	weights := &spec.Shared.Down.Weights
	*weights = must(must(must(cpu.Open(cpu.Options{})).NewStream()).Upload(*weights))
	r := newRig(t, cpu.Options{}, spec)
	r.output(t)
	require.NoError(t, weights.Free())
	require.ErrorIs(t, r.Forward(t.Context(), r.layer, r.batch), experts.ErrClosed)
}

func TestNormsUpdatesAndOrdersAreFused(t *testing.T) {
	spec := mixedSpec(experts.Q4_K)
	spec.SharedNorm = &experts.Norm{Epsilon: 1e-6}
	spec.Shared.Up.LowRank = &experts.LowRank{A: normal(5, 4, hidden), B: normal(6, width, 4)}
	for column := range width {
		spec.Shared.Down.Columns = append(spec.Shared.Down.Columns, int32(width-1-column))
	}
	r := newRig(t, cpu.Options{}, spec)
	require.NoError(t, r.Forward(t.Context(), r.layer, r.batch))
	assert.NotContains(t, must(r.Sync()).Path, "composed")
}
