package cuda

import (
	"context"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/moe/moe"
	"github.com/moe/moe/cuda/driver"
	"github.com/moe/moe/experts"
	"github.com/moe/moe/router"
)

const hidden, width, count, topK = 256, 128, 8, 2

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func gaussian(seed uint64, n int) []float32 {
	random, values := rand.New(rand.NewPCG(seed, 0)), make([]float32, n)
	for i := range values {
		values[i] = float32(random.NormFloat64()) / 8
	}
	return values
}

func randomBF16(seed uint64, rows, cols int) experts.Buffer {
	return must(experts.Encode(experts.BF16, gaussian(seed, rows*cols), rows, cols))
}

func smallSpec() experts.Spec {
	bank := experts.Bank{Experts: make([]experts.Expert, count)}
	for i := range bank.Experts {
		e, seed := &bank.Experts[i], uint64(100+3*i)
		e.Gate.Weights, e.Up.Weights, e.Down.Weights = randomBF16(seed, width, hidden), randomBF16(seed+1, width, hidden), randomBF16(seed+2, hidden, width)
	}
	return experts.Spec{
		Hidden: hidden, Banks: []experts.Bank{bank},
		Routers: []router.Router{{Experts: count, TopK: topK, Weights: gaussian(99, count*hidden)}},
	}
}

// rig is a small layer and a stream. Closing the device releases all that it makes.
type rig struct {
	device
	t      *testing.T
	stream *experts.Stream
	layer  *experts.Fused
}

func newRig(t *testing.T, options Options) rig { return rigOn(t, open(t, options)) }

func rigOn(t *testing.T, d device) rig {
	return rig{d, t, must(d.NewStream()), must(d.Fuse(must(smallSpec().Lower())))}
}

func (r rig) batch(seed uint64, tokens int) experts.Batch {
	return experts.Batch{Input: must(r.stream.Upload(randomBF16(seed, tokens, hidden))), Output: must(r.Alloc(experts.F32, tokens, hidden))}
}

func (r rig) read(b experts.Buffer) []float32 { return must(must(r.stream.Download(b)).Float32s()) }

func (r rig) forward(b experts.Batch) []float32 {
	require.NoError(r.t, r.stream.Forward(context.Background(), r.layer, b))
	return r.read(b.Output)
}

// steppedSpec is a layer with a step that the composed form runs.
func steppedSpec() experts.Spec {
	spec := smallSpec()
	spec.OutputNorm = &experts.Norm{Epsilon: 1e-6}
	spec.Shared, spec.SharedGate = &spec.Banks[0].Experts[0], gaussian(98, hidden)
	return spec
}

func normedSpec() experts.Spec {
	spec := smallSpec()
	spec.RouterNorm, spec.InputNorm = &experts.Norm{Weights: gaussian(97, hidden), Epsilon: 1e-6}, &experts.Norm{Weights: gaussian(96, hidden), Epsilon: 1e-6}
	return spec
}

// forms loads a layer in each way that it can run.
func (r rig) forms() map[string]*moe.Layer {
	return map[string]*moe.Layer{
		"fused": must(moe.New(r.Device, smallSpec())), "composed": must(moe.Compose(r.Device, smallSpec())),
		"with steps": must(moe.New(r.Device, steppedSpec())), "with fused norms": must(moe.New(r.Device, normedSpec())),
		"latent": must(moe.New(r.Device, withLatent(smallSpec(), hidden))),
	}
}

func TestForwardAllocatesNothingOnceWarm(t *testing.T) {
	r := newRig(t, Options{})
	for name, layer := range r.forms() {
		for _, tokens := range []int{1, 100, 5000} {
			batch := r.batch(1, tokens)
			var err error
			require.Zero(t, testing.AllocsPerRun(20, func() { err = layer.Forward(context.Background(), r.stream, batch) }), "%s, %d tokens", name, tokens)
			require.NoError(t, err)
		}
	}
}

// Calls that follow each other closely overlap on Hopper, and share their scratch memory.
func TestChainedCallsEqualSeparateOnes(t *testing.T) {
	r := newRig(t, Options{})
	for _, tokens := range []int{1, 8, 200} {
		outputs := [2][]float32{}
		for wait := range outputs {
			x := r.batch(1, tokens).Input
			for range 12 {
				require.NoError(t, r.stream.Forward(context.Background(), r.layer, experts.Batch{Input: x, Output: x, Accumulate: true}))
				if wait == 1 {
					must(r.stream.Sync())
				}
			}
			outputs[wait] = r.read(x)
		}
		require.Equal(t, outputs[1], outputs[0], "%d tokens", tokens)
	}
}

func TestRunsOnTheCallersStreamAndMemory(t *testing.T) {
	r := newRig(t, Options{})
	const tokens = 20
	want := r.forward(r.batch(1, tokens))

	gpu := must(GPU(r.Device))
	own, input := must(gpu.NewStream()), must(randomBF16(1, tokens, hidden).Bytes())
	x, y := must(gpu.Alloc(len(input))), must(gpu.Alloc(4*tokens*hidden))
	require.NoError(t, gpu.Upload(own, x, input, driver.Rows{Count: 1, Bytes: len(input)}))
	stream := must(WrapStream(r.Device, own))
	batch := experts.Batch{Input: must(Wrap(r.Device, x, experts.BF16, tokens, hidden)), Output: must(Wrap(r.Device, y, experts.F32, tokens, hidden))}
	require.NoError(t, stream.Forward(context.Background(), r.layer, batch))
	require.Equal(t, own, must(Handle(stream)))
	require.Equal(t, y, must(Address(batch.Output)))
	require.NoError(t, batch.Output.Free())
	require.NoError(t, stream.Close())

	got := make([]float32, tokens*hidden)
	require.NoError(t, gpu.Download(own, bytesOf(got), y, driver.Rows{Count: 1, Bytes: 4 * len(got)}), "both should only have been borrowed")
	require.Equal(t, want, got)

	_, err := Wrap(r.Device, x, experts.BF16, 1<<20, hidden)
	require.ErrorContains(t, err, "bytes")
	_, err = Wrap(r.Device, x+1, experts.BF16, 1)
	require.ErrorContains(t, err, "not aligned")
	_, err = Wrap(r.Device, 0x1000, experts.BF16, 1)
	require.Error(t, err)
	for _, err := range []error{gpu.Free(x), gpu.Free(y), gpu.DestroyStream(own)} {
		require.NoError(t, err)
	}
}

func TestPartsOfABatchGiveTheWholeBatchsBits(t *testing.T) {
	whole, cut := newRig(t, Options{}), newRig(t, Options{ScratchLimit: 100 << 10})
	for _, tokens := range []int{1000, 20000} { // Hopper has other kernels for so many logits
		a, b := whole.batch(1, tokens), cut.batch(1, tokens)
		a.Capacity, b.Capacity = tokens/5, tokens/5
		require.True(t, slices.Equal(whole.forward(a), cut.forward(b)), "%d tokens", tokens)
	}
}

func TestFailuresLeaveTheStreamUsable(t *testing.T) {
	r := newRig(t, Options{})
	batch := r.batch(1, 30)
	want := r.forward(batch)

	_, err := r.Alloc(experts.F32, 1<<20, 1<<20)
	require.ErrorContains(t, err, "OUT_OF_MEMORY")
	cancelled, cancel := context.WithCancel(context.Background())
	cancel()
	require.ErrorIs(t, r.stream.Forward(cancelled, r.layer, batch), context.Canceled)
	limit := r.backend.scratchLimit
	r.backend.scratchLimit = 100
	require.ErrorContains(t, r.stream.Forward(context.Background(), r.layer, batch), "ScratchLimit")
	r.backend.scratchLimit = limit

	require.Equal(t, want, r.forward(batch))
}

func TestClosingReleasesEveryBlock(t *testing.T) {
	uploaded := 0
	r := newRig(t, Options{Uploaded: func(bytes int) { uploaded += bytes }})
	require.Equal(t, count*3*2*width*hidden, uploaded)
	batch := r.batch(1, 30)
	r.forward(batch)
	for _, err := range []error{r.layer.Close(), r.stream.Close(), batch.Input.Free(), batch.Output.Free()} {
		require.NoError(t, err)
	}
	for item := range r.backend.live.Range {
		t.Errorf("%T is still held", item)
	}

	left := must(r.Alloc(experts.F32, 4))
	require.NoError(t, r.Close())
	block, _ := left.Memory()
	require.Zero(t, block.Size())
	require.NoError(t, left.Free())
	_, err := WrapStream(r.Device, 0)
	require.ErrorIs(t, err, experts.ErrClosed)
}

func TestRowsTooLongForTheKernelsAreRefused(t *testing.T) {
	d := open(t, Options{})
	_, err := d.LoadWeights([]experts.Matrix{{Weights: must(d.Alloc(experts.Q8_0, 1, maxCols+32))}})
	require.ErrorContains(t, err, "the limit on CUDA is 67108864")
}
