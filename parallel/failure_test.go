package parallel_test

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/moe/moe"
	"github.com/moe/moe/experts"
	"github.com/moe/moe/experts/reference"
	"github.com/moe/moe/mask"
	"github.com/moe/moe/parallel"
	. "github.com/moe/moe/parallel/internal/ranktest"
)

// output runs tokens of a type through a layer on the host, and returns the output, or nil if that was not written.
func output(ctx context.Context, l *moe.Layer, t experts.Type, hidden int) ([]float32, error) {
	const tokens = 20
	y := slices.Repeat([]float32{7}, tokens*hidden)
	err := l.Forward(ctx, Must(l.Device().NewStream()), experts.Batch{
		Input: Must(experts.Encode(t, Values(1, 1, len(y)), tokens, hidden)), Output: Must(experts.Wrap(y, tokens, hidden)),
	})
	if slices.Min(y) == 7 && slices.Max(y) == 7 {
		return nil, err
	}
	return y, err
}

func TestARankLostAtAnyStepGivesTheOthersAnErrorAndNoOutput(t *testing.T) {
	dev, spec, lost := owned(t, reference.Open()), Spec(experts.F32, 32), errors.New("the link is down")
	for step := range 4 {
		transports := connect(3)
		transports[1] = &Faulty{Transport: transports[1], After: step, Fault: func() error { return lost }}
		together(transports, func(rank int, transport parallel.Transport) error {
			group := owned(t, Must(parallel.Join(dev, transport, parallel.Options{Timeout: 300 * time.Millisecond})))
			y, err := output(t.Context(), Must(group.Load(spec, nil)), experts.F32, 32)
			assert.Nil(t, y)
			assert.ErrorIs(t, err, parallel.ErrBroken)
			if rank != 1 {
				assert.ErrorIs(t, err, context.DeadlineExceeded)
				assert.ErrorContains(t, err, "no answer within 300ms")
			}
			// Messages of the failed call are still on their way, so no layer of the group may read any.
			_, later := output(t.Context(), Must(group.Load(spec, nil)), experts.F32, 32)
			assert.Equal(t, err, later)
			return nil
		})
	}
}

func TestCancellingEndsTheWait(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	time.AfterFunc(20*time.Millisecond, cancel)
	_, err := load(t, site{Device: owned(t, reference.Open())}, connect(2)[:1], Spec(experts.F32, 32), nil)[0].Run(ctx, moe.Input{})
	assert.ErrorIs(t, err, context.Canceled)
}

func TestRanksThatDisagreeAllFailAndCanGoOn(t *testing.T) {
	dev, spec := owned(t, reference.Open()), Spec(experts.F32, 32)
	changed := func(change func(*experts.Spec)) experts.Spec {
		other := Spec(experts.F32, 32)
		change(&other)
		return other
	}
	var groups []*parallel.Group
	var layers []*moe.Layer
	for _, transport := range connect(3) {
		groups = append(groups, owned(t, Must(parallel.Join(dev, transport, parallel.Options{}))))
		layers = append(layers, Must(groups[len(layers)].Load(spec, nil)))
	}
	type oddity struct {
		layer       *moe.Layer
		typ         experts.Type
		hidden      int
		own, others string
	}
	another := func(spec experts.Spec, p parallel.Placement) oddity {
		return oddity{Must(groups[2].Load(spec, p)), experts.F32, 32, "another layer", "rank 2 runs another layer or placement"}
	}
	for _, odd := range []oddity{
		{layers[2], experts.F32, 31, "want the shape [20 32]", "rank 2 refused its batch"},
		{layers[2], experts.BF16, 32, "the Input of rank 0 is f32", "the Input of rank 2 is bf16"},
		another(spec, parallel.Placement{2, 2, 2, 2, 2, -1, -1, 2, 2, 2}),
		another(changed(func(s *experts.Spec) { s.Routers[0].Weights[5]++ }), nil),
		another(changed(func(s *experts.Spec) { s.Routers[0].TopK-- }), nil),
		another(changed(func(s *experts.Spec) { s.Routers[0].Banned = []int{4} }), nil),
		another(changed(func(s *experts.Spec) { s.Activation.Limit = 7 }), nil),
		another(changed(func(s *experts.Spec) { s.WeightInput = true }), nil),
		another(changed(func(s *experts.Spec) { s.Activation.Function = experts.GELU }), nil),
		another(changed(func(s *experts.Spec) { s.SharedActivation = &experts.Activation{UpCap: 3} }), nil),
		another(changed(func(s *experts.Spec) { s.Routers[0].LogitCap = 30 }), nil),
		another(changed(func(s *experts.Spec) { s.Routers[0].ExpertScales = Values(1, 1, 10) }), nil),
		another(changed(func(s *experts.Spec) { s.OutputNorm = &experts.Norm{Epsilon: 1e-6} }), nil),
		another(changed(func(s *experts.Spec) { s.SharedGate[3]++ }), nil),
		another(changed(func(s *experts.Spec) { s.Banks[2] = Spec(experts.BF16, 32).Banks[2] }), nil),
	} {
		together(layers, func(rank int, l *moe.Layer) error {
			typ, hidden, cause := experts.F32, 32, odd.others
			if rank == 2 {
				l, typ, hidden, cause = odd.layer, odd.typ, odd.hidden, odd.own
			}
			y, err := output(t.Context(), l, typ, hidden)
			assert.Nil(t, y)
			assert.ErrorContains(t, err, cause)
			assert.NotErrorIs(t, err, parallel.ErrBroken)
			return nil
		})
		match(t, layers, spec, func(rank int) moe.Input { return Tokens(spec, rank, 5) })
	}
}

func TestARankThatMissesACallNeverMixesLayersThatLookAlike(t *testing.T) {
	dev, first, second := owned(t, reference.Open()), Spec(experts.F32, 32), Spec(experts.F32, 32)
	first.Routers[0].Weights, second.Routers[0].Weights = nil, nil
	slices.Reverse(second.Banks[0].Experts)
	together(connect(2), func(rank int, transport parallel.Transport) error {
		group := owned(t, Must(parallel.Join(dev, transport, parallel.Options{})))
		layers := []*moe.Layer{Must(group.Load(first, nil)), Must(group.Load(second, nil))}
		in := replayed(first, rank, 3, 0, 4)
		if rank == 1 {
			_, err := layers[0].Run(t.Context(), moe.Input{X: in.X[1:]})
			assert.ErrorContains(t, err, "not whole tokens")
		}
		_, err := layers[rank].Run(t.Context(), in)
		assert.ErrorContains(t, err, "runs another layer")
		assert.NoError(t, Match(t.Context(), layers[1], second, in))
		return nil
	})
}

// rationed is a host device that fails one allocation.
type rationed struct {
	experts.Backend
	left int
}

func (*rationed) Runs(experts.Feature) bool { return true }

var errNoMemory = errors.New("out of memory")

func (r *rationed) Alloc(bytes int) (experts.Memory, error) {
	if r.left--; r.left == -1 {
		return nil, errNoMemory
	}
	return r.Backend.Alloc(bytes)
}

func TestARankOutOfMemoryAtAnyStepLeavesEachOutputRightOrUntouched(t *testing.T) {
	spec := Spec(experts.F32, 32)
	want := Whole(t.Context(), spec, moe.Input{X: Values(1, 1, 20*32)}).Y
	refused := 0
	for allowed, failed := 0, true; failed; allowed++ {
		backends := []*rationed{{reference.Open().Backend(), -1}, {reference.Open().Backend(), allowed}}
		ctx, cancel := context.WithCancel(t.Context())
		errs := together(connect(2), func(rank int, transport parallel.Transport) error {
			dev := owned(t, experts.NewDevice(backends[rank]))
			layer, err := owned(t, Must(parallel.Join(dev, transport, parallel.Options{}))).Load(spec, nil)
			var y []float32
			if err == nil {
				y, err = output(ctx, owned(t, layer), experts.F32, 32)
			}
			if err != nil {
				cancel() // in place of the other's timeout
				assert.Nil(t, y)
			} else {
				assert.InDeltaSlice(t, want, y, 1e-5)
			}
			return err
		})
		cancel()
		if failed = backends[1].left < 0; errs[1] != nil { // the composed form gets by with less scratch memory
			assert.ErrorIs(t, errs[1], errNoMemory, "after %d allocations", allowed)
			refused++
		} else {
			assert.NoError(t, errs[0])
		}
	}
	assert.Greater(t, refused, 10)
}

func TestABadIDIsTheErrorOfItsOwnRankAlone(t *testing.T) {
	onEachSite(t, func(t *testing.T, dev site) {
		spec := Spec(experts.F32, 32)
		layers := load(t, dev, connect(2), spec, nil)
		errs := together(layers, func(rank int, l *moe.Layer) error {
			if rank == 0 {
				return Match(t.Context(), l, spec, Tokens(spec, rank, 5))
			}
			_, err := l.Run(t.Context(), replayed(spec, rank, 1, 0, 10))
			return err
		})
		assert.NoError(t, errs[0])
		var bad *mask.IDError
		require.ErrorAs(t, errs[1], &bad)
		assert.Equal(t, mask.IDError{Slot: 1, ID: 10, Valid: mask.Range{Hi: 10}}, *bad)
		match(t, layers, spec, func(rank int) moe.Input { return Tokens(spec, rank, 5) })
	})
}

func TestMisuseIsRefused(t *testing.T) {
	dev, spec, alone := owned(t, reference.Open()), Spec(experts.F32, 32), connect(1)[0]
	_, err := parallel.Join(nil, alone, parallel.Options{})
	assert.ErrorContains(t, err, "needs a device")
	_, err = parallel.Join(dev, channels{}, parallel.Options{})
	assert.ErrorContains(t, err, "rank 0 of 0")
	_, err = parallel.Join(dev, alone, parallel.Options{Timeout: -1})
	assert.ErrorContains(t, err, "negative")

	group := Must(parallel.Join(dev, alone, parallel.Options{}))
	for cause, p := range map[string]parallel.Placement{
		"has 2 ids, but the layer has 10": {0, 0},
		"expert 4 is placed on rank 1":    {0, 0, 0, 0, 1, -1, -1, 0, 0, 0},
		"expert 7 is placed on rank -1":   {0, 0, 0, 0, 0, -1, -1, -1, 0, 0},
		"identity expert 5":               {0, 0, 0, 0, 0, 0, -1, 0, 0, 0},
	} {
		_, err = group.Load(spec, p)
		assert.ErrorContains(t, err, cause)
	}
	_, err = group.Load(experts.Spec{}, parallel.Placement{})
	assert.ErrorContains(t, err, "hidden size")

	layer := owned(t, Must(group.Load(spec, nil)))
	assert.ErrorContains(t, layer.Forward(t.Context(), nil, experts.Batch{}), "stream")
	assert.ErrorContains(t, layer.Forward(t.Context(), Must(dev.NewStream()), experts.Batch{}), "needs Input and Output")
	require.NoError(t, group.Close())
	_, err = layer.Run(t.Context(), moe.Input{})
	assert.ErrorIs(t, err, experts.ErrClosed)
}
