package cuda

import (
	"errors"
	"fmt"

	"github.com/moe/moe/cuda/driver"
	"github.com/moe/moe/experts"
)

func backendOf(dev *experts.Device) (*backend, error) {
	b, ok := dev.Backend().(*backend)
	if !ok {
		return nil, fmt.Errorf("a device from cuda.Open is needed, not %v", dev)
	}
	return b, nil
}

// GPU returns the driver calls of a device's context, for events, graphs and raw memory. They serve until the device is closed.
func GPU(dev *experts.Device) (driver.GPU, error) {
	b, err := backendOf(dev)
	if err != nil {
		return nil, err
	}
	return b.gpu, nil
}

// Wrap returns a dense buffer over the caller's device memory, which it borrows. Slice it for strided views.
func Wrap(dev *experts.Device, p driver.Pointer, t experts.Type, shape ...int) (experts.Buffer, error) {
	b, err := backendOf(dev)
	if err != nil {
		return experts.Buffer{}, err
	}
	if size := t.Bytes(1); size > 0 && uintptr(p)%uintptr(size) != 0 {
		return experts.Buffer{}, fmt.Errorf("address %#x is not aligned for %v", p, t)
	}
	block := &memory{backend: b, pointer: p, borrowed: true}
	if p != 0 {
		size, err := b.gpu.Extent(p)
		if err != nil {
			return experts.Buffer{}, err
		}
		block.size.Store(int64(size))
	}
	return experts.NewBuffer(block, t, shape...)
}

// WrapStream returns a stream that queues its work on the caller's, which it borrows. 0 is the default stream.
func WrapStream(dev *experts.Device, s driver.Stream) (*experts.Stream, error) {
	b, err := backendOf(dev)
	if err != nil {
		return nil, err
	}
	return dev.WrapQueue(func() (experts.Queue, error) { return b.newQueue(s, true) })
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
