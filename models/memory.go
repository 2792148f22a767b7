package models

import (
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/tensorfile"
)

// lifetime is that of a model's mappings.
type lifetime struct {
	closed  atomic.Bool
	copying sync.RWMutex // read-locked by each copy out of a mapping
}

// end returns once no copy can read the mappings.
func (l *lifetime) end() {
	l.copying.Lock()
	defer l.copying.Unlock()
	l.closed.Store(true)
}

// memory is an [experts.HostMemory] that is empty once its model is closed.
type memory struct {
	life *lifetime
	size int
	data func() []byte
}

func (m *memory) Bytes() []byte {
	if m.life.closed.Load() {
		return nil
	}
	return m.data()
}

func (m *memory) Size() int {
	if m.life.closed.Load() {
		return 0
	}
	return m.size
}

func (m *memory) Address() uintptr       { return uintptr(unsafe.Pointer(unsafe.SliceData(m.Bytes()))) }
func (m *memory) Owner() experts.Backend { return nil }
func (m *memory) Free() error            { return nil }

// window is a matrix inside a tensor: element (i, j) is number start + i·rowStep + j·colStep.
type window struct{ start, rows, cols, rowStep, colStep int }

// matrix returns a view of the mapping if the rows are contiguous, and else a copy that is made on first use.
func (b *Block) matrix(t tensorfile.Tensor, w window) experts.Matrix {
	if b.err != nil || w.rows == 0 || w.cols == 0 {
		return experts.Matrix{}
	}
	typ, life := weightTypes[t.DType], &b.store.life
	m := &memory{life: life}
	pitch, skip := w.cols, 0
	if w.colStep == 1 {
		pitch, skip = w.rowStep, w.start%w.rowStep
		m.data = func() []byte { return t.Data[typ.Bytes(w.start-skip):][:m.size:m.size] }
	} else {
		m.data = sync.OnceValue(func() []byte {
			life.copying.RLock()
			defer life.copying.RUnlock()
			switch {
			case life.closed.Load():
				return nil
			case typ == experts.F32:
				return gather[uint32](t.Data, w)
			}
			return gather[uint16](t.Data, w)
		})
	}
	m.size = typ.Bytes(w.rows * pitch)
	buffer, err := experts.NewBuffer(m, typ, w.rows, pitch)
	if err == nil {
		buffer, err = buffer.Slice(1, skip, skip+w.cols)
	}
	b.fail(err)
	return experts.Matrix{Weights: buffer}
}

// gather copies a window into a dense matrix, a band of rows on each goroutine.
func gather[T uint16 | uint32](data []byte, w window) []byte {
	const bandRows = 256
	size := int(unsafe.Sizeof(T(0)))
	src := unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(data))), len(data)/size)
	dst := make([]T, w.rows*w.cols)
	var bands sync.WaitGroup
	for top := 0; top < w.rows; top += bandRows {
		band := window{w.start + top*w.rowStep, min(bandRows, w.rows-top), w.cols, w.rowStep, w.colStep}
		bands.Go(func() { gatherBand(dst[top*w.cols:], src, band) })
	}
	bands.Wait()
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(dst))), len(dst)*size)
}

// gatherBand takes a few columns at a time, so that each cache line of the source serves all the rows
// that it holds while it is still cached.
func gatherBand[T any](dst, src []T, w window) {
	const tileCols = 32
	for left := 0; left < w.cols; left += tileCols {
		for i := range w.rows {
			row, at := dst[i*w.cols+left:][:min(tileCols, w.cols-left)], w.start+i*w.rowStep+left*w.colStep
			for j := range row {
				row[j] = src[at]
				at += w.colStep
			}
		}
	}
}
