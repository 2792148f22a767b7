package cuda

import (
	"context"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/moe/moe"
	"github.com/moe/moe/experts"
	"github.com/moe/moe/experts/reference"
	"github.com/moe/moe/internal/accuracy"
	"github.com/moe/moe/internal/kernels"
	"github.com/moe/moe/internal/synthetic"
	"github.com/moe/moe/router"
)

// tour runs small layers on a device that has two multiprocessors, so that each block takes many items and each ring wraps.
type tour struct {
	device
	stream *experts.Stream
}

func tourSpec(typ experts.Type, blockCols int) experts.Spec {
	const hidden, width, count = 512, 256, 3
	matrix := func(seed, rows, cols int) experts.Matrix {
		if besideBytes[typ] > 0 {
			return must(synthetic.Scaled(uint64(seed), 0.05, typ, rows, cols, [2]int{1, blockCols}, experts.F32))
		}
		return must(synthetic.Matrix(uint64(seed), 0.05, typ, rows, cols))
	}
	bank := experts.Bank{Experts: make([]experts.Expert, count)}
	for i := range bank.Experts {
		bank.Experts[i] = experts.Expert{Gate: matrix(3*i, width, hidden), Up: matrix(3*i+1, width, hidden), Down: matrix(3*i+2, hidden, width)}
	}
	return experts.Spec{
		Hidden: hidden, Banks: []experts.Bank{bank},
		Routers: []router.Router{{Experts: count, TopK: 2, Weights: gaussian(99, count*hidden)}},
	}
}

type loadLayer func(*experts.Device, experts.Spec) (*moe.Layer, error)

func (r tour) check(t *testing.T, load loadLayer, spec experts.Spec, input experts.Type, capacity int, counts ...int) {
	layer, oracle := must(load(r.Device, spec)), must(moe.New(reference.Open(), spec))
	limit := accuracy.LayerLimit("cuda", spec.Banks[0].Experts[0].Gate.Weights.Type())
	if spec.FP8Activations {
		limit = accuracy.FP8LayerLimit("cuda")
	}
	for _, tokens := range counts {
		x := must(synthetic.Gaussian(7, 1, input, tokens, spec.Hidden))
		batch := experts.Batch{Input: must(r.stream.Upload(x)), Output: must(r.Alloc(experts.F32, tokens, spec.Hidden)), Capacity: capacity}
		require.NoError(t, layer.Forward(context.Background(), r.stream, batch))
		want := must(oracle.Run(context.Background(), moe.Input{X: must(x.Float32s()), Capacity: capacity}))
		_, err := accuracy.Check(must(must(r.stream.Download(batch.Output)).Float32s()), want.Y, spec.Hidden, limit)
		require.NoError(t, err, "%d tokens", tokens)
	}
	require.NoError(t, layer.Close())
}

func (r tour) formats(t *testing.T) {
	for _, typ := range experts.Types() {
		for _, blockCols := range []int{128, 32} {
			if typ == experts.I32 || blockCols == 32 && besideBytes[typ] == 0 {
				continue
			}
			t.Run(tensorFormat(typ, blockCols).module(), func(t *testing.T) {
				r.check(t, moe.New, tourSpec(typ, blockCols), experts.BF16, 0, 2, 14, 24)
				r.check(t, moe.New, withUpdates(tourSpec(typ, blockCols), 5), experts.BF16, 0, 2, 14, 24)
			})
		}
	}
}

// fp8 takes each type through panels, and with another activation through staged rows.
func (r tour) fp8(t *testing.T) {
	r.backend.tuning.fp8Rows = 0
	for _, typ := range []experts.Type{experts.F8E4M3, experts.MXFP4} {
		spec := tourSpec(typ, 128)
		spec.FP8Activations = true
		for i := range spec.Banks[0].Experts {
			spec.Banks[0].Experts[i].Down = must(synthetic.Matrix(uint64(i), 0.05, typ, spec.Hidden, 256))
		}
		r.check(t, moe.New, spec, experts.BF16, 0, 2, 24, 220)
		spec.Activation.Function = experts.GELU
		r.check(t, moe.New, spec, experts.BF16, 0, 24)
	}
}

func (r tour) rest(t *testing.T) {
	spec, b := tourSpec(experts.BF16, 0), r.backend
	r.check(t, moe.New, spec, experts.BF16, 0, 1, 3, 6, 520)
	wide := spec // each block has several rounds of logits
	wide.Banks = []experts.Bank{spec.Banks[0], {Identity: 37}}
	wide.Routers = []router.Router{{Experts: 40, TopK: 12, Weights: gaussian(98, 40*spec.Hidden)}}
	r.check(t, moe.New, wide, experts.BF16, 0, 1, 4, 6)
	for _, weights := range []experts.Type{experts.BF16, experts.F16} {
		for _, input := range []experts.Type{experts.BF16, experts.F16, experts.F32} {
			r.check(t, moe.New, tourSpec(weights, 0), input, 0, 1, 5)
		}
	}
	r.check(t, moe.New, spec, experts.F32, 1, 2)
	r.check(t, moe.Compose, spec, experts.F32, 0, 8)
	normed := spec
	normed.InputNorm = &experts.Norm{Epsilon: 1e-6}
	r.check(t, moe.New, normed, experts.BF16, 0, 3)
	r.check(t, moe.Compose, withOrders(tourSpec(experts.BF16, 0)), experts.BF16, 0, 3)
	r.check(t, moe.New, withOrders(withUpdates(tourSpec(experts.Q4_K, 0), 16)), experts.BF16, 0, 3, 60, 250)
	r.check(t, moe.New, withLatent(spec, 264), experts.BF16, 0, 3, 40, 300)
	r.check(t, moe.New, tourSpec(experts.Q4_K, 0), experts.BF16, 0, 220)

	routers, all := must(r.LoadRouters(spec.Routers...)), logitsTiles
	defer func() { logitsTiles = all }()
	var first []int32
	for _, tile := range slices.Concat(all, hopperLogitsTiles) {
		if tile.kernel.module != "logits" && b.target != kernels.Hopper {
			continue
		}
		logitsTiles = []logitsTile{tile}
		if tile.splits {
			r.check(t, moe.New, spec, experts.F16, 0, 45)
			r.check(t, moe.New, spec, experts.F32, 0, 45)
		}
		x := must(synthetic.Gaussian(7, 1, experts.BF16, 9, spec.Hidden))
		if !tile.direct {
			x = must(experts.Wrap(must(x.Float32s()), 9, spec.Hidden))
		}
		batch := experts.Batch{Input: must(r.stream.Upload(x)), IDs: must(r.Alloc(experts.I32, 9, 2)), Weights: must(r.Alloc(experts.F32, 9, 2))}
		require.NoError(t, r.stream.Route(routers, batch))
		if ids := must(must(r.stream.Download(batch.IDs)).Int32s()); first == nil {
			first = ids
		} else {
			require.Equal(t, first, ids, tile.kernel.name)
		}
	}
}

// This is the test for racecheck, which is too slow for the conformance suite: it launches every kernel that has shared memory.
func TestEveryKernelRuns(t *testing.T) {
	for _, portable := range []bool{false, true} {
		t.Run(map[bool]string{false: "Default", true: "Portable"}[portable], func(t *testing.T) {
			d := open(t, Options{Portable: portable})
			r, b := tour{d, must(d.NewStream())}, d.backend
			b.multiprocessors = 2
			t.Run("Rest", r.rest)
			t.Run("FP8Activations", r.fp8)
			t.Run("Formats", r.formats)
			if !wholeRun() {
				return
			}
			require.Len(t, b.library.modules, len(must(kernels.Modules(b.target))))
			unused := []*kernel{gatherRows, groupedPortable, fewProduct}
			if b.target == kernels.Portable {
				unused = []*kernel{gatherRows, groupedHopper, groupedPairs, fewProductHopper, stageE4M3, groupedNarrow, groupedFP8, oneLaunch, oneLaunchAny, projectThin, projectTiles}
			}
			for _, k := range declared {
				if k.module == "logits_hopper" && b.target != kernels.Hopper {
					continue
				}
				ran := false
				for i := range b.library.functions[k.index] {
					ran = ran || b.library.functions[k.index][i].Load() != 0
				}
				require.Equal(t, !slices.Contains(unused, k), ran, k.name)
			}
		})
	}
}

func TestPairsOfBlocksChangeNoBits(t *testing.T) {
	r := newRig(t, Options{})
	for _, tokens := range []int{200, 3001} {
		r.backend.tuning.pairRows = tokens + 1
		want := r.forward(r.batch(1, tokens))
		r.backend.tuning.pairRows = 0
		require.Equal(t, want, r.forward(r.batch(1, tokens)), "%d tokens", tokens)
	}
}

// A grid of 1000 blocks is never resident at once, so those that start first must do without the rest.
func TestOneLaunchGivesTheSameBitsWithAnyNumberOfBlocks(t *testing.T) {
	r := newRig(t, Options{})
	for _, tokens := range []int{1, 6} {
		batch := r.batch(1, tokens)
		want := r.forward(batch)
		for _, blocks := range []int{1, 7, 1000, 1000, 50} {
			r.backend.multiprocessors = blocks
			require.Equal(t, want, r.forward(r.batch(1, tokens)), "%d blocks", blocks)
		}
	}
}
