package mpi

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/experts/reference"
	"github.com/moe/moe/internal/testkit/mpitest"
	"github.com/moe/moe/parallel"
	"github.com/moe/moe/parallel/internal/ranktest"
)

var role = flag.String("role", "", "act as a rank")

var bound = flag.Int("bound", 0, "the bound on tokens under which a rank is lost")

func TestMain(m *testing.M) {
	if flag.Parse(); *role == "" {
		os.Exit(m.Run())
	}
	if err := act(context.Background()); err != nil {
		fmt.Println(err)
		os.Exit(1)
	}
}

func act(ctx context.Context) error {
	switch *role {
	case "absent":
		time.Sleep(time.Hour)
	case "impatient":
		var cancel func()
		ctx, cancel = context.WithTimeout(ctx, time.Second)
		defer cancel()
	}
	world, err := Open(ctx)
	if err != nil {
		return err
	}
	dev := reference.Open()
	switch *role {
	case "batches":
		pieceBytes = 10_000
		return errors.Join(ranktest.Batches(ctx, dev, world), world.Close(ctx))
	case "soak":
		return errors.Join(soak(ctx, world, ranktest.Must(dev.NewStream())), world.Close(ctx))
	case "shorter", "longer":
		message := func(peer, n int) []parallel.Message {
			return []parallel.Message{{Peer: peer, Data: ranktest.Must(experts.Wrap(make([]int32, n), n))}}
		}
		if rank, _ := world.Rank(); rank == 0 {
			return world.Exchange(ctx, ranktest.Must(dev.NewStream()), nil, message(1, 3))
		}
		sends := message(0, map[string]int{"shorter": 2, "longer": 4}[*role])
		return errors.Join(world.Exchange(ctx, ranktest.Must(dev.NewStream()), sends, nil), world.Close(ctx))
	case "memory":
		return watchMemory(ctx, world, ranktest.Must(dev.NewStream()))
	case "misuse":
		misuse(ctx, world, ranktest.Must(dev.NewStream()))
		return nil
	}
	err = errors.Join(ranktest.Survive(ctx, dev, world, parallel.Bound{Tokens: *bound}, time.Second, *role == "stall"), world.Close(ctx))
	if *role == "stall" {
		return errors.Join(err, errors.New("failing, so that mpirun ends the stalled rank"))
	}
	return err
}

// soak swaps messages of both of Open MPI's protocols, while the collector runs, and fails if one is wrong or memory is kept.
func soak(ctx context.Context, world *World, s *experts.Stream) error {
	rank, _ := world.Rank()
	var heap [2]runtime.MemStats
	for i := range heap {
		for round := range 1000 {
			n := []int{1, 300, 20_000}[round%3]
			out, in := slices.Repeat([]int32{int32(2*round + rank)}, n), make([]int32, n)
			message := func(values []int32) []parallel.Message {
				return []parallel.Message{{Peer: 1 - rank, Data: ranktest.Must(experts.Wrap(values, n))}}
			}
			if err := world.Exchange(ctx, s, message(out), message(in)); err != nil {
				return err
			}
			if want := int32(2*round + 1 - rank); slices.Min(in) != want || slices.Max(in) != want {
				return fmt.Errorf("message %d is wrong", round)
			}
		}
		runtime.GC()
		runtime.ReadMemStats(&heap[i])
	}
	if grown := int(heap[1].HeapAlloc) - int(heap[0].HeapAlloc); grown > 256<<10 {
		return fmt.Errorf("the heap grew by %d bytes", grown)
	}
	return nil
}

func misuse(ctx context.Context, world *World, s *experts.Stream) {
	square := ranktest.Must(experts.Wrap(make([]int32, 4), 2, 2))
	for _, m := range []parallel.Message{{Peer: 1, Data: square}, {}, {Data: ranktest.Must(square.Slice(1, 0, 1))}} {
		fmt.Println(world.Exchange(ctx, s, []parallel.Message{m}, nil))
	}
	fmt.Println(Open(ctx))
	fmt.Println(world.Close(ctx), world.Close(ctx))
	fmt.Println(world.Exchange(ctx, s, nil, nil))
}

func TestRanksMatchOneProcess(t *testing.T) {
	for _, ranks := range []string{"1", "3"} {
		out, notes, err := mpitest.Run(t, "-n", ranks, os.Args[0], "-role", "batches")
		require.NoError(t, err, "%s%s", out, notes)
	}
}

func TestManyExchangesArriveWholeAndKeepNoMemory(t *testing.T) {
	out, notes, err := mpitest.Run(t, "-n", "2", os.Args[0], "-role", "soak")
	require.NoError(t, err, "%s%s", out, notes)
}

func TestAKilledRankGivesTheOthersAnError(t *testing.T) {
	for _, bound := range []string{"0", "200"} {
		out, notes, _ := mpitest.Run(t, "--enable-recovery", "-n", "3", os.Args[0], "-role", "kill", "-bound", bound) // or mpirun would end them first
		assert.Equal(t, 2, strings.Count(out, "survives"), "%s%s", out, notes)
		assert.Contains(t, out, "exchanging results: waiting for rank 2")
	}
}

func TestAStalledRankGivesTheOtherAnError(t *testing.T) {
	for _, bound := range []string{"0", "200"} {
		out, notes, err := mpitest.Run(t, "-n", "2", os.Args[0], "-role", "stall", "-bound", bound)
		assert.Error(t, err)
		assert.Regexp(t, "rank 0 survives.*exchanging results: waiting for rank 1: no answer within 1s", out, notes)
	}
}

func TestOpenGivesUpOnARankThatNeverStartsMPI(t *testing.T) {
	out, notes, err := mpitest.Run(t, "-n", "1", os.Args[0], "-role", "impatient", ":", "-n", "1", os.Args[0], "-role", "absent")
	assert.Error(t, err)
	assert.Contains(t, out, "starting MPI: context deadline exceeded", notes)
}

func TestAMessageOfAnotherSizeThanItsBufferIsAnError(t *testing.T) {
	for role, cause := range map[string]string{"shorter": "it sent 8 bytes, want 12", "longer": "MPI_ERR_TRUNCATE"} {
		out, notes, err := mpitest.Run(t, "-n", "2", os.Args[0], "-role", role)
		assert.Error(t, err)
		assert.Contains(t, out, "waiting for rank 1: "+cause, notes)
	}
}

func TestMisuseIsRefused(t *testing.T) {
	out, notes, err := mpitest.Run(t, "-n", "1", os.Args[0], "-role", "misuse")
	require.NoError(t, err, notes)
	assert.Equal(t, `a message names rank 1, but there are 1 ranks
the message for rank 0 is no buffer, want a dense buffer that is not empty
the message for rank 0 is i32[2 1], want a dense buffer that is not empty
<nil> this process has initialised MPI before
<nil> <nil>
MPI is closed
`, out)
}
