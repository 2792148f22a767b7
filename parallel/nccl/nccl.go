// Package nccl is a [parallel.Transport] over NVIDIA's NCCL, between GPUs. It sends from and receives into device memory.
//
// It loads libnccl.so.2 at run time, so nothing is needed to build it. NCCL's own environment variables apply;
// with NCCL_COMM_BLOCKING=1, a wait for a lost rank may outlast its context.
package nccl

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/moe/moe/cuda"
	"github.com/moe/moe/experts"
	"github.com/moe/moe/parallel"
	"github.com/moe/moe/parallel/internal/native"
)

// ID names a communicator. One rank makes it, and hands it to the others by any means, such as MPI.
type ID [128]byte

// NewID returns a new ID. Its process listens for the ranks until all have called [Open].
func NewID() (id ID, err error) {
	if err := load(); err != nil {
		return id, err
	}
	err = check(lib.uniqueID(&id))
	return id, err
}

// Communicator is one rank of an NCCL communicator. It serves one goroutine at a time, and any other may abort it.
type Communicator struct {
	device      *experts.Device
	context     uintptr // CUcontext
	rank, ranks int

	busy sync.Mutex            // held while comm is in use
	comm uintptr               // 0 once released
	err  atomic.Pointer[error] // why it is closed or broken

	hooking sync.Mutex
	hooks   []*func(cause error)
}

var _ parallel.Queuer = (*Communicator)(nil)

// Open joins a communicator, and waits for the other ranks until the context ends. Each rank needs a CUDA device of
// its own, in the GPU's primary context, as [cuda.Open] gives by default. Close the communicator before the device.
func Open(ctx context.Context, dev *experts.Device, id ID, rank, ranks int) (*Communicator, error) {
	switch {
	case rank < 0 || rank >= ranks || ranks != int(int32(ranks)):
		return nil, fmt.Errorf("there is no rank %d of %d", rank, ranks)
	case dev.Kind() != "cuda":
		return nil, fmt.Errorf("NCCL needs a cuda device, not %v", dev)
	}
	if err := load(); err != nil {
		return nil, err
	}
	c := &Communicator{device: dev, rank: rank, ranks: ranks}
	if err := c.findContext(); err != nil {
		return nil, err
	}
	if err := c.guarded(func() error {
		var comm uintptr
		result := lib.initRank(&comm, int32(ranks), uniqueID{bytes: id}, int32(rank), nonblocking())
		c.comm = comm
		return c.settle(ctx, result)
	}); err != nil {
		return nil, fmt.Errorf("starting NCCL: %w", err)
	}
	return c, nil
}

func (c *Communicator) findContext() error {
	s, err := c.device.NewStream()
	if err != nil {
		return err
	}
	stream, err := cuda.Handle(s)
	if err == nil {
		err = checkCUDA("cuStreamGetCtx", lib.streamContext(uintptr(stream), &c.context))
	}
	return errors.Join(err, s.Close())
}

// Rank returns this rank's number, and how many there are.
func (c *Communicator) Rank() (rank, ranks int) { return c.rank, c.ranks }

// Exchange does what [parallel.Transport] describes. A failure aborts the communicator, which ends its kernels.
func (c *Communicator) Exchange(ctx context.Context, s *experts.Stream, sends, receives []parallel.Message) error {
	return c.start(ctx, s, sends, receives, func(stream uintptr) (bool, error) {
		result := lib.streamQuery(stream)
		if _, err := c.ready(); err != nil || result == cudaNotReady {
			return false, err
		}
		return true, checkCUDA("cuStreamQuery", result)
	})
}

// Enqueue does what [parallel.Queuer] describes. The first transfer with a rank waits until NCCL has connected the two.
func (c *Communicator) Enqueue(ctx context.Context, s *experts.Stream, sends, receives []parallel.Message) error {
	return c.start(ctx, s, sends, receives, func(uintptr) (bool, error) { return true, nil })
}

// start puts transfers on a stream, and then polls done.
func (c *Communicator) start(ctx context.Context, s *experts.Stream, sends, receives []parallel.Message, done func(stream uintptr) (bool, error)) error {
	all := slices.Concat(sends, receives)
	stream, err := cuda.Handle(s)
	if err := cmp.Or(c.failure(), err, native.Check(c.ranks, all)); err != nil || len(all) == 0 {
		return err
	}
	addresses := make([]uintptr, len(all))
	for i, m := range all {
		if s.Device() != c.device || !c.device.Reaches(m.Data) {
			return fmt.Errorf("the stream and %v must be on the communicator's device", m.Data)
		}
		address, err := cuda.Address(m.Data)
		if addresses[i] = uintptr(address); err != nil {
			return err
		}
	}
	return c.guarded(func() error {
		if err := check(lib.groupStart()); err != nil {
			return err
		}
		var err error
		for i := 0; i < len(all) && err == nil; i++ {
			transfer := lib.recv
			if i < len(sends) {
				transfer = lib.send
			}
			err = check(transfer(addresses[i], uintptr(native.Size(all[i])), byteType, int32(all[i].Peer), c.comm, uintptr(stream)))
		}
		if result := lib.groupEnd(); err == nil {
			err = c.settle(ctx, result) // only then are the kernels on the stream
		}
		if err != nil {
			return err
		}
		return native.Poll(ctx, func() (bool, error) { return done(uintptr(stream)) })
	})
}

// settle waits until a call that returned the result has taken effect.
func (c *Communicator) settle(ctx context.Context, result int32) error {
	if err := check(result); err != nil {
		return err
	}
	return native.Poll(ctx, c.ready)
}

func (c *Communicator) ready() (bool, error) {
	var state int32
	if err := cmp.Or(c.failure(), check(lib.asyncError(c.comm, &state))); err != nil {
		return false, err
	}
	return state == 0, check(state)
}

// current runs f on one thread with the device's context current. NCCL finds its GPU that way, and keeps a group of calls by thread.
func (c *Communicator) current(f func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := checkCUDA("cuCtxPushCurrent", lib.pushContext(c.context)); err != nil {
		return err
	}
	var popped uintptr
	return cmp.Or(f(), checkCUDA("cuCtxPopCurrent", lib.popContext(&popped)))
}

// guarded is current for a communicator that still works, and aborts it if f fails.
func (c *Communicator) guarded(f func() error) error {
	c.busy.Lock()
	err := c.failure()
	if err == nil {
		err = c.current(f)
	}
	c.busy.Unlock()
	if err != nil {
		return errors.Join(err, c.abort(err))
	}
	return nil
}

// Close releases the communicator, which waits for the other ranks until the context ends. Close its groups first.
// NCCL also waits until every graph that holds its transfers has been destroyed.
func (c *Communicator) Close(ctx context.Context) error {
	if c == nil || c.device == nil || c.failure() != nil {
		return nil
	}
	if c.hooked() { // NCCL would wait for the group's graphs
		return errors.New("a group with a bound still uses the communicator: close the group first")
	}
	err := c.guarded(func() error {
		if err := c.settle(ctx, lib.finalize(c.comm)); err != nil {
			return err
		}
		comm := c.comm
		c.comm = 0
		return check(lib.destroy(comm))
	})
	if c.err.Store(new(fmt.Errorf("the communicator is %w", experts.ErrClosed))); err != nil {
		return fmt.Errorf("finalising NCCL: %w", err)
	}
	return nil
}
