package cuda

import (
	"errors"
	"io"
	"math"
	"sync"
	"sync/atomic"

	"github.com/moe/moe/cuda/driver"
	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/kernels"
)

const maxInt = math.MaxInt

// backend is one GPU context and everything that was made in it.
type backend struct {
	gpu          driver.GPU
	properties   driver.Properties
	target       kernels.Target
	scratchLimit int
	uploaded     func(bytes int)
	tuning       tuning
	library      library
	live         sync.Map // the blocks and queues that Close must release

	// exactScratch gives each part of the scratch memory a block of its own, filled with NaN, so that
	// tests and sanitizers see a read past a part's end or of something never written.
	exactScratch bool
}

func (b *backend) Name() (kind, hardware string) { return "cuda", b.properties.Name }

func (b *backend) OnHost() bool { return false }

func (b *backend) Close() error {
	var err error
	for item := range b.live.Range {
		err = errors.Join(err, item.(io.Closer).Close())
	}
	return errors.Join(err, b.library.close(b.gpu), b.gpu.Close())
}

// memory is a block of device memory.
type memory struct {
	backend  *backend
	pointer  driver.Pointer
	size     atomic.Int64
	borrowed bool
}

func (b *backend) Alloc(bytes int) (experts.Memory, error) {
	block, err := b.alloc(bytes)
	if err != nil {
		return nil, err
	}
	return block, nil
}

func (b *backend) alloc(bytes int) (*memory, error) {
	block := &memory{backend: b}
	if bytes == 0 {
		return block, nil
	}
	var err error
	if block.pointer, err = b.gpu.Alloc(bytes); err != nil {
		return nil, err
	}
	block.size.Store(int64(bytes))
	b.live.Store(block, nil)
	return block, nil
}

func (m *memory) Size() int              { return int(m.size.Load()) }
func (m *memory) Owner() experts.Backend { return m.backend }
func (m *memory) Address() uintptr       { return uintptr(m.pointer) }
func (m *memory) Close() error           { return m.Free() }

// Free waits for the work that is queued on the GPU, as the driver does.
func (m *memory) Free() error {
	if m.borrowed || m.size.Swap(0) == 0 {
		return nil
	}
	m.backend.live.Delete(m)
	return m.backend.gpu.Free(m.pointer)
}

// blocks is memory that is released together.
type blocks []*memory

func (all blocks) Close() error {
	var err error
	for _, block := range all {
		err = errors.Join(err, block.Free())
	}
	return err
}

// addressOf returns where a buffer of this package starts, or 0 for the zero Buffer.
func addressOf(b experts.Buffer) driver.Pointer {
	block, offset := b.Memory()
	if block == nil {
		return 0
	}
	return driver.Pointer(block.Address()) + driver.Pointer(offset)
}

func ceilDiv(a, b int) int { return (a + b - 1) / b }

func roundUp(a, b int) int { return ceilDiv(a, b) * b }
