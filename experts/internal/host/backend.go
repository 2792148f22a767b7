// Package host is what the back ends that compute in host memory share: all but the products, of experts and of
// routers. Its operations finish before they return, and return their own errors.
package host

import (
	"context"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/experts/internal/pool"
	"github.com/moe/moe/internal/budget"
)

// Backend is the memory and the threads of a device, for a back end to embed.
type Backend struct {
	kind, processor string
	pool            *pool.Pool
	stop            func()
}

// NewBackend returns a back end of the given kind that runs on so many threads.
func NewBackend(kind, processor string, threads int) *Backend {
	p := pool.New(threads)
	b := &Backend{kind, processor, p, sync.OnceFunc(p.Close)}
	runtime.AddCleanup(b, func(stop func()) { stop() }, b.stop)
	return b
}

func (b *Backend) Name() (kind, hardware string) {
	threads := min(b.pool.Threads(), runtime.GOMAXPROCS(0)) // no more take part in a job
	if threads == 1 {
		return b.kind, b.processor + ", 1 thread"
	}
	return b.kind, fmt.Sprintf("%s, %d threads", b.processor, threads)
}

func (b *Backend) OnHost() bool { return true }

// Alloc refuses more than the machine has, for which Go's allocator would end the process.
func (b *Backend) Alloc(bytes int) (experts.Memory, error) {
	if err := budget.Host(bytes); err != nil {
		return nil, err
	}
	block, data := &memory{}, make([]byte, bytes)
	block.data.Store(&data)
	return block, nil
}

func (b *Backend) Close() error {
	b.stop()
	return nil
}

// memory is a block on Go's heap, so freeing it under a running operation harms nothing.
type memory struct{ data atomic.Pointer[[]byte] }

func (m *memory) Bytes() []byte {
	if data := m.data.Load(); data != nil {
		return *data
	}
	return nil
}

func (m *memory) Size() int              { return len(m.Bytes()) }
func (m *memory) Owner() experts.Backend { return nil }
func (m *memory) Address() uintptr       { return uintptr(unsafe.Pointer(unsafe.SliceData(m.Bytes()))) }

func (m *memory) Free() error {
	m.data.Store(nil)
	return nil
}

// Collected closes what the garbage collector releases.
type Collected struct{}

func (Collected) Close() error { return nil }

// Queue is a queue without Route and MulMatID, for a back end's own to embed.
type Queue struct {
	Collected
	*pool.Job
	Threads int
	Report  experts.Report
	kind    string
}

// BaseQueue returns a new queue on the back end's threads.
func (b *Backend) BaseQueue() Queue {
	return Queue{Job: b.pool.NewJob(), Threads: b.pool.Threads(), kind: b.kind}
}

// Spread runs work that cannot be cancelled.
func (q *Queue) Spread(n int, work func(seat, item int)) { _ = q.Run(context.Background(), n, work) }

// rows returns two rows of scratch for each seat.
func (q *Queue) rows(width int) func(seat int) (a, b []float32) {
	bySeat := make([][]float32, q.Threads)
	return func(seat int) (a, b []float32) {
		bySeat[seat] = Resized(bySeat[seat], 2*width)
		return bySeat[seat][:width], bySeat[seat][width:]
	}
}

// Copy is only for buffers outside host memory, which no host device reaches.
func (q *Queue) Copy(dst, src experts.Buffer) error {
	return fmt.Errorf("%s cannot copy %v to %v outside host memory", q.kind, src, dst)
}

func (q *Queue) Sync() (experts.Report, error) {
	report := q.Report
	q.Report = experts.Report{}
	return report, nil
}

// Resized returns a slice of n undefined values, in the memory of s if that has room.
func Resized[T any](s []T, n int) []T {
	if n > cap(s) {
		return make([]T, n, max(n, cap(s)+cap(s)/4))
	}
	return s[:n]
}
