package models

import (
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/budget"
	"github.com/moe/moe/internal/mapped"
	"github.com/moe/moe/models/tensorfile"
)

// array is a tensor as the engine takes it: the checkpoint's own bytes, or values that are converted from them on first use.
type array struct {
	tensorfile.Tensor
	// convert, if set, writes one row, which is a run of the last axis, and Data is not used. It reads only in, which stands for the sources:
	// their Data may be a copy, and of a stack only one matrix, from which the rows then count.
	convert converter
	sources []tensorfile.Tensor
}

type converter func(dst []byte, row int, in []tensorfile.Tensor)

// converted returns the array of a type and shape whose rows a function makes from some tensors. The first gives its name.
func converted(typ experts.Type, shape []int, convert converter, sources ...tensorfile.Tensor) array {
	return array{tensorfile.Tensor{Name: sources[0].Name, DType: typ.String(), Shape: shape}, convert, sources}
}

// window is a matrix inside an array: element (i, j) is number start + i·rowStep + j·colStep.
type window struct{ start, rows, cols, rowStep, colStep int }

func (w window) last() int { return w.start + (w.rows-1)*w.rowStep + (w.cols-1)*w.colStep }

func (w window) contiguousRows() bool { return w.colStep == 1 && w.rowStep >= w.cols }

// buffer returns a view of the array if it can, and else a copy that is made on first use.
func (b *Block) buffer(a array, typ experts.Type, w window) experts.Buffer {
	if a.convert != nil || !w.contiguousRows() {
		sources, w := a.sourcesOf(w)
		return b.copied(typ, w.rows, w.cols, func(dst []byte, in []tensorfile.Tensor) { a.extract(dst, in, typ, w) }, sources...)
	}
	skip := w.start % w.rowStep
	buffer, err := experts.WrapBytes(typ, a.Data[typ.Bytes(w.start-skip):][:typ.Bytes(w.rows*w.rowStep)], w.rows, w.rowStep)
	if err == nil {
		buffer, err = buffer.Slice(1, skip, skip+w.cols)
	}
	b.fail(err)
	return buffer
}

// extract writes a dense copy of a window, from what [array.sourcesOf] returned.
func (a array) extract(dst []byte, in []tensorfile.Tensor, typ experts.Type, w window) {
	if a.convert == nil {
		gatherBytes(dst, in[0].Data, typ.Bytes(1), w)
		return
	}
	length := w.cols
	if len(a.Shape) > 0 {
		length = a.Shape[len(a.Shape)-1]
	}
	if w.colStep == 1 && w.cols == length && w.start%length == 0 && w.rowStep%length == 0 {
		a.rows(dst, in, typ.Bytes(length), w.start/length, w.rowStep/length)
		return
	}
	first, last := w.start/length, w.last()/length
	w.start -= first * length
	rows := make([]byte, (last-first+1)*typ.Bytes(length))
	a.rows(rows, in, typ.Bytes(length), first, 1)
	gatherBytes(dst, rows, typ.Bytes(1), w)
}

// rows fills dst with converted rows, each of size bytes.
func (a array) rows(dst []byte, in []tensorfile.Tensor, size, first, step int) {
	inBands(len(dst)/size, func(top, rows int) {
		for i := top; i < top+rows; i++ {
			a.convert(dst[i*size:][:size], first+i*step, in)
		}
	})
}

// copied returns a dense, read-only matrix that fill makes from some tensors on first use. fill writes every byte.
func (b *Block) copied(typ experts.Type, rows, cols int, fill func(dst []byte, in []tensorfile.Tensor), sources ...tensorfile.Tensor) experts.Buffer {
	m := &lazyMemory{closed: &b.store.closed, size: typ.Bytes(rows * cols), fill: fill, sources: sources}
	var files mapped.Files
	for _, t := range sources {
		files = files.With(mapped.Holding(t.Data))
	}
	m.build = sync.OnceValues(func() ([]byte, error) {
		data, err := budget.Make[byte](m.size)
		if err == nil {
			err = files.Read(func() error {
				fill(data, sources)
				return nil
			})
		}
		if err != nil {
			return nil, err
		}
		return data, nil
	})
	buffer, err := experts.NewBuffer(m, typ, rows, cols)
	b.fail(err)
	return buffer
}

// lazyMemory is an [experts.HostMemory] that is filled on first use, and is empty once its model is closed.
type lazyMemory struct {
	closed *atomic.Bool
	size   int
	build  func() ([]byte, error)

	fill    func(dst []byte, in []tensorfile.Tensor)
	sources []tensorfile.Tensor
}

func (m *lazyMemory) contents() ([]byte, error) {
	if m.closed.Load() {
		return nil, nil
	}
	data, err := m.build()
	if m.closed.Load() { // meanwhile, which is then the cause of any error
		return nil, nil
	}
	return data, err
}

func (m *lazyMemory) Bytes() []byte {
	data, _ := m.contents() // Err reports it
	return data
}

func (m *lazyMemory) Err() error {
	_, err := m.contents()
	return err
}

func (m *lazyMemory) Size() int {
	if m.closed.Load() {
		return 0
	}
	return m.size
}

func (m *lazyMemory) Address() uintptr       { return uintptr(unsafe.Pointer(unsafe.SliceData(m.Bytes()))) }
func (m *lazyMemory) Owner() experts.Backend { return nil }
func (m *lazyMemory) Free() error            { return nil }
func (m *lazyMemory) ReadOnly()              {}
