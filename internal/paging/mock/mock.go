// Package mock is a device for tests of offloading on a machine without a GPU. It computes as the reference device does,
// but its queues put off their work for as long as they may, so a missing wait gives a wrong result.
package mock

import (
	"bytes"
	"sync"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/experts/reference"
	"github.com/moe/moe/internal/paging"
)

// Backend is the mock. Set its fields before opening a device, or while that is idle.
type Backend struct {
	// Free is what the device says is free.
	Free int
	// EagerCopies runs uploads as soon as they are queued, ahead of the work that was queued elsewhere.
	EagerCopies bool
	// FastBus makes the device say that uploads take almost no time, and not almost for ever.
	FastBus bool
	// Captures makes every queue say that it is being captured.
	Captures bool
	// Fail, if set, is asked before every allocation and every copy.
	Fail func() error

	experts.Backend
	mutex  sync.Mutex
	queues map[*queue]bool
	held   int
}

var _ paging.Backend = (*Backend)(nil)

// Open returns a device that the mock is behind.
func (b *Backend) Open() *experts.Device {
	if b.Backend == nil {
		b.Backend, b.queues = reference.Open().Backend(), map[*queue]bool{}
	}
	return experts.NewDevice(b)
}

// Held returns the bytes that are allocated, pinned ones included.
func (b *Backend) Held() int {
	b.mutex.Lock()
	defer b.mutex.Unlock()
	return b.held
}

func (b *Backend) fail() error {
	if b.Fail == nil {
		return nil
	}
	return b.Fail()
}

// Name gives a kind whose limits of error are a GPU's.
func (b *Backend) Name() (kind, hardware string) { return "cuda", "mock" }

// memory starts as NaN, and becomes that again when it is freed.
type memory struct {
	experts.HostMemory
	backend *Backend
	waits   bool // for the queues, when it is freed
}

func (b *Backend) alloc(size int, waits bool) (*memory, error) {
	if err := b.fail(); err != nil {
		return nil, err
	}
	block, err := b.Backend.Alloc(size)
	if err != nil {
		return nil, err
	}
	m := &memory{block.(experts.HostMemory), b, waits}
	b.mutex.Lock()
	defer b.mutex.Unlock()
	b.held += m.poison()
	return m, nil
}

func (m *memory) poison() int { return copy(m.Bytes(), bytes.Repeat([]byte{0xff}, m.Size())) }

func (m *memory) Free() error {
	b := m.backend
	b.mutex.Lock()
	defer b.mutex.Unlock()
	if m.waits {
		b.finish()
	}
	b.held -= m.poison()
	return m.HostMemory.Free()
}

// Alloc implements [experts.Backend].
func (b *Backend) Alloc(size int) (experts.Memory, error) {
	m, err := b.alloc(size, true)
	if err != nil {
		return nil, err
	}
	return m, nil
}

// Pin implements [paging.Backend].
func (b *Backend) Pin(size int) ([]byte, experts.Memory, error) {
	m, err := b.alloc(size, false)
	if err != nil {
		return nil, nil, err
	}
	return m.Bytes(), m, nil
}

// FreeBytes implements [paging.Backend].
func (b *Backend) FreeBytes() (int, error) { return b.Free, nil }

// UploadRate implements [paging.Backend].
func (b *Backend) UploadRate(experts.Queue) (float64, error) {
	if b.FastBus {
		return 1e18, nil
	}
	return 1, nil
}

// Capturing implements [paging.Backend].
func (b *Backend) Capturing(experts.Queue) (bool, error) { return b.Captures, nil }
