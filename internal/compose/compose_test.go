package compose

import (
	"context"
	"errors"
	"io"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gonum.org/v1/gonum/blas/gonum"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/experts/cpu"
	"github.com/moe/moe/internal/accuracy"
	"github.com/moe/moe/router"
)

const hidden, latent, width, ids, topK = 16, 8, 12, 6, 2

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func noise(n int) []float32 {
	random, values := rand.New(rand.NewPCG(uint64(n), 0)), make([]float32, n)
	for i := range values {
		values[i] = float32(random.NormFloat64() / 2)
	}
	return values
}

func matrix(rows, cols int) experts.Matrix {
	return experts.Matrix{Weights: must(experts.Wrap(noise(rows*cols), rows, cols))}
}

func bank(count, hidden int) []experts.Expert {
	stack := func(rows, cols int) experts.Buffer {
		return must(experts.Wrap(noise(count*rows*cols), count, rows, cols))
	}
	return must(experts.StackedBank("", stack(width, hidden), stack(width, hidden), stack(hidden, width))).Experts
}

// plans has, between them, every step and every way of running the experts.
func plans() map[string]experts.Plan {
	norm := func(n int) *experts.Norm { return &experts.Norm{Weights: noise(n), Epsilon: 1e-6} }
	plain := func() experts.Spec {
		return experts.Spec{
			Hidden: hidden, Routers: []router.Router{{Experts: ids, TopK: topK, Weights: noise(ids * hidden), Score: router.Sigmoid}},
			Banks: []experts.Bank{{Experts: bank(ids, hidden)}}, Shared: &bank(1, hidden)[0], SharedGate: noise(hidden),
		}
	}
	steps, weighted, updated := plain(), plain(), plain()
	steps.Latent, steps.Banks[0].Experts = &experts.Latent{In: matrix(latent, hidden), Out: matrix(hidden, latent)}, bank(ids, latent)
	steps.RouterNorm, steps.InputNorm, steps.OutputNorm = norm(hidden), norm(latent), norm(hidden)
	weighted.WeightedShared = &experts.WeightedShared{Experts: bank(2, hidden), RouterWeights: noise(2 * hidden)}
	updated.ExpertNorm, updated.OutputNorm = norm(ids*hidden), norm(hidden)
	for i := range ids {
		e := &updated.Banks[0].Experts[i]
		e.Up.LowRank = &experts.LowRank{A: matrix(3, hidden).Weights, B: matrix(width, 3).Weights}
		e.Down.Columns = []int32{3, 1, 4, 0, 5, 9, 2, 6, 8, 7, 11, 10}
	}
	return map[string]experts.Plan{"steps": must(steps.Lower()), "weighted shared": must(weighted.Lower()), "updates": must(updated.Lower())}
}

// batchOf has padding, a NaN and a capacity, none of which may depend on where chunks end.
func batchOf(tokens int) experts.Batch {
	x := noise(tokens * hidden)
	x[3*hidden] = float32(math.NaN())
	return experts.Batch{
		Input: must(experts.Wrap(x, tokens, hidden)), Output: must(experts.Wrap(make([]float32, len(x)), tokens, hidden)),
		Keep: must(experts.Wrap(slices.Repeat([]int32{1, 1, 0, 1, 1}, tokens)[:tokens], tokens)), Capacity: tokens / 4,
		IDs: must(experts.Wrap(make([]int32, tokens*topK), tokens, topK)),
	}
}

func onEachForm(t *testing.T, test func(*testing.T, *composed, *experts.Stream)) {
	dev := must(cpu.Open(cpu.Options{}))
	defer dev.Close()
	for name, plan := range plans() {
		for form, load := range map[string]func(*experts.Device, experts.Plan) (Form, error){"Load": Load, "Operations": Operations} {
			t.Run(name+"/"+form, func(t *testing.T) { test(t, must(load(dev, plan)).(*composed), must(dev.NewStream())) })
		}
	}
}

func output(t *testing.T, f Form, s *experts.Stream, tokens int) []byte {
	batch := batchOf(tokens)
	require.NoError(t, f.Forward(t.Context(), s, batch))
	return slices.Concat(must(batch.Output.Bytes()), must(batch.IDs.Bytes()))
}

func TestChunksBoundTheTemporariesAndChangeNoBit(t *testing.T) {
	const tokens = 500
	onEachForm(t, func(t *testing.T, f *composed, s *experts.Stream) {
		want := output(t, f, s, tokens)
		f.chunkBytes, s = 8000, must(f.device.NewStream())
		assert.Equal(t, want, output(t, f, s, tokens))
		assert.Contains(t, must(s.Sync()).Path, "+composed")
		routing := 4 * tokens * (hidden + 2*(topK+2) + 1) // a normed input, slots and factors
		assert.Less(t, must(s.Scratch(0)).Size(), routing+f.chunkBytes+16*alignment)
	})
}

func TestAWarmCallAllocatesNothing(t *testing.T) {
	onEachForm(t, func(t *testing.T, f *composed, s *experts.Stream) {
		batch, ctx := batchOf(9), t.Context()
		batch.Capacity = 0
		var err error
		assert.Zero(t, testing.AllocsPerRun(10, func() { err = errors.Join(err, f.Forward(ctx, s, batch)) }))
		require.NoError(t, err)
	})
}

func TestAroundCallsItsFormOnceWithEveryBatch(t *testing.T) {
	const tokens = chunkTokens + 5
	dev := must(cpu.Open(cpu.Options{}))
	defer dev.Close()
	plan, s, inner := plans()["steps"], must(dev.NewStream()), &counted{}
	f := must(Around(dev, plan, dev.Backend().Alloc, func(subset experts.Plan) (Form, error) {
		inner.Form = must(Operations(dev, subset))
		return inner, nil
	}))
	assert.Equal(t, output(t, must(Operations(dev, plan)), s, tokens), output(t, f, s, tokens))
	empty := must(experts.Wrap([]float32{}, 0, hidden))
	require.NoError(t, f.Forward(t.Context(), s, experts.Batch{Input: empty, Output: empty}))
	assert.Equal(t, []int{tokens, 0}, inner.batches)
}

type counted struct {
	Form
	batches []int
}

func (c *counted) Forward(ctx context.Context, s *experts.Stream, batch experts.Batch) error {
	c.batches = append(c.batches, batch.Input.Dim(0))
	return c.Form.Forward(ctx, s, batch)
}

func TestMergingUpdatesKeepsTheLayerAndLeavesItsPlanAlone(t *testing.T) {
	dev := must(cpu.Open(cpu.Options{}))
	defer dev.Close()
	plan, s := plans()["updates"], must(dev.NewStream())
	merged := must(mergeUpdates(plan))
	assert.Nil(t, merged.Groups[0].Experts[0].Up.LowRank)
	require.NotNil(t, plan.Groups[0].Experts[0].Up.LowRank)
	run := func(p experts.Plan) []float32 {
		batch := batchOf(20)
		require.NoError(t, must(Load(dev, p)).Forward(t.Context(), s, batch))
		return must(batch.Output.Float32s())
	}
	assert.InDeltaSlice(t, run(plan), run(merged), 1e-5)
}

// The update is under half a BF16 step of most weights, and the input is the direction that it responds to.
func TestMergingKeepsAnUpdateThatIsSmallerThanTheWeightsSteps(t *testing.T) {
	const rows, cols = 64, 2048
	x := noise(cols)
	m := experts.Matrix{Weights: must(experts.Encode(experts.BF16, noise(rows*cols), rows, cols))}
	m.LowRank = &experts.LowRank{A: must(experts.Wrap(x, 1, cols)), B: must(experts.Wrap(slices.Repeat([]float32{5e-4}, rows), rows, 1))}
	merged := must(mergeUpdates(experts.Plan{Groups: []experts.Group{{Experts: []experts.Expert{{Up: m, Down: m}}}}}))
	product := func(m experts.Matrix) (y []float32) {
		for row := range slices.Chunk(must(m.Float32s()), cols) {
			y = append(y, gonum.Implementation{}.Sdot(cols, row, 1, x, 1))
		}
		return y
	}
	_, err := accuracy.Check(product(merged.Groups[0].Experts[0].Up), product(m), rows, accuracy.MulMatIDLimit("cuda", experts.BF16))
	require.NoError(t, err)
}

// vast is a block that is never touched.
type vast struct{ experts.Memory }

func (vast) Size() int { return math.MaxInt }

func TestTemporariesMayPassTwoBillionElements(t *testing.T) {
	c := call{stream: &experts.Stream{}, memory: vast{}}
	c.temporary(experts.F32, 1<<21, 2048)
	_, offset := c.temporary(experts.BF16, 1<<21, 2048).Memory()
	require.NoError(t, c.err)
	assert.EqualValues(t, int64(1)<<34, offset)
}

// factorless is a back end with no optional abilities, whose Route leaves a batch's Factors unwritten.
type factorless struct{ experts.Backend }

type factorlessQueue struct{ experts.Queue }

func (b factorless) NewQueue() (experts.Queue, error) {
	q, err := b.Backend.NewQueue()
	return factorlessQueue{q}, err
}

func (q factorlessQueue) Route(routers io.Closer, batch experts.Batch) error {
	batch.Factors = experts.Buffer{}
	return q.Queue.Route(routers, batch)
}

func TestABackEndThatKnowsNoFactorsGivesTheRightRows(t *testing.T) {
	const tokens = chunkTokens + 5
	dev := must(cpu.Open(cpu.Options{}))
	defer dev.Close()
	plan := must(experts.Spec{
		Hidden: hidden, Routers: []router.Router{{Experts: ids, TopK: topK, Weights: noise(ids * hidden)}},
		Banks: []experts.Bank{{Experts: bank(ids, hidden)}},
	}.Lower())
	run := func(dev *experts.Device) []float32 {
		x := must(experts.Wrap(noise(tokens*hidden), tokens, hidden))
		require.NoError(t, must(Operations(dev, plan)).Forward(t.Context(), must(dev.NewStream()), experts.Batch{Input: x, Output: x}))
		return must(x.Float32s())
	}
	assert.True(t, slices.Equal(run(dev), run(experts.NewDevice(factorless{dev.Backend()}))))
}
