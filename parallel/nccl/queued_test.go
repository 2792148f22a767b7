package nccl

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/moe/moe"
	"github.com/moe/moe/cuda"
	"github.com/moe/moe/cuda/driver"
	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/accuracy"
	"github.com/moe/moe/internal/testkit/gputest"
	"github.com/moe/moe/parallel"
	. "github.com/moe/moe/parallel/internal/ranktest"
)

type graph struct {
	gpu    driver.GPU
	handle driver.Graph
}

func capture(s *experts.Stream, work func() error) (graph, error) {
	gpu, stream := Must(cuda.GPU(s.Device())), Must(cuda.Handle(s))
	if err := gpu.BeginCapture(stream); err != nil {
		return graph{}, err
	}
	failure := work()
	handle, err := gpu.EndCapture(stream)
	return graph{gpu, handle}, errors.Join(failure, err)
}

func (g graph) replay(s *experts.Stream) error {
	return g.gpu.LaunchGraph(g.handle, Must(cuda.Handle(s)))
}

func (g graph) Close() error { return g.gpu.DestroyGraph(g.handle) }

const hidden = 96

// onDevice returns a batch of seeded tokens.
func onDevice(s *experts.Stream, seed, tokens int) experts.Batch {
	x := Must(experts.Wrap(Values(uint64(seed), 1, tokens*hidden), tokens, hidden))
	return experts.Batch{Input: Must(s.Upload(x)), Output: Must(s.Device().Alloc(experts.F32, tokens, hidden))}
}

// replayBatches captures two layers in one graph, for unequal and empty batches. It replays that on another stream with new
// tokens, and holds the results to those of one process, and to the bits of a call outside the graph.
func replayBatches(ctx context.Context, dev *experts.Device, comm *Communicator) error {
	rank, ranks := comm.Rank()
	group, spec := Must(parallel.Join(dev, comm, parallel.Options{})), Spec(experts.BF16, hidden)
	small, large := parallel.Bound{Tokens: 5, Type: experts.BF16}, parallel.Bound{Tokens: 901, Pieces: 3, PerMachine: min(ranks, 2)}
	layers := Must(group.LoadBounded(ctx, spec, nil, small, large))
	s, other := Must(dev.NewStream()), Must(dev.NewStream())
	fetch := func(b experts.Buffer) []float32 { return Must(Must(s.Download(b)).Float32s()) }
	for turn := range 2 {
		batches := []experts.Batch{onDevice(s, 0, []int{5, 0, 1, 3}[(rank+turn)%4]), onDevice(s, 0, []int{0, 901, 40, 460}[(rank+turn)%4])}
		forward := func() error {
			return errors.Join(layers[0].Forward(ctx, s, batches[0]), layers[1].Forward(ctx, s, batches[1]))
		}
		g := Must(capture(s, forward))
		for round := range 2 {
			for _, b := range batches {
				if err := s.Copy(b.Input, onDevice(s, 10*rank+round+1, b.Input.Dim(0)).Input); err != nil {
					return err
				}
			}
			Must(s.Sync())
			if err := g.replay(other); err != nil {
				return err
			}
			Must(other.Sync())
			replayed := [][]float32{fetch(batches[0].Output), fetch(batches[1].Output)}
			if err := forward(); err != nil {
				return err
			}
			Must(s.Sync())
			for i, b := range batches {
				want := Whole(ctx, spec, moe.Input{X: fetch(b.Input)}).Y
				if _, err := accuracy.Check(replayed[i], want, hidden, accuracy.LayerLimit("cuda", experts.BF16)); err != nil {
					return fmt.Errorf("replaying %v: %w", b.Input, err)
				}
				if !slices.Equal(replayed[i], fetch(b.Output)) {
					return fmt.Errorf("a replay of %v has other bits than a call", b.Input)
				}
			}
		}
		if err := g.Close(); err != nil {
			return err
		}
	}
	return errors.Join(layers[0].Close(), layers[1].Close(), group.Close())
}

const shortTimeout = 2 * time.Second

// surviveQueued has rank 1 die, stall, or come late for the second replay of a graph, or for a call. A rank that is left prints the
// error of its Sync, and returns nil only if there is one and its device still works.
func surviveQueued(ctx context.Context, dev *experts.Device, comm *Communicator, fate string) error {
	rank, _ := comm.Rank()
	spec, bound := Spec(experts.BF16, hidden), parallel.Bound{Tokens: 200, PerMachine: 2}
	// The first layer has the default timeout, since ranks start at different times, and NCCL connects them.
	patient := Must(parallel.Join(dev, comm, parallel.Options{}))
	if err := errors.Join(Match(ctx, Must(Load(ctx, patient, spec, nil, bound)), spec, Tokens(spec, rank, 200)), patient.Close()); err != nil {
		return err
	}
	group := Must(parallel.Join(dev, comm, parallel.Options{Timeout: shortTimeout}))
	layer, s := Must(Load(ctx, group, spec, nil, bound)), Must(dev.NewStream())
	batch := onDevice(s, rank, 200)
	forward := func() error { return layer.Forward(ctx, s, batch) }
	g := Must(capture(s, forward))
	if err := g.replay(s); err != nil {
		return err
	}
	Must(s.Sync())
	if rank == 1 {
		time.Sleep(cmp.Or(map[string]time.Duration{"kill": shortTimeout / 4, "late": 3 * shortTimeout / 2}[fate], time.Hour))
		if fate == "kill" {
			return Must(os.FindProcess(os.Getpid())).Kill()
		}
	}
	start := time.Now()
	if fate == "stall-flood" { // so many calls may leave NCCL stuck, so nothing is closed
		for range 2000 {
			_ = forward() // once it fails, so does Sync
		}
		_, err := s.Sync()
		fmt.Printf("rank %d survives, told after %v: %v\n", rank, time.Since(start).Round(time.Millisecond), err)
		os.Exit(0)
	}
	for range 3 {
		next := func() error { return g.replay(s) }
		if fate == "stall-call" {
			next = forward
		}
		if err := next(); err != nil {
			return err
		}
	}
	queued := time.Since(start)
	_, err := s.Sync()
	took := time.Since(start)
	if !errors.Is(err, parallel.ErrBroken) || !errors.Is(forward(), parallel.ErrBroken) || queued > shortTimeout/2 || took > 2*shortTimeout {
		return errors.Join(fmt.Errorf("rank %d should be broken in time; it queued for %v, and was done after %v", rank, queued, took), err)
	}
	if fate == "late" && rank == 0 {
		time.Sleep(shortTimeout) // so that rank 1 finds it alive
	}
	if err := errors.Join(g.Close(), layer.Close(), group.Close(), Match(ctx, Must(moe.New(dev, spec)), spec, Tokens(spec, rank, 9))); err != nil {
		return err
	}
	fmt.Printf("rank %d survives, told after %v: %v\n", rank, took.Round(time.Millisecond), err)
	return nil
}

// mixLayers has the ranks call two layers of one shape in opposite orders, then in the same order, and prints the error of Sync.
func mixLayers(ctx context.Context, dev *experts.Device, comm *Communicator) error {
	rank, _ := comm.Rank()
	group, s := Must(parallel.Join(dev, comm, parallel.Options{})), Must(dev.NewStream())
	layers := Must(group.LoadBounded(ctx, Spec(experts.BF16, hidden), nil, parallel.Bound{Tokens: 4}, parallel.Bound{Tokens: 4}))
	batch := onDevice(s, rank, 4)
	g := Must(capture(s, func() error {
		return errors.Join(layers[rank].Forward(ctx, s, batch), layers[1-rank].Forward(ctx, s, batch), layers[0].Forward(ctx, s, batch))
	}))
	if err := g.replay(s); err != nil {
		return err
	}
	_, err := s.Sync()
	if fmt.Println(err); !errors.Is(err, parallel.ErrBroken) {
		return errors.New("the group should be broken")
	}
	return errors.Join(g.Close(), group.Close())
}

func TestALostRankGivesTheOtherAnErrorAtSync(t *testing.T) {
	t.Parallel()
	for _, fate := range []string{"kill", "stall", "stall-call", "stall-flood", "late"} {
		t.Run(fate, func(t *testing.T) {
			t.Parallel()
			out, err := run(t, 2, "queued-"+fate)
			assert.NoError(t, err)
			assert.Regexp(t, "rank 0 survives.*no answer within 2s", out)
		})
	}
}

// Rank 2 exchanges no rows with rank 1: its tokens get there by way of rank 0.
func TestALostRankGivesAllThreeOthersAnErrorAtSync(t *testing.T) {
	t.Parallel()
	for _, fate := range []string{"kill", "stall"} {
		t.Run(fate, func(t *testing.T) {
			t.Parallel()
			out, err := run(t, 4, "queued-"+fate)
			assert.NoError(t, err)
			assert.Contains(t, out, "rank 0 survives")
		})
	}
}

func TestRanksThatReplayDifferentLayersGetAnErrorAtSync(t *testing.T) {
	t.Parallel()
	out, err := run(t, 2, "mismatch")
	assert.NoError(t, err)
	assert.Contains(t, out, "rank 1 runs another layer")
}

func TestABoundedCallAllocatesNothing(t *testing.T) {
	meter := gputest.NewMeter(t)
	dev, comm := aloneOn(t, meter)
	group, s, ctx := Must(parallel.Join(dev, comm, parallel.Options{})), Must(dev.NewStream()), t.Context()
	defer func() { assert.NoError(t, group.Close()) }()
	for _, layer := range Must(group.LoadBounded(ctx, Spec(experts.BF16, hidden), nil, parallel.Bound{Tokens: 3}, parallel.Bound{Tokens: 901, Pieces: 3})) {
		for _, tokens := range []int{3, 1, 0} {
			batch := onDevice(s, 1, tokens)
			err := layer.Forward(ctx, s, batch)
			meter.Ration(0)
			assert.Zero(t, testing.AllocsPerRun(20, func() { err = errors.Join(err, layer.Forward(ctx, s, batch)) }), "%d tokens", tokens)
			meter.Ration(-1)
			require.NoError(t, err)
			Must(s.Sync())
		}
	}
	assert.ErrorContains(t, comm.Close(ctx), "close the group first")
}
