// Package host is a back end that computes in host memory, complete but for the grouped product itself.
// Its operations finish before they return, and return their own errors.
package host

import (
	"fmt"
	"runtime"
	"sync/atomic"
	"unsafe"

	"github.com/moe/moe/experts"
)

// Open returns a device of the given kind that runs on so many threads.
func Open(kind string, threads int, multiply func(*Product)) *experts.Device {
	return experts.NewDevice(&backend{kind, threads, multiply})
}

type backend struct {
	kind     string
	threads  int
	multiply func(*Product)
}

func (b *backend) Name() (kind, hardware string) {
	if b.threads == 1 {
		return b.kind, runtime.GOARCH + ", 1 thread"
	}
	return b.kind, fmt.Sprintf("%s, %d threads", runtime.GOARCH, b.threads)
}

func (b *backend) Host() bool { return true }

// maxBlock turns an absurd size into an error: Go's allocator would end the process.
const maxBlock = 1 << 38

func (b *backend) Alloc(bytes int) (experts.Memory, error) {
	if int64(bytes) > maxBlock {
		return nil, fmt.Errorf("%d bytes is more than the %d GiB that a host buffer may have", bytes, maxBlock>>30)
	}
	block, data := &memory{}, make([]byte, bytes)
	block.data.Store(&data)
	return block, nil
}

func (b *backend) NewQueue() (experts.Queue, error) { return &queue{backend: b}, nil }

func (b *backend) Close() error { return nil }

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

// collected closes what the garbage collector releases.
type collected struct{}

func (collected) Close() error { return nil }

type queue struct {
	collected
	backend *backend
	report  experts.Report
}

// Copy is only for buffers outside host memory, which no host device reaches.
func (q *queue) Copy(dst, src experts.Buffer) error {
	return fmt.Errorf("%s cannot copy %v to %v outside host memory", q.backend.kind, src, dst)
}

func (q *queue) Sync() (experts.Report, error) {
	report := q.report
	q.report = experts.Report{}
	return report, nil
}
