// Package parallel spreads the experts of a layer over several ranks, which are usually processes with a GPU each.
//
// Every rank holds the routers, the shared experts, any norms and latent projections, its share of the other experts, and its own tokens. A token goes
// once to each rank that owns any of its experts, and the partial results come back to be summed in float32, in rank
// order. Skipped slots and identity slots never travel. Under a [Bound], every token goes to every rank instead, and
// a call over NCCL needs nothing of the host.
//
// Packages mpi and nccl provide the [Transport].
package parallel

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/moe/moe/experts"
)

// DefaultTimeout is how long a rank waits for the others, unless [Options] says otherwise.
const DefaultTimeout = time.Minute

// ErrBroken is the cause of the error that leaves a group's ranks out of step, and of every later one.
// Such a group and its transport can only be closed.
var ErrBroken = errors.New("the group of ranks is broken")

// Transport moves buffers between ranks. It serves one goroutine at a time.
// A program may supply its own: the interface never gains methods.
type Transport interface {
	// Rank returns this rank's number, and how many there are.
	Rank() (rank, ranks int)
	// Exchange starts all the transfers together, after the stream's work so far, and waits for them. The buffers are
	// dense, not empty, and on the stream's device. The messages from one rank to another, or to itself, are received in
	// the order that they are sent, into buffers of the same size.
	//
	// It gives up when the context ends. After any error it touches the buffers no more.
	Exchange(ctx context.Context, s *experts.Stream, sends, receives []Message) error
}

// Message is a buffer, and the rank that it goes to or comes from.
type Message struct {
	Peer int
	Data experts.Buffer
}

// Options adjusts a group.
type Options struct {
	// Timeout bounds each wait for other ranks, so it must cover the time by which the slowest lags behind.
	// For a call that does not wait, it bounds all the exchanges and the experts together. 0 means [DefaultTimeout].
	Timeout time.Duration
}

// Group is one rank's side of a set of ranks. Its layers share its transport and its buffers, and run one at a time.
type Group struct {
	device      *experts.Device
	transport   Transport
	timeout     time.Duration
	rank, ranks int

	mutex  sync.Mutex
	kept   [purposes]experts.Buffer
	loaded map[uint32]uint32 // how many layers have been loaded with each checksum
	err    error             // why the group is closed or broken

	// For layers with a bound. Graphs may point into this memory, so it stays until the group is closed.
	layouts map[layout]*fixedBuffers
	lasting []experts.Buffer
	spare   experts.Memory // the block of lasting that holds a call's temporaries
	queuing *queuing
}

// Join returns this rank's side of the ranks that a transport connects. The group borrows the device and the transport.
func Join(dev *experts.Device, t Transport, options Options) (*Group, error) {
	if dev == nil || t == nil {
		return nil, errors.New("a group needs a device and a transport")
	}
	g := &Group{device: dev, transport: t, timeout: cmp.Or(options.Timeout, DefaultTimeout), loaded: map[uint32]uint32{}, layouts: map[layout]*fixedBuffers{}}
	switch g.rank, g.ranks = t.Rank(); {
	case g.rank < 0 || g.rank >= g.ranks:
		return nil, fmt.Errorf("the transport says that it is rank %d of %d", g.rank, g.ranks)
	case g.timeout < 0:
		return nil, fmt.Errorf("the timeout %v is negative", g.timeout)
	}
	return g, nil
}

// Close waits for the calls in progress, and releases the group's buffers. Its layers then refuse to run.
// It returns the failure of a queued call, unless another call or a Sync has.
func (g *Group) Close() error {
	if g == nil {
		return nil
	}
	g.mutex.Lock()
	defer g.mutex.Unlock()
	// Freeing waits for the device, while the watchdog can still end a call that has stalled.
	err := errors.Join(free(g.lasting), free(g.kept[:]), g.queuing.Close())
	g.kept, g.lasting, g.queuing, g.err = [purposes]experts.Buffer{}, nil, nil, fmt.Errorf("the group is %w", experts.ErrClosed)
	return err
}

// failure returns why the group is closed or broken, or nil.
func (g *Group) failure() error {
	if g.err == nil && g.queuing != nil {
		g.err = g.queuing.watchdog.tell()
	}
	return g.err
}

// breaks takes a failure that leaves the ranks out of step, and returns the error of this call and of every later one.
func (g *Group) breaks(cause error) error {
	if g.failure() == nil {
		g.err = fmt.Errorf("%w: %w", ErrBroken, cause)
	}
	return g.err
}

func noAnswer(timeout time.Duration) error {
	return fmt.Errorf("no answer within %v: %w", timeout, context.DeadlineExceeded)
}

// await makes an exchange, and waits for it.
func (g *Group) await(ctx context.Context, s *experts.Stream, t transfer) error {
	return g.attempt(ctx, s, t, g.transport.Exchange)
}

// move makes an exchange of a round trip, and waits for it only if the group's calls are not queued.
func (g *Group) move(ctx context.Context, s *experts.Stream, t transfer) error {
	if g.queuing == nil {
		return g.await(ctx, s, t)
	}
	return g.attempt(ctx, s, t, g.queuing.transport.Enqueue)
}

func (g *Group) attempt(ctx context.Context, s *experts.Stream, t transfer, exchange func(context.Context, *experts.Stream, []Message, []Message) error) error {
	ctx, cancel := context.WithTimeoutCause(ctx, g.timeout, noAnswer(g.timeout))
	defer cancel()
	if err := exchange(ctx, s, t.sends, t.receives); err != nil {
		return fmt.Errorf("exchanging %s: %w", t.what, err)
	}
	return nil
}

// purpose names one of the buffers that a group keeps between calls.
type purpose int

const (
	aroundExperts purpose = iota
	noTokenIDs
	headersOut
	headersIn
	picks
	rowsOut
	idsOut
	weightsOut
	rowsIn
	idsIn
	weightsIn
	resultsOut
	resultsIn
	terms
	purposes
)

// matrix returns one of the kept buffers in the given shape, with undefined contents.
func (g *Group) matrix(p purpose, t experts.Type, rows, cols int) (b experts.Buffer, err error) {
	kept := &g.kept[p]
	if kept.IsZero() || kept.Type().Bytes(kept.Len()) < t.Bytes(rows*cols) {
		if err := kept.Free(); err != nil {
			return b, err
		}
		// The room to spare keeps batches of one size, whose routing varies, from allocating again.
		if *kept, err = g.device.Alloc(t, rows+rows/4+1, cols); err != nil {
			return b, err
		}
	}
	memory, _ := kept.Memory()
	return experts.NewBuffer(memory, t, rows, cols)
}

// lastingTemporaries returns a block that is never freed before the group is. Each is at least twice as large as the one before.
func (g *Group) lastingTemporaries(bytes int) (experts.Memory, error) {
	const rowBytes = 1024
	if g.spare != nil {
		if bytes <= g.spare.Size() {
			return g.spare, nil
		}
		bytes = max(bytes, 2*g.spare.Size())
	}
	b, err := g.device.Alloc(experts.U8, bytes/rowBytes+1, rowBytes)
	if err != nil {
		return nil, err
	}
	g.spare, _ = b.Memory()
	g.lasting = append(g.lasting, b)
	return g.spare, nil
}
