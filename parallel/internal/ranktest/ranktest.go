// Package ranktest holds what one rank does in the tests of every transport.
package ranktest

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"slices"
	"time"

	"github.com/moe/moe"
	"github.com/moe/moe/experts"
	"github.com/moe/moe/experts/reference"
	"github.com/moe/moe/internal/accuracy"
	"github.com/moe/moe/internal/synthetic"
	"github.com/moe/moe/parallel"
	"github.com/moe/moe/router"
)

// Must is for values that only a fault of the test itself can deny.
func Must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// Values returns seeded normal values.
func Values(seed uint64, deviation float64, n int) []float32 {
	return Must(Must(synthetic.Gaussian(seed, deviation, experts.F32, n)).Float32s())
}

// Spec returns a layer with five big experts, two identity experts, three small experts and a gated shared expert.
func Spec(t experts.Type, hidden int) experts.Spec {
	seed, deviation := uint64(0), 1/math.Sqrt(float64(hidden))
	matrix := func(rows, cols int) experts.Matrix {
		seed++
		return Must(synthetic.Matrix(seed, 1/math.Sqrt(float64(cols)), t, rows, cols))
	}
	run := func(count, width int) (all []experts.Expert) {
		for range count {
			all = append(all, experts.Expert{Gate: matrix(width, hidden), Up: matrix(width, hidden), Down: matrix(hidden, width)})
		}
		return all
	}
	return experts.Spec{
		Hidden:  hidden,
		Routers: []router.Router{{Experts: 10, TopK: 3, Scale: 2.5, Weights: Values(100, deviation, 10*hidden)}},
		Banks:   []experts.Bank{{Name: "big", Experts: run(5, 64)}, {Name: "identity", Identity: 2}, {Name: "small", Experts: run(3, 32)}},
		Shared:  &run(1, 32)[0], SharedGate: Values(101, deviation, hidden),
	}
}

// Tokens returns a batch that no other rank has.
func Tokens(spec experts.Spec, rank, count int) moe.Input {
	return moe.Input{X: Values(uint64(1000+rank), 1, count*spec.Hidden), Types: synthetic.Types(count, len(spec.Routers))}
}

// Match runs a batch through a rank's layer, and holds the result to that of the whole layer on the reference device.
func Match(ctx context.Context, layer *moe.Layer, spec experts.Spec, in moe.Input) error {
	got, err := layer.Run(ctx, in)
	if err != nil {
		return err
	}
	want := Whole(ctx, spec, in)
	if !slices.Equal(got.IDs, want.IDs) || !slices.Equal(got.Banks, want.Banks) || got.Unfilled != want.Unfilled {
		return fmt.Errorf("the ids are %v, with %d unfilled tokens; want %v, with %d", got.IDs, got.Unfilled, want.IDs, want.Unfilled)
	}
	_, err = accuracy.Check(got.Y, want.Y, spec.Hidden, accuracy.LayerLimit(layer.Device().Kind(), spec.Banks[0].Experts[0].Down.Weights.Type()))
	return err
}

// Whole returns what one process makes of a batch.
func Whole(ctx context.Context, spec experts.Spec, in moe.Input) *moe.Result {
	dev := reference.Open()
	defer dev.Close()
	return Must(Must(moe.New(dev, spec)).Run(ctx, in))
}

// Load loads a rank's share under a bound, or for the zero Bound without waiting for the other ranks.
func Load(ctx context.Context, group *parallel.Group, spec experts.Spec, p parallel.Placement, bound parallel.Bound) (*moe.Layer, error) {
	if bound == (parallel.Bound{}) {
		return group.Load(spec, p)
	}
	layers, err := group.LoadBounded(ctx, spec, p, bound)
	if err != nil {
		return nil, err
	}
	return layers[0], nil
}

// Batches matches batches of several sizes, in which each rank takes a turn at having no tokens. Each batch goes through a layer
// without a bound; and as much of it as fits, through one whose bound is cut into pieces and through one with a small bound.
func Batches(ctx context.Context, dev *experts.Device, transport parallel.Transport) error {
	rank, ranks := transport.Rank()
	group, spec := Must(parallel.Join(dev, transport, parallel.Options{})), Spec(experts.BF16, 96)
	bounds := []parallel.Bound{{}, {Tokens: 65, Pieces: 3}, {Tokens: 7}}
	if ranks%2 == 0 {
		bounds[1].PerMachine = 2
	}
	if dev.Kind() != "reference" { // whose limit no rounding meets
		bounds[2].Type = experts.BF16
	}
	layers, err := group.LoadBounded(ctx, spec, nil, bounds...)
	for turn := 0; turn < ranks+3 && err == nil; turn++ {
		tokens := []int{0, 1, 7, 300, 2, 33, 64}[(turn+rank)%7]
		for i := 0; i < len(layers) && err == nil; i++ {
			if i > 0 {
				tokens = min(tokens, bounds[i].Tokens)
			}
			if err = Match(ctx, layers[i], spec, Tokens(spec, rank, tokens)); err != nil {
				err = fmt.Errorf("%d tokens under the bound %+v: %w", tokens, bounds[i], err)
			}
		}
	}
	for _, layer := range layers {
		err = errors.Join(err, layer.Close())
	}
	return errors.Join(err, group.Close())
}

// Faulty is a transport whose rank meets a fault in place of one exchange.
type Faulty struct {
	parallel.Transport
	After int // exchanges that go well
	Fault func() error
}

// Exchange counts down to the fault.
func (f *Faulty) Exchange(ctx context.Context, s *experts.Stream, sends, receives []parallel.Message) error {
	if f.After--; f.After == -1 {
		return f.Fault()
	}
	return f.Transport.Exchange(ctx, s, sends, receives)
}

// Survive has the last rank die or stall before it returns the results of its second call. On each other rank it prints
// the error of that call, and returns nil only if there is one and the device still works.
func Survive(ctx context.Context, dev *experts.Device, transport parallel.Transport, bound parallel.Bound, timeout time.Duration, stall bool) error {
	rank, ranks := transport.Rank()
	spec := Spec(experts.BF16, 96)
	in := Tokens(spec, rank, 200)
	// The first call has the default timeout, since ranks start at different times.
	if err := Match(ctx, Must(Must(parallel.Join(dev, transport, parallel.Options{})).Load(spec, nil)), spec, in); err != nil {
		return err
	}
	if rank == ranks-1 {
		transport = &Faulty{transport, 2, func() error {
			if stall {
				time.Sleep(time.Hour)
			}
			return Must(os.FindProcess(os.Getpid())).Kill()
		}}
	}
	// Loading under a bound takes one exchange, as the counts do without one.
	layer := Must(Load(ctx, Must(parallel.Join(dev, transport, parallel.Options{Timeout: timeout})), spec, nil, bound))
	start := time.Now()
	_, err := layer.Run(ctx, in)
	if !errors.Is(err, parallel.ErrBroken) {
		return errors.Join(errors.New("the group should be broken"), err)
	}
	took := time.Since(start)
	if err := errors.Join(layer.Close(), Match(ctx, Must(moe.New(dev, spec)), spec, in)); err != nil {
		return err
	}
	fmt.Printf("rank %d survives, told after %v: %v\n", rank, took.Round(time.Millisecond), err)
	return nil
}
