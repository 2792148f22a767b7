package disk

import (
	"context"
	"runtime"
	"slices"
	"sync"
	"unsafe"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/budget"
	"github.com/moe/moe/internal/mapped"
)

// Transient returns a description for a device that copies its weights as it loads them. Each matrix of its banks is read from the disk
// when it is used, and only the latest is kept, so loading takes the memory of a few matrices whatever the size of the layer.
func Transient(spec experts.Spec) (_ experts.Spec, err error) {
	shared := &latest{}
	spec.Banks = slices.Clone(spec.Banks)
	for i := range spec.Banks {
		bank := &spec.Banks[i]
		bank.Experts = slices.Clone(bank.Experts)
		for id := range bank.Experts {
			for _, b := range buffersOf(&bank.Experts[id]) {
				if *b, err = shared.replace(*b); err != nil {
					return experts.Spec{}, err
				}
			}
		}
	}
	if shared.filler, err = newFiller(1, shared.sourceBytes); err != nil {
		return experts.Spec{}, err
	}
	runtime.AddCleanup(shared, func(f *filler) { _ = f.close() }, shared.filler)
	return spec, nil
}

// latest is the contents of the transient memory that was used last. They are on Go's heap, so they stay valid for whoever still holds them.
type latest struct {
	mutex sync.Mutex
	owner *transientMemory
	data  []byte
	err   error

	sourceBytes int // the most that the conversion of one matrix reads
	filler      *filler
}

func (l *latest) replace(b experts.Buffer) (experts.Buffer, error) {
	m := &transientMemory{latest: l, layout: newLayout([]*experts.Buffer{&b}), size: paddedBytes(b)}
	if m.bytes == 0 {
		return b, nil
	}
	l.sourceBytes = max(l.sourceBytes, m.staging.bytes)
	padded, err := experts.NewBuffer(m, b.Type(), b.Dim(0), b.Stride(0))
	if err != nil {
		return b, err
	}
	return padded.Slice(1, 0, b.Dim(1))
}

// transientMemory is a read-only [experts.HostMemory] for one matrix.
type transientMemory struct {
	latest *latest
	layout
	size int
}

func (m *transientMemory) contents() ([]byte, error) {
	l := m.latest
	l.mutex.Lock()
	defer l.mutex.Unlock()
	if l.owner != m {
		l.owner, l.data = m, nil
		l.data, l.err = m.read()
	}
	return l.data, l.err
}

func (m *transientMemory) read() ([]byte, error) {
	frame, err := budget.Make[byte](m.bytes + mapped.Sector)
	if err != nil {
		return nil, err
	}
	frame = frame[-address(frame)%mapped.Sector:]
	if err := m.latest.filler.wait(context.Background(), m.latest.filler.start(&m.layout, frame)); err != nil {
		return nil, err
	}
	return frame[m.views[0].at:][:m.size], nil
}

func address(data []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(data))) }

func (m *transientMemory) Bytes() []byte {
	data, _ := m.contents() // Err reports it
	return data
}

func (m *transientMemory) Err() error {
	_, err := m.contents()
	return err
}

func (m *transientMemory) Size() int              { return m.size }
func (m *transientMemory) Address() uintptr       { return address(m.Bytes()) }
func (m *transientMemory) Owner() experts.Backend { return nil }
func (m *transientMemory) Free() error            { return nil }
func (m *transientMemory) ReadOnly()              {}
