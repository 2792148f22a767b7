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

// forward runs tokens of a type through a layer on the host, and reports whether that wrote the output.
func forward(ctx context.Context, l *moe.Layer, t experts.Type, hidden int) (written bool, err error) {
	const tokens = 20
	y := slices.Repeat([]float32{7}, tokens*hidden)
	err = l.Forward(ctx, Must(l.Device().NewStream()), experts.Batch{
		Input: Must(experts.Encode(t, Values(1, 1, len(y)), tokens, hidden)), Output: Must(experts.Wrap(y, tokens, hidden)),
	})
	return slices.Min(y) != 7 || slices.Max(y) != 7, err
}

func TestARankLostAtAnyStepGivesTheOthersAnErrorAndNoOutput(t *testing.T) {
	dev, spec, lost := owned(t, reference.Open()), Spec(experts.F32, 32), errors.New("the link is down")
	for step := range 4 {
		transports := connect(3)
		transports[1] = &Faulty{Transport: transports[1], After: step, Fault: func() error { return lost }}
		together(transports, func(rank int, transport parallel.Transport) error {
			group := owned(t, Must(parallel.Join(dev, transport, parallel.Options{Timeout: 300 * time.Millisecond})))
			written, err := forward(t.Context(), Must(group.Load(spec, nil)), experts.F32, 32)
			assert.False(t, written)
			assert.ErrorIs(t, err, parallel.ErrBroken)
			if rank != 1 {
				assert.ErrorIs(t, err, context.DeadlineExceeded)
				assert.ErrorContains(t, err, "no answer within 300ms")
			}
			// Messages of the failed call are still on their way, so no layer of the group may read any.
			_, later := forward(t.Context(), Must(group.Load(spec, nil)), experts.F32, 32)
			assert.Equal(t, err, later)
			return nil
		})
	}
}

func TestCancellingEndsTheWait(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	time.AfterFunc(20*time.Millisecond, cancel)
	_, err := load(t, owned(t, reference.Open()), connect(2)[:1], Spec(experts.F32, 32), nil)[0].Run(ctx, moe.Input{})
	assert.ErrorIs(t, err, context.Canceled)
}

func TestRanksThatDisagreeAllFailAndCanGoOn(t *testing.T) {
	dev, spec := owned(t, reference.Open()), Spec(experts.F32, 32)
	other := Spec(experts.F32, 32)
	other.Routers[0].Weights[5]++
	var groups []*parallel.Group
	var layers []*moe.Layer
	for _, transport := range connect(3) {
		groups = append(groups, owned(t, Must(parallel.Join(dev, transport, parallel.Options{}))))
		layers = append(layers, Must(groups[len(layers)].Load(spec, nil)))
	}
	for _, odd := range []struct {
		layer       *moe.Layer
		typ         experts.Type
		hidden      int
		own, others string
	}{
		{layers[2], experts.F32, 31, "want the shape [T 32]", "rank 2 refused its batch"},
		{layers[2], experts.BF16, 32, "the Input of rank 0 is f32", "the Input of rank 2 is bf16"},
		{Must(groups[2].Load(other, nil)), experts.F32, 32, "another layer", "rank 2 runs another layer or placement"},
		{Must(groups[2].Load(spec, parallel.Placement{2, 2, 2, 2, 2, -1, -1, 2, 2, 2})), experts.F32, 32, "another layer", "rank 2 runs another layer or placement"},
	} {
		together(layers, func(rank int, l *moe.Layer) error {
			typ, hidden, cause := experts.F32, 32, odd.others
			if rank == 2 {
				l, typ, hidden, cause = odd.layer, odd.typ, odd.hidden, odd.own
			}
			written, err := forward(t.Context(), l, typ, hidden)
			assert.False(t, written)
			assert.ErrorContains(t, err, cause)
			assert.NotErrorIs(t, err, parallel.ErrBroken)
			return nil
		})
		match(t, layers, spec, func(rank int) moe.Input { return Tokens(spec, rank, 5) })
	}
}

func TestABadIDIsTheErrorOfItsOwnRankAlone(t *testing.T) {
	onEachDevice(t, func(t *testing.T, dev *experts.Device) {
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
