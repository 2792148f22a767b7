// Package cuda runs layers on NVIDIA GPUs of compute capability 8.0 and later, with kernels that are embedded.
//
// It needs a driver and no toolkit, and a program that imports it still runs on a machine without a GPU:
// only [Open] fails there. A [Device] works on its own buffers and streams, or on the caller's.
//
// Once a stream has run a batch, the same call again allocates nothing and never waits for the GPU, and can be
// captured in a CUDA graph. The graph stays valid until the stream or the layer is closed, and must not
// run at the same time as other work of that stream, whose scratch memory it shares.
package cuda

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/moe/moe/cuda/driver"
	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/kernels"
)

// Options chooses a GPU and how to use it. The zero value takes the first GPU's primary context.
type Options struct {
	Ordinal int
	Driver  driver.Driver  // nil means [driver.Load]
	Context driver.Context // a context of the caller's to work in
	// Portable makes a Hopper GPU run the kernels that other GPUs run.
	Portable bool
	// ScratchLimit bounds the bytes of scratch memory that one operation uses; larger batches run in parts.
	// 0 means 4 GiB. A stream takes what it needs in powers of two, and keeps its earlier blocks for the
	// sake of captured graphs, so it holds less than three times the limit.
	ScratchLimit int
	// Uploaded, if set, is called as weights are copied to the GPU, with the bytes of each copy.
	Uploaded func(bytes int)
}

// Device is an [experts.Device] that can also wrap the caller's memory and streams.
type Device struct {
	*experts.Device
	backend *backend
}

// Open opens a GPU.
func Open(options Options) (*Device, error) {
	if options.ScratchLimit < 0 {
		return nil, fmt.Errorf("the scratch limit is %d bytes", options.ScratchLimit)
	}
	if options.Driver == nil {
		var err error
		if options.Driver, err = driver.Load(); err != nil {
			return nil, err
		}
	}
	gpu, err := options.Driver.Open(options.Ordinal, options.Context)
	if err != nil {
		return nil, err
	}
	b := &backend{
		gpu:          gpu,
		properties:   gpu.Properties(),
		target:       kernels.Portable,
		scratchLimit: cmp.Or(options.ScratchLimit, min(4<<30, maxInt)),
		uploaded:     options.Uploaded,
		tuning:       defaultTuning,
	}
	p := b.properties
	if p.Major < 8 {
		return nil, errors.Join(fmt.Errorf("%s has compute capability %d.%d, and 8.0 or later is needed", p.Name, p.Major, p.Minor), gpu.Close())
	}
	if p.Major == 9 && p.Minor == 0 && !options.Portable {
		b.target = kernels.Hopper
	}
	// Past 8.x the driver compiles the portable kernels' PTX, which must not be newer than it.
	if v := p.DriverVersion; b.target == kernels.Portable && p.Major > 8 && v < 12090 {
		return nil, errors.Join(fmt.Errorf("on %s an NVIDIA driver for CUDA 12.9 or later (release 575 or later) is needed, but this one is for CUDA %d.%d",
			p.Name, v/1000, v%1000/10), gpu.Close())
	}
	return &Device{experts.NewDevice(b), b}, nil
}

// GPU returns the driver calls of the device's context, for events, graphs and raw memory.
func (d *Device) GPU() driver.GPU { return d.backend.gpu }

// Wrap returns a dense buffer over the caller's device memory, which it borrows. Slice it for strided views.
func (d *Device) Wrap(p driver.Pointer, t experts.Type, shape ...int) (experts.Buffer, error) {
	if size := t.Bytes(1); size > 0 && uintptr(p)%uintptr(size) != 0 {
		return experts.Buffer{}, fmt.Errorf("address %#x is not aligned for %v", p, t)
	}
	block := &memory{backend: d.backend, pointer: p, borrowed: true}
	if p != 0 {
		size, err := d.backend.gpu.Extent(p)
		if err != nil {
			return experts.Buffer{}, err
		}
		block.size.Store(int64(size))
	}
	return experts.NewBuffer(block, t, shape...)
}

// WrapStream returns a stream that queues its work on the caller's, which it borrows. 0 is the default stream.
func (d *Device) WrapStream(s driver.Stream) (*experts.Stream, error) {
	return d.WrapQueue(func() (experts.Queue, error) { return d.backend.newQueue(s, true) })
}

// Handle returns the driver's handle of a stream.
func Handle(s *experts.Stream) (driver.Stream, error) {
	if s != nil {
		if q, ok := s.Queue().(*queue); ok {
			return q.stream, nil
		}
	}
	return 0, errors.New("this is not an open CUDA stream")
}

// Address returns the device address of a buffer's first element.
func Address(b experts.Buffer) (driver.Pointer, error) {
	block, _ := b.Memory()
	if _, ok := block.(*memory); !ok {
		return 0, fmt.Errorf("%v is not in CUDA memory", b)
	}
	return addressOf(b), nil
}
