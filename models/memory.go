package models

import (
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/moe/moe/experts"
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

// buffer returns a view of the mapping if the rows are contiguous, and else a copy.
func (b *Block) buffer(data []byte, typ experts.Type, w window) experts.Buffer {
	if w.colStep != 1 || w.rowStep < w.cols {
		transpose := map[int]func([]byte, window) []byte{1: gather[uint8], 2: gather[uint16], 4: gather[uint32]}[typ.Bytes(1)]
		return b.copied(typ, w.rows, w.cols, func() []byte { return transpose(data, w) })
	}
	skip, size := w.start%w.rowStep, typ.Bytes(w.rows*w.rowStep)
	m := &memory{&b.store.life, size, func() []byte { return data[typ.Bytes(w.start-skip):][:size:size] }}
	buffer, err := experts.NewBuffer(m, typ, w.rows, w.rowStep)
	if err == nil {
		buffer, err = buffer.Slice(1, skip, skip+w.cols)
	}
	b.fail(err)
	return buffer
}

// copied returns a dense matrix that is made from the mapping on first use.
func (b *Block) copied(typ experts.Type, rows, cols int, build func() []byte) experts.Buffer {
	life := &b.store.life
	buffer, err := experts.NewBuffer(&memory{life, typ.Bytes(rows * cols), sync.OnceValue(func() []byte {
		life.copying.RLock()
		defer life.copying.RUnlock()
		if life.closed.Load() {
			return nil
		}
		return build()
	})}, typ, rows, cols)
	b.fail(err)
	return buffer
}

// inBands gives a band of rows to each goroutine.
func inBands(rows int, work func(top, rows int)) {
	const bandRows = 256
	var bands sync.WaitGroup
	for top := 0; top < rows; top += bandRows {
		bands.Go(func() { work(top, min(bandRows, rows-top)) })
	}
	bands.Wait()
}

// gather copies a window into a dense matrix.
func gather[T uint8 | uint16 | uint32](data []byte, w window) []byte {
	size := int(unsafe.Sizeof(T(0)))
	src := unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(data))), len(data)/size)
	dst := make([]T, w.rows*w.cols)
	inBands(w.rows, func(top, rows int) {
		gatherBand(dst[top*w.cols:], src, window{w.start + top*w.rowStep, rows, w.cols, w.rowStep, w.colStep})
	})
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
