package cuda

import (
	"errors"
	"fmt"
	"time"

	"github.com/edsrzf/mmap-go"

	"github.com/moe/moe/cuda/driver"
	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/paging"
)

// pinned is host memory that kernels and asynchronous copies reach.
type pinned struct {
	memory
	host mmap.MMap
}

func (b *backend) Pin(bytes int) ([]byte, experts.Memory, error) {
	host, err := mmap.MapRegion(nil, bytes, mmap.COPY, mmap.ANON, 0)
	p := &pinned{memory: memory{backend: b}, host: host}
	if err == nil {
		if p.pointer, err = b.gpu.Pin(host); err != nil {
			err = errors.Join(err, host.Unmap())
		}
	}
	if err != nil {
		return nil, nil, fmt.Errorf("pinning %d bytes of host memory: %w", bytes, err)
	}
	p.size.Store(int64(bytes))
	b.live.Store(p, nil)
	return host, p, nil
}

// Close, which closing the device calls, leaves the bytes mapped for whoever still reads them.
func (p *pinned) Close() error {
	if p.size.Swap(0) == 0 {
		return nil
	}
	p.backend.live.Delete(p)
	return p.backend.gpu.Unpin(p.host)
}

func (p *pinned) Free() error {
	if p.host == nil {
		return nil
	}
	return errors.Join(p.Close(), p.host.Unmap())
}

// UploadRate takes the best of a few copies, since the first wakes the bus.
func (b *backend) UploadRate(q experts.Queue) (rate float64, err error) {
	const bytes, copies = 16 << 20, 4
	_, src, err := b.Pin(bytes)
	if err != nil {
		return 0, err
	}
	defer func() { err = errors.Join(err, src.Free()) }()
	dst, err := b.alloc(bytes)
	if err != nil {
		return 0, err
	}
	stream := q.(*queue).stream
	for i := 0; i < copies && err == nil; i++ {
		start := time.Now()
		err = errors.Join(b.gpu.CopyAsync(stream, dst.pointer, pointer(src.Address()), driver.Rows{Count: 1, Bytes: bytes}), b.gpu.SyncStream(stream))
		rate = max(rate, bytes/time.Since(start).Seconds())
	}
	return rate, errors.Join(err, dst.Free())
}

// fence is an event.
type fence struct {
	backend *backend
	event   driver.Event
}

func (b *backend) NewFence() (paging.Fence, error) {
	event, err := b.gpu.NewFence()
	if err != nil {
		return nil, err
	}
	f := &fence{b, event}
	b.live.Store(f, nil)
	return f, nil
}

func (f *fence) Set(q experts.Queue) error  { return f.backend.gpu.Record(f.event, q.(*queue).stream) }
func (f *fence) Hold(q experts.Queue) error { return f.backend.gpu.Await(q.(*queue).stream, f.event) }
func (f *fence) Reached() (bool, error)     { return f.backend.gpu.Reached(f.event) }
func (f *fence) Wait() error                { return f.backend.gpu.SyncEvent(f.event) }

func (f *fence) Close() error {
	if _, live := f.backend.live.LoadAndDelete(f); !live {
		return nil
	}
	return f.backend.gpu.DestroyEvent(f.event)
}
