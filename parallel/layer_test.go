package parallel_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/moe/moe"
	"github.com/moe/moe/cuda"
	"github.com/moe/moe/experts"
	"github.com/moe/moe/experts/cpu"
	"github.com/moe/moe/experts/reference"
	"github.com/moe/moe/experts/webgpu"
	"github.com/moe/moe/internal/accuracy"
	"github.com/moe/moe/internal/testkit/gputest"
	"github.com/moe/moe/mask"
	"github.com/moe/moe/models"
	"github.com/moe/moe/parallel"
	. "github.com/moe/moe/parallel/internal/ranktest"
)

var nan = float32(math.NaN())

func owned[T interface{ Close() error }](t *testing.T, value T) T {
	t.Cleanup(func() { assert.NoError(t, value.Close()) })
	return value
}

// site is a device that all the ranks of a test share, and the bound under which they load.
type site struct {
	*experts.Device
	bound parallel.Bound
}

// onEachSite tests each device with a bound and without. It skips cuda where there is no GPU.
func onEachSite(t *testing.T, test func(t *testing.T, dev site)) {
	for name, bound := range map[string]parallel.Bound{"unbounded": {}, "bounded": {Tokens: 64, Slots: 12}} {
		t.Run(name, func(t *testing.T) {
			onEachDevice(t, func(t *testing.T, dev *experts.Device) { test(t, site{dev, bound}) })
		})
	}
}

func onEachDevice(t *testing.T, test func(t *testing.T, dev *experts.Device)) {
	t.Run("reference", func(t *testing.T) { test(t, owned(t, reference.Open())) })
	t.Run("cpu", func(t *testing.T) { test(t, owned(t, Must(cpu.Open(cpu.Options{})))) })
	t.Run("cuda", func(t *testing.T) { test(t, owned(t, Must(cuda.Open(cuda.Options{Driver: gputest.Driver(t)})))) })
}

// load returns each rank's layer.
func load(t *testing.T, at site, transports []parallel.Transport, spec experts.Spec, p parallel.Placement) []*moe.Layer {
	layers := make([]*moe.Layer, len(transports))
	require.NoError(t, errors.Join(together(transports, func(rank int, transport parallel.Transport) (err error) {
		layers[rank], err = Load(t.Context(), owned(t, Must(parallel.Join(at.Device, transport, parallel.Options{}))), spec, p, at.bound)
		owned(t, layers[rank])
		return err
	})...))
	return layers
}

// together calls f for all the ranks at once, and returns the error of each.
func together[T any](ranks []T, f func(rank int, own T) error) []error {
	errs := make([]error, len(ranks))
	var running sync.WaitGroup
	for rank, own := range ranks {
		running.Go(func() { errs[rank] = f(rank, own) })
	}
	running.Wait()
	return errs
}

// match holds each rank's result to that of one process.
func match(t *testing.T, layers []*moe.Layer, spec experts.Spec, input func(rank int) moe.Input) {
	t.Helper()
	require.NoError(t, errors.Join(together(layers, func(rank int, l *moe.Layer) error { return Match(t.Context(), l, spec, input(rank)) })...))
}

// outputs returns what each rank makes of its tokens.
func outputs(t *testing.T, layers []*moe.Layer, input func(rank int) moe.Input) [][]float32 {
	t.Helper()
	all := make([][]float32, len(layers))
	require.NoError(t, errors.Join(together(layers, func(rank int, l *moe.Layer) error {
		result, err := l.Run(t.Context(), input(rank))
		if err == nil {
			all[rank] = result.Y
		}
		return err
	})...))
	return all
}

// replayed returns tokens that all have the given slots.
func replayed(spec experts.Spec, rank, tokens int, ids ...int32) moe.Input {
	in := Tokens(spec, rank, tokens)
	in.ReplayIDs, in.ReplayWeights = slices.Repeat(ids, tokens), Values(uint64(rank), 1, tokens*len(ids))
	return in
}

func TestRanksMatchOneProcess(t *testing.T) {
	onEachDevice(t, func(t *testing.T, dev *experts.Device) {
		for _, ranks := range []int{1, 2, 4, 9} { // of nine ranks, one has no experts
			assert.NoError(t, errors.Join(together(connect(ranks), func(_ int, transport parallel.Transport) error {
				return Batches(t.Context(), dev, transport)
			})...), "%d ranks", ranks)
		}
	})
}

func TestRanksMatchOneProcessOnCheckpoints(t *testing.T) {
	onEachSite(t, func(t *testing.T, dev site) {
		for _, name := range []string{
			"ernie4_5_vl_moe", "longcat_flash", "deepseek_v3_fp8", "deepseek_v3_mlx", "gpt_oss_mxfp4", "gpt_oss_odd", "llama4", "qwen2_moe",
			"gguf_qwen3_moe_q4_k/model.gguf",
		} {
			t.Run(name, func(t *testing.T) {
				model := owned(t, Must(models.Open("../testdata/models/"+name, models.Options{})))
				spec := Must(model.Layer(model.First()))
				match(t, load(t, dev, connect(3), spec, nil), spec, func(rank int) moe.Input { return Tokens(spec, rank, 5+6*rank) })
			})
		}
	})
}

func TestAnyPlacementMatchesUnderAnyMasks(t *testing.T) {
	onEachSite(t, func(t *testing.T, dev site) {
		for seed := range uint64(24) {
			rng := rand.New(rand.NewPCG(seed, 0))
			spec, ranks := Spec([]experts.Type{experts.F32, experts.BF16, experts.Q8_0}[seed%3], 64), 1+rng.IntN(5)
			if spec.WeightInput = rng.IntN(4) == 0; rng.IntN(2) == 0 {
				spec.Shared, spec.SharedGate = nil, nil
			}
			placement := Must(parallel.Even(spec, ranks))
			for id, rank := range placement {
				placement[id] = min(rank, 0) + min(rank+1, 1)*rng.IntN(ranks)
			}
			var inputs []moe.Input
			for rank := range ranks {
				inputs = append(inputs, randomBatch(rng, spec, rank))
			}
			t.Run(fmt.Sprint(seed), func(t *testing.T) {
				match(t, load(t, dev, connect(ranks), spec, placement), spec, func(rank int) moe.Input { return inputs[rank] })
			})
		}
	})
}

// randomBatch may replay any number of slots, with repeats and -1, and have padding, a table and a capacity.
func randomBatch(rng *rand.Rand, spec experts.Spec, rank int) moe.Input {
	tokens := rng.IntN(20)
	in := Tokens(spec, rank, tokens)
	draw := func(count, lo, hi int) (values []int32) {
		for range count * rng.IntN(2) {
			values = append(values, int32(lo+rng.IntN(hi-lo)))
		}
		return values
	}
	if in.ReplayIDs = draw(tokens*(1+rng.IntN(6)), mask.Skip, 10); in.ReplayIDs != nil {
		in.ReplayWeights = Values(rng.Uint64(), 1, len(in.ReplayIDs))
	}
	in.Keep, in.Table, in.Capacity = draw(tokens, 0, 2), draw(10, mask.Skip, 10), 3*rng.IntN(2)
	for t, keep := range in.Keep {
		if keep == 0 {
			in.X[t*spec.Hidden] = nan
		}
	}
	return in
}

func TestIdleRanksHoldNobodyUp(t *testing.T) {
	onEachSite(t, func(t *testing.T, dev site) {
		spec := Spec(experts.F32, 32)
		layers := load(t, dev, connect(2), spec, nil)
		match(t, layers, spec, func(rank int) moe.Input { return Tokens(spec, rank, 9*(1-rank)) }) // rank 1 has no tokens
		match(t, layers, spec, func(rank int) moe.Input { return replayed(spec, rank, 9, 0, 2) })  // none picks its experts
		match(t, layers, spec, func(rank int) moe.Input { return replayed(spec, rank, 9*(1-rank), 0, 2) })
		match(t, layers, spec, func(int) moe.Input { return moe.Input{} })
	})
}

func TestSharedExpertCountsOnceAtAnyNumberOfRanks(t *testing.T) {
	const hidden = 8
	constant := func(value float32) experts.Expert {
		zeros := experts.Matrix{Weights: Must(experts.Wrap(make([]float32, hidden*hidden), hidden, hidden))}
		return experts.Expert{Gate: zeros, Up: zeros, Down: experts.Matrix{Weights: zeros.Weights, Bias: slices.Repeat([]float32{value}, hidden)}}
	}
	spec := Spec(experts.F32, hidden)
	spec.Banks, spec.Shared, spec.SharedGate = []experts.Bank{{Experts: slices.Repeat([]experts.Expert{constant(0)}, 10)}}, new(constant(1)), nil
	onEachSite(t, func(t *testing.T, dev site) {
		for _, ranks := range []int{1, 2, 4} {
			for _, y := range outputs(t, load(t, dev, connect(ranks), spec, nil), func(rank int) moe.Input { return Tokens(spec, rank, 6) }) {
				assert.Equal(t, slices.Repeat([]float32{1}, 6*hidden), y, "%d ranks", ranks)
			}
		}
	})
}

// counting counts the rows of one length that a rank sends.
type counting struct {
	parallel.Transport
	hidden, rows int
}

func (c *counting) Exchange(ctx context.Context, s *experts.Stream, sends, receives []parallel.Message) error {
	for _, m := range sends {
		if m.Data.Dim(1) == c.hidden {
			c.rows += m.Data.Dim(0)
		}
	}
	return c.Transport.Exchange(ctx, s, sends, receives)
}

func TestATokenTravelsOnceToEachOwnerAndNeverForSkippedOrIdentitySlots(t *testing.T) {
	spec, transports := Spec(experts.F32, 32), connect(3)
	first := &counting{Transport: transports[0], hidden: spec.Hidden}
	transports[0] = first
	layers := load(t, site{Device: owned(t, reference.Open())}, transports, spec, parallel.Placement{1, 1, 1, 2, 2, -1, -1, 2, 2, 0})
	for owners, ids := range [][]int32{{5, mask.Skip, 6, 5}, {0, 1, 2, 5}, {0, 3, 1, 7}} {
		first.rows = 0
		match(t, layers, spec, func(rank int) moe.Input { return replayed(spec, rank, max(4-4*rank, 0), ids...) })
		assert.Equal(t, 4*owners, first.rows, "%v", ids)
	}
}

// watched is weights that notice being read.
type watched struct {
	experts.HostMemory
	read *atomic.Bool
}

func (w watched) Bytes() []byte {
	w.read.Store(true)
	return w.HostMemory.Bytes()
}

func TestARankReadsOnlyItsOwnExperts(t *testing.T) {
	onEachDevice(t, func(t *testing.T, dev *experts.Device) {
		var layers []*moe.Layer
		var read [2][10]atomic.Bool
		transports := connect(2)
		for rank := range transports {
			spec, id := Spec(experts.BF16, 32), 0
			for _, bank := range spec.Banks {
				for i := range bank.Experts {
					for _, w := range []*experts.Buffer{&bank.Experts[i].Gate.Weights, &bank.Experts[i].Up.Weights, &bank.Experts[i].Down.Weights} {
						memory, _ := w.Memory()
						*w = Must(experts.NewBuffer(watched{memory.(experts.HostMemory), &read[rank][id+i]}, w.Type(), w.Shape()...))
					}
				}
				id += bank.Len()
			}
			layers = append(layers, load(t, site{Device: dev}, transports[rank:][:1], spec, nil)...)
		}
		spec := Spec(experts.BF16, 32)
		match(t, layers, spec, func(rank int) moe.Input { return Tokens(spec, rank, 50) })
		for id, owner := range Must(parallel.Even(spec, 2)) {
			for rank := range layers {
				assert.Equal(t, rank == owner, read[rank][id].Load(), "rank %d, expert %d", rank, id)
			}
		}
	})
}

func TestInvariantTokensKeepTheirBitsOnAnyRankAndInAnyCompany(t *testing.T) {
	onEachSite(t, func(t *testing.T, dev site) {
		spec := Spec(experts.BF16, 64)
		spec.BatchInvariant = true
		layers := load(t, dev, connect(4), spec, nil)
		want := outputs(t, layers, func(rank int) moe.Input { return Tokens(spec, 0, max(3-3*rank, 0)) })[0]
		for range 10 {
			for rank, y := range outputs(t, layers, func(rank int) moe.Input {
				return moe.Input{X: append(Tokens(spec, 0, 3).X, Tokens(spec, 1+rank, 20*rank).X...)}
			}) {
				require.Equal(t, want, y[:len(want)], "rank %d", rank)
			}
		}
	})
}

func TestForwardTakesStridedBuffersOfAnyTypeInPlace(t *testing.T) {
	const tokens, hidden, margin = 11, 44, 3
	onEachSite(t, func(t *testing.T, dev site) {
		spec := Spec(experts.F32, hidden)
		layers := load(t, dev, connect(3), spec, nil)
		for _, typ := range []experts.Type{experts.F32, experts.BF16, experts.F16} {
			assert.NoError(t, errors.Join(together(layers, func(rank int, l *moe.Layer) error {
				s := owned(t, Must(dev.NewStream()))
				wide := Must(experts.Encode(typ, Values(uint64(rank), 1, tokens*(hidden+2*margin)), tokens, hidden+2*margin))
				inner := func(b experts.Buffer) experts.Buffer { return Must(b.Slice(1, margin, margin+hidden)) }
				x := Must(inner(wide).Float32s())
				want := Whole(t.Context(), spec, moe.Input{X: x}).Y
				for i := range want {
					want[i] += x[i]
				}
				there := Must(s.Upload(wide))
				if err := l.Forward(t.Context(), s, experts.Batch{Input: inner(there), Output: inner(there), Accumulate: true}); err != nil {
					return err
				}
				back := Must(s.Download(there))
				_, err := accuracy.Check(Must(inner(back).Float32s()), want, hidden, accuracy.LayerLimit("cpu", typ))
				assert.NoError(t, s.Copy(inner(back), inner(wide)))
				assert.Equal(t, Must(wide.Bytes()), Must(back.Bytes()), "the margins")
				return err
			})...), "%v", typ)
		}
	})
}

func TestATokenWithANaNComesOutAsNaNAndIsReportedOnceByItsOwnRank(t *testing.T) {
	onEachSite(t, func(t *testing.T, dev site) {
		spec := Spec(experts.F32, 32)
		spec.Shared, spec.SharedGate = nil, nil // which would pass the NaN on by itself
		together(load(t, dev, connect(2), spec, nil), func(rank int, l *moe.Layer) error {
			in := Tokens(spec, rank, 4)
			if rank == 1 {
				in.X[0] = nan
			}
			if result, err := l.Run(t.Context(), in); assert.NoError(t, err) {
				assert.Equal(t, rank, result.Unfilled)
				for i, v := range result.Y {
					assert.Equal(t, rank == 1 && i < spec.Hidden, math.IsNaN(float64(v)), "rank %d, value %d", rank, i)
				}
			}
			return nil
		})
	})
}

func TestRowsPassThroughTheHostWhereADeviceCannotGatherThem(t *testing.T) {
	gputest.Adapters(t, webgpu.Adapters)
	dev, spec := owned(t, Must(webgpu.Open(webgpu.Options{}))), Spec(experts.F32, 64)
	for _, bound := range []parallel.Bound{{}, {Tokens: 14}} {
		match(t, load(t, site{dev, bound}, connect(3), spec, nil), spec, func(rank int) moe.Input { return Tokens(spec, rank, 7*rank) })
	}
}
