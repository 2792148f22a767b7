package nccl

import (
	"bufio"
	"context"
	"encoding/hex"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/semaphore"

	"github.com/moe/moe/cuda"
	"github.com/moe/moe/cuda/driver"
	"github.com/moe/moe/experts"
	"github.com/moe/moe/experts/reference"
	"github.com/moe/moe/internal/testkit/gputest"
	"github.com/moe/moe/parallel"
	"github.com/moe/moe/parallel/internal/ranktest"
)

var (
	role  = flag.String("role", "", "act as a rank")
	join  = flag.String("join", "", "the communicator's id, for every rank but 0")
	index = flag.Int("rank", 0, "the rank to act as")
	count = flag.Int("ranks", 2, "how many ranks there are")
)

func TestMain(m *testing.M) {
	if flag.Parse(); *role == "" {
		os.Exit(m.Run())
	}
	if err := act(context.Background()); err != nil {
		fmt.Println(err)
		os.Exit(1)
	}
}

// act prints the id first on rank 0.
func act(ctx context.Context) error {
	var id ID
	if *join == "" {
		id = ranktest.Must(NewID())
		fmt.Printf("%x\n", id)
	} else {
		id = ID(ranktest.Must(hex.DecodeString(*join)))
	}
	dev := ranktest.Must(cuda.Open(cuda.Options{}))
	if *role == "impatient" {
		var cancel func()
		ctx, cancel = context.WithTimeout(ctx, 2*time.Second)
		defer cancel()
	}
	comm, err := Open(ctx, dev, id, *index, *count)
	if err != nil {
		return err
	}
	switch fate, queued := strings.CutPrefix(*role, "queued-"); {
	case *role == "batches":
		err = errors.Join(ranktest.Batches(ctx, dev, comm), replayBatches(ctx, dev, comm))
	case *role == "mismatch":
		err = mixLayers(ctx, dev, comm)
	case queued:
		err = surviveQueued(ctx, dev, comm, fate)
	default:
		err = ranktest.Survive(ctx, dev, comm, parallel.Bound{}, 2*time.Second, *role == "stall")
	}
	return errors.Join(err, comm.Close(ctx), dev.Close())
}

// needNCCL skips a test without a GPU or NCCL, or fails it if MOE_REQUIRE_GPU or MOE_REQUIRE_NCCL is 1.
func needNCCL(t testing.TB) {
	gputest.Driver(t)
	if err := load(); err != nil && os.Getenv("MOE_REQUIRE_NCCL") != "1" {
		t.Skipf("no NCCL: %v", err)
	}
	require.NoError(t, load())
}

// alone returns the first GPU as the only rank.
func alone(t testing.TB) (*experts.Device, *Communicator) { return aloneOn(t, gputest.Driver(t)) }

func aloneOn(t testing.TB, d driver.Driver) (*experts.Device, *Communicator) {
	needNCCL(t)
	t.Setenv("NCCL_SOCKET_IFNAME", "lo")
	dev := ranktest.Must(cuda.Open(cuda.Options{Driver: d}))
	comm, err := Open(t.Context(), dev, ranktest.Must(NewID()), 0, 1)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, errors.Join(comm.Close(context.Background()), dev.Close())) })
	return dev, comm
}

// processes bounds the ranks that share the GPU. They take turns on it, and a waiting rank uses up its turns,
// so every exchange gets slower with their number.
var processes = semaphore.NewWeighted(8)

// run runs ranks on the first GPU, and returns what rank 0 prints. NCCL allows that only to ranks that claim
// to be on different hosts, so they talk over loopback sockets. The other ranks must succeed too, but for rank 1 if the role loses it.
func run(t *testing.T, ranks int, role string) (string, error) {
	needNCCL(t)
	require.NoError(t, processes.Acquire(t.Context(), int64(ranks)))
	defer processes.Release(int64(ranks))
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	command := func(rank int, id string) *exec.Cmd {
		cmd := exec.CommandContext(ctx, os.Args[0], "-role", role, "-join", id, "-rank", fmt.Sprint(rank), "-ranks", fmt.Sprint(ranks))
		cmd.Env = append(cmd.Environ(), fmt.Sprint("NCCL_HOSTID=host", rank), "NCCL_SOCKET_IFNAME=lo", "NCCL_NET=Socket", "NCCL_DEBUG_FILE=/dev/stderr")
		cmd.Stderr = os.Stderr
		return cmd
	}
	first := command(0, "")
	out := bufio.NewReader(ranktest.Must(first.StdoutPipe()))
	require.NoError(t, first.Start())
	var id string
	_, err := fmt.Fscanln(out, &id)
	require.NoError(t, err)
	loses := strings.Contains(role, "kill") || strings.Contains(role, "stall")
	for rank := 1; rank < ranks && role != "impatient"; rank++ {
		other := command(rank, id)
		other.Stdout = os.Stderr
		require.NoError(t, other.Start())
		defer func() {
			lost := loses && rank == 1
			if lost {
				cancel()
			}
			assert.Equal(t, !lost, other.Wait() == nil, "whether rank %d succeeded", rank)
		}()
	}
	text := string(ranktest.Must(io.ReadAll(out)))
	t.Log(text)
	return text, first.Wait()
}

func TestOneRankMatchesOneProcess(t *testing.T) {
	dev, comm := alone(t)
	require.NoError(t, ranktest.Batches(t.Context(), dev, comm))
	require.NoError(t, replayBatches(t.Context(), dev, comm))

	s, onHost := ranktest.Must(dev.NewStream()), []parallel.Message{{Data: ranktest.Must(experts.Wrap([]int32{1}, 1))}}
	assert.ErrorContains(t, comm.Exchange(t.Context(), s, onHost, onHost), "must be on the communicator's device")
	require.NoError(t, comm.Close(t.Context()))
	assert.ErrorIs(t, comm.Exchange(t.Context(), s, nil, nil), experts.ErrClosed)
}

func TestSeveralRanksMatchOneProcess(t *testing.T) {
	t.Parallel()
	for _, ranks := range []int{2, 4} {
		t.Run(fmt.Sprint(ranks), func(t *testing.T) {
			t.Parallel()
			_, err := run(t, ranks, "batches")
			assert.NoError(t, err)
		})
	}
}

func TestALostRankGivesTheOtherAnErrorAndLeavesItsGPUWorking(t *testing.T) {
	t.Parallel()
	for role, cause := range map[string]string{"kill": "exchanging results", "stall": "exchanging results: no answer within 2s"} {
		t.Run(role, func(t *testing.T) {
			t.Parallel()
			out, err := run(t, 2, role)
			assert.NoError(t, err)
			assert.Regexp(t, "rank 0 survives.*"+cause, out)
		})
	}
}

func TestOpenGivesUpOnARankThatNeverComes(t *testing.T) {
	t.Parallel()
	out, err := run(t, 2, "impatient")
	assert.Error(t, err)
	assert.Contains(t, out, "starting NCCL: context deadline exceeded")
}

func TestOpenRefusesAHostDeviceAndARankOutOfRange(t *testing.T) {
	_, err := Open(t.Context(), reference.Open(), ID{}, 0, 1)
	assert.ErrorContains(t, err, "needs a cuda device")
	_, err = Open(t.Context(), reference.Open(), ID{}, 2, 2)
	assert.ErrorContains(t, err, "no rank 2 of 2")
}
