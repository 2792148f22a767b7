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
	"github.com/moe/moe/internal/accuracy"
	"github.com/moe/moe/parallel"
	. "github.com/moe/moe/parallel/internal/ranktest"
)

func TestABatchPastTheBoundIsTheErrorOfItsOwnRankAlone(t *testing.T) {
	onEachDevice(t, func(t *testing.T, dev *experts.Device) {
		spec := Spec(experts.F32, 32)
		layers := load(t, site{dev, parallel.Bound{Tokens: 20}}, connect(2), spec, nil)
		run := func(in moe.Input) func() error {
			return func() error {
				_, err := layers[1].Run(t.Context(), in)
				return err
			}
		}
		for cause, refused := range map[string]func() error{
			"has 21 tokens, but the layer was loaded with a bound of 20":             run(Tokens(spec, 1, 21)),
			"has 4 slots for each token, but the layer was loaded with a bound of 3": run(replayed(spec, 1, 2, 0, 1, 2, 3)),
			"needs Input and Output": func() error {
				return layers[1].Forward(t.Context(), owned(t, Must(dev.NewStream())), experts.Batch{})
			},
		} {
			errs := together([]func() error{func() error { return Match(t.Context(), layers[0], spec, Tokens(spec, 0, 20)) }, refused},
				func(_ int, call func() error) error { return call() })
			assert.NoError(t, errs[0])
			assert.ErrorContains(t, errs[1], cause)
			assert.NotErrorIs(t, errs[1], parallel.ErrBroken)
			match(t, layers, spec, func(rank int) moe.Input { return Tokens(spec, rank, 5) })
		}
	})
}

func TestRanksThatLoadDifferentlyAllFailAndCanGoOn(t *testing.T) {
	dev, spec, bound := owned(t, reference.Open()), Spec(experts.BF16, 32), parallel.Bound{Tokens: 4}
	var groups []*parallel.Group
	for _, transport := range connect(2) {
		groups = append(groups, owned(t, Must(parallel.Join(dev, transport, parallel.Options{}))))
	}
	const differs = "rank 1 loads another layer, placement or bound than rank 0"
	for _, odd := range []struct {
		spec       experts.Spec
		bounds     []parallel.Bound
		own, other string
	}{
		{spec, []parallel.Bound{{Tokens: 5}}, "rank 0 loads another", differs},
		{spec, []parallel.Bound{{Tokens: 4, Type: experts.BF16}}, "rank 0 loads another", differs},
		{spec, []parallel.Bound{bound, {}}, "rank 0 loads another", differs},
		{Spec(experts.BF16, 64), []parallel.Bound{bound}, "rank 0 loads another", differs},
		{spec, []parallel.Bound{{Tokens: -1}}, "the bound is -1 tokens", "rank 1 failed to load"},
		{spec, []parallel.Bound{{Tokens: 4, Slots: 257}}, "the bound is 257 slots", "rank 1 failed to load"},
		{spec, []parallel.Bound{{Tokens: 4, PerMachine: 3}}, "does not divide the 2 ranks", "rank 1 failed to load"},
		{spec, []parallel.Bound{{Tokens: 4, Pieces: 5}}, "5 pieces, want up to 4", "rank 1 failed to load"},
		{spec, []parallel.Bound{{Tokens: 4, Type: experts.F16}}, "want f32 or bf16", "rank 1 failed to load"},
		{Spec(experts.F32, 32), []parallel.Bound{{Tokens: 4, Type: experts.BF16}}, "the experts' f32 weights", "rank 1 failed to load"},
	} {
		errs := together(groups, func(rank int, g *parallel.Group) (err error) {
			if rank == 0 {
				_, err = g.LoadBounded(t.Context(), spec, nil, bound)
			} else {
				_, err = g.LoadBounded(t.Context(), odd.spec, nil, odd.bounds...)
			}
			return err
		})
		assert.ErrorContains(t, errs[0], odd.other)
		assert.ErrorContains(t, errs[1], odd.own)
	}
	assert.NoError(t, errors.Join(together(groups, func(rank int, g *parallel.Group) error {
		return Match(t.Context(), owned(t, Must(Load(t.Context(), g, spec, nil, bound))), spec, Tokens(spec, rank, 4))
	})...))
}

func TestLayersOfSeveralBoundsShareWeightsUntilTheLastIsClosed(t *testing.T) {
	spec := Spec(experts.F32, 32)
	group := owned(t, Must(parallel.Join(owned(t, reference.Open()), connect(1)[0], parallel.Options{})))
	layers := Must(group.LoadBounded(t.Context(), spec, nil, parallel.Bound{Tokens: 2}, parallel.Bound{}, parallel.Bound{Tokens: 9}))
	for _, layer := range layers {
		require.NoError(t, Match(t.Context(), layer, spec, Tokens(spec, 0, 2)))
		require.NoError(t, layer.Close())
	}
	require.NoError(t, group.Close())
	_, err := group.LoadBounded(t.Context(), spec, nil, parallel.Bound{Tokens: 2})
	assert.ErrorIs(t, err, experts.ErrClosed)
}

func TestUnderABoundALostRankGivesTheOthersAnErrorAndNoOutput(t *testing.T) {
	dev, spec := owned(t, reference.Open()), Spec(experts.F32, 32)
	for step := range 3 {
		transports := connect(3)
		transports[1] = &Faulty{Transport: transports[1], After: 1 + step, Fault: func() error { return errors.New("the link is down") }}
		ctx, cancel := context.WithCancel(t.Context())
		together(load(t, site{dev, parallel.Bound{Tokens: 20}}, transports, spec, nil), func(_ int, l *moe.Layer) error {
			y, err := output(ctx, l, experts.F32, 32)
			time.AfterFunc(100*time.Millisecond, cancel) // in place of the others' timeout
			assert.Nil(t, y)
			assert.Error(t, err)
			return nil
		})
		cancel()
	}
}

func TestUnderABoundRanksThatCallDifferentLayersAreBroken(t *testing.T) {
	dev, spec, bound := owned(t, reference.Open()), Spec(experts.F32, 32), parallel.Bound{Tokens: 20}
	together(connect(2), func(rank int, transport parallel.Transport) error {
		layers := Must(owned(t, Must(parallel.Join(dev, transport, parallel.Options{}))).LoadBounded(t.Context(), spec, nil, bound, bound))
		y, err := output(t.Context(), layers[rank], experts.F32, 32)
		assert.Nil(t, y)
		assert.ErrorIs(t, err, parallel.ErrBroken)
		assert.ErrorContains(t, err, "runs another layer")
		return nil
	})
}

func TestRowsOfBF16StayWithinTheLimitOfTheWeights(t *testing.T) {
	onEachDevice(t, func(t *testing.T, dev *experts.Device) {
		spec := Spec(experts.BF16, 64)
		input := func(rank int) moe.Input { return Tokens(spec, rank, 30) }
		for rank, y := range outputs(t, load(t, site{dev, parallel.Bound{Tokens: 30, Type: experts.BF16}}, connect(4), spec, nil), input) {
			_, err := accuracy.Check(y, Whole(t.Context(), spec, input(rank)).Y, spec.Hidden, accuracy.LayerLimit("cpu", experts.BF16))
			assert.NoError(t, err)
		}
	})
}

// sized lists the bytes of each exchange that a rank sends.
type sized struct {
	parallel.Transport
	bytes []int
	peers [6]int // the bytes for each
}

func (c *sized) Exchange(ctx context.Context, s *experts.Stream, sends, receives []parallel.Message) error {
	total := 0
	for _, m := range sends {
		size := m.Data.Type().Bytes(m.Data.Len())
		total, c.peers[m.Peer] = total+size, c.peers[m.Peer]+size
	}
	c.bytes = append(c.bytes, total)
	return c.Transport.Exchange(ctx, s, sends, receives)
}

func TestUnderABoundEveryCallSendsTheSameBytes(t *testing.T) {
	const ranks, hidden, slots, seal = 2, 32, 3, 32
	const out, back = ranks * (2*hidden + 8*slots), ranks * 2 * hidden // for each token
	spec := Spec(experts.BF16, hidden)
	for bound, want := range map[int][]int{
		5:    {5 * out, 5 * back, ranks * seal},
		1283: {427 * out, 427 * out, 429*out + 427*back, 427 * back, 429 * back, ranks * seal}, // in three pieces
	} {
		transports := connect(ranks)
		first := &sized{Transport: transports[0]}
		transports[0] = first
		layers := load(t, site{owned(t, reference.Open()), parallel.Bound{Tokens: bound, Type: experts.BF16}}, transports, spec, nil)
		first.bytes = nil
		for _, tokens := range []int{0, 5} {
			outputs(t, layers, func(rank int) moe.Input { return Tokens(spec, rank, tokens) })
		}
		assert.Equal(t, slices.Repeat(want, 2), first.bytes)
	}
}

func TestATokenCrossesTheNetworkOnceForEachMachine(t *testing.T) {
	const tokens, hidden, seal = 5, 32, 32
	const batch = tokens * (4*hidden + 8*3 + 4*hidden) // out and back
	onEachDevice(t, func(t *testing.T, dev *experts.Device) {
		spec, transports := Spec(experts.F32, hidden), connect(6)
		second := &sized{Transport: transports[1]}
		transports[1] = second
		layers := load(t, site{dev, parallel.Bound{Tokens: tokens, PerMachine: 3}}, transports, spec, nil)
		clear(second.peers[:])
		match(t, layers, spec, func(rank int) moe.Input { return Tokens(spec, rank, rank) })
		assert.Equal(t, [6]int{2*batch + seal, 3*batch + seal, 2*batch + seal, seal, batch + seal, seal}, second.peers)
	})
}
