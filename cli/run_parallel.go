package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"time"

	"github.com/moe/moe"
	"github.com/moe/moe/cli/internal/stats"
	"github.com/moe/moe/experts"
	"github.com/moe/moe/experts/reference"
	"github.com/moe/moe/parallel"
	"github.com/moe/moe/parallel/mpi"
	"github.com/moe/moe/parallel/nccl"
)

// parallelFlags spread a layer over the processes that mpirun starts.
type parallelFlags struct {
	Parallel    string         `group:"Expert parallelism" help:"Under mpirun, give each rank a share of the experts and of the tokens, and exchange rows over mpi or nccl." placeholder:"mpi|nccl"`
	Balance     string         `group:"Expert parallelism" help:"Place the experts by the loads in this output of moe stats --json, trace or table of counts." placeholder:"FILE"`
	RankTimeout *time.Duration `group:"Expert parallelism" help:"How long a rank waits for the others before it fails (default: 1m)." placeholder:"TIME"`
	RankTokens  *int           `group:"Expert parallelism" help:"Bound each rank's tokens, as a server would: messages get a fixed size, and over nccl no call waits for the host." placeholder:"N"`
	PerMachine  int            `group:"Expert parallelism" help:"With --rank-tokens, how many consecutive ranks share a machine, so that a token crosses the network once for each machine." placeholder:"N"`
}

func (cmd *runCommand) validateParallel() error {
	switch {
	case cmd.Parallel == "" && cmd.parallelFlags != parallelFlags{}:
		return errors.New("--balance, --rank-timeout, --rank-tokens and --per-machine need --parallel")
	case cmd.Parallel == "":
		return nil
	case cmd.Parallel != "mpi" && cmd.Parallel != "nccl":
		return fmt.Errorf("--parallel must be mpi or nccl, not %q", cmd.Parallel)
	case cmd.Parallel == "nccl" && cmd.Device != "auto" && cmd.Device != "cuda":
		return errors.New("--parallel nccl is for --device cuda")
	case cmd.Quantize != "" || cmd.Capacity != nil:
		return errors.New("--parallel does not go with --quantize or --capacity, which need the whole layer or batch on one rank")
	case cmd.offloadFlags != offloadFlags{}:
		return errors.New("--parallel does not go with --gpu-memory: a rank keeps all of its share on its device")
	case cmd.RankTimeout != nil && *cmd.RankTimeout <= 0:
		return errors.New("--rank-timeout must be positive")
	case cmd.RankTokens != nil && *cmd.RankTokens <= 0:
		return errors.New("--rank-tokens must be positive")
	case cmd.PerMachine != 0 && cmd.RankTokens == nil:
		return errors.New("--per-machine needs --rank-tokens")
	}
	return nil
}

// rank is this process among those of mpirun.
type rank struct {
	parallelFlags
	world        *mpi.World
	host         *experts.Stream // for messages in host memory
	index, count int
	timeout      time.Duration
}

// runAsRank is run for one rank. The result is that of all of them on rank 0, and nil on the others.
//
// A rank that fails leaves MPI unfinalised, since that would wait for the others; mpirun ends them when it exits.
func (cmd *runCommand) runAsRank(ctx context.Context, c console, path string, tokens int) (p *pass, err error) {
	r := &rank{parallelFlags: cmd.parallelFlags, timeout: parallel.DefaultTimeout}
	if cmd.RankTimeout != nil {
		r.timeout = *cmd.RankTimeout
	}
	if err := r.bounded(ctx, func(ctx context.Context) (err error) {
		r.world, err = mpi.Open(ctx)
		return err
	}); err != nil {
		return nil, err
	}
	r.index, r.count = r.world.Rank()
	defer func() { err = naming(fmt.Sprint("rank ", r.index), err) }()
	host := reference.Open()
	defer closing(&err, host)
	if r.host, err = host.NewStream(); err != nil {
		return nil, err
	}
	if r.index > 0 {
		c = console{out: io.Discard, err: io.Discard}
	}
	if cmd.rank = r; cmd.Parallel == "nccl" {
		cmd.Device = "cuda"
	}
	if cmd.Device == "cuda" || cmd.Device == "auto" {
		cmd.ordinal = localGPU()
	}
	if p, err = cmd.run(ctx, c, path, tokens); err != nil {
		return nil, err
	}
	if err := r.bounded(ctx, r.world.Close); err != nil || r.index > 0 {
		return nil, err
	}
	return p, nil
}

// localGPU gives the ranks of one machine its CUDA GPUs in turn.
func localGPU() int {
	count, _ := countCUDA() // opening the device reports what is wrong with the driver
	turn, _ := strconv.Atoi(os.Getenv("OMPI_COMM_WORLD_LOCAL_RANK"))
	return turn % max(count, 1)
}

// bounded runs a step that waits for other ranks.
func (r *rank) bounded(ctx context.Context, step func(context.Context) error) error {
	ctx, cancel := context.WithTimeoutCause(ctx, r.timeout, fmt.Errorf("no answer within %v", r.timeout))
	defer cancel()
	return step(ctx)
}

// run passes this rank's share of the tokens through its share of the layer, and on rank 0 completes p.
func (r *rank) run(ctx context.Context, c console, d *device, spec experts.Spec, in moe.Input, p *pass) (err error) {
	placement, err := r.place(ctx, spec, p)
	if err != nil {
		return err
	}
	var transport parallel.Transport = r.world
	if r.Parallel == "nccl" {
		comm, openErr := r.openNCCL(ctx, d.Device)
		if openErr != nil {
			return openErr
		}
		defer func() {
			if err == nil {
				err = r.bounded(ctx, comm.Close)
			}
		}()
		transport = comm
	}
	group, err := parallel.Join(d.Device, transport, parallel.Options{Timeout: r.timeout})
	if err != nil {
		return err
	}
	defer closing(&err, group)
	p.ranks = rankUses(p.layer, placement, r.count)
	loaded := d.loading(c, p.ranks[r.index].Bytes)
	layer, err := r.load(ctx, group, spec, placement, in)
	if loaded(); err != nil {
		return err
	}
	defer closing(&err, layer)
	if _, err := layer.Run(ctx, moe.Input{}); err != nil { // so that the time leaves out the loading of other ranks
		return err
	}
	if err := r.agree(ctx, in); err != nil {
		return err
	}
	tokens, start := len(in.X)/spec.Hidden, time.Now()
	if p.Result, err = layer.Run(ctx, r.share(in, tokens)); err != nil {
		return err
	}
	p.took = time.Since(start)
	if len(in.ReplayIDs) > 0 {
		p.Slots = len(in.ReplayIDs) / tokens // a rank without tokens cannot tell
	}
	return r.collect(ctx, p, placement, tokens)
}

// load takes the tokens of all ranks.
func (r *rank) load(ctx context.Context, group *parallel.Group, spec experts.Spec, placement parallel.Placement, in moe.Input) (*moe.Layer, error) {
	if r.RankTokens == nil {
		return group.Load(spec, placement)
	}
	tokens := len(in.X) / spec.Hidden
	bound := parallel.Bound{Tokens: *r.RankTokens, Slots: len(in.ReplayIDs) / max(tokens, 1), PerMachine: r.PerMachine}
	if most := (tokens + r.count - 1) / r.count; most > bound.Tokens {
		return nil, fmt.Errorf("--rank-tokens is %d, but of %d tokens on %d ranks, one gets %d", bound.Tokens, tokens, r.count, most)
	}
	layers, err := group.LoadBounded(ctx, spec, placement, bound)
	if err != nil {
		return nil, err
	}
	return layers[0], nil
}

func (r *rank) place(ctx context.Context, spec experts.Spec, p *pass) (parallel.Placement, error) {
	if r.Balance == "" {
		return parallel.Even(spec, r.count)
	}
	loads, err := stats.ReadLoads(ctx, r.Balance, p.index, p.layer.IDs())
	if err != nil {
		return nil, fmt.Errorf("--balance: %w", err)
	}
	placement, err := parallel.Balanced(spec, r.count, loads)
	return placement, naming("--balance: "+r.Balance, err)
}

// openNCCL has rank 0 make the communicator's id, and send it over MPI.
func (r *rank) openNCCL(ctx context.Context, dev *experts.Device) (comm *nccl.Communicator, err error) {
	var id nccl.ID
	var sends []parallel.Message
	data, err := experts.WrapBytes(experts.U8, id[:], len(id))
	if err == nil && r.index == 0 {
		id, err = nccl.NewID()
		for peer := range r.count {
			sends = append(sends, parallel.Message{Peer: peer, Data: data})
		}
	}
	if err != nil {
		return nil, err
	}
	err = r.bounded(ctx, func(ctx context.Context) error {
		if err := r.world.Exchange(ctx, r.host, sends, []parallel.Message{{Peer: 0, Data: data}}); err != nil {
			return err
		}
		comm, err = nccl.Open(ctx, dev, id, r.index, r.count)
		return err
	})
	return comm, err
}
