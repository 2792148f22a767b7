package cuda

import (
	"errors"
	"io"

	"github.com/moe/moe/cuda/driver"
	"github.com/moe/moe/experts"
	"github.com/moe/moe/kernels"
)

// loader copies constant data to the GPU. After its first failure it does nothing.
type loader struct {
	backend *backend
	stream  driver.Stream
	blocks  blocks
	err     error
}

// load runs fill, waits for its copies and returns their memory. On failure it leaves none behind.
func (b *backend) load(fill func(l *loader)) (blocks, error) {
	stream, err := b.gpu.NewStream()
	if err != nil {
		return nil, err
	}
	l := &loader{backend: b, stream: stream}
	fill(l)
	if err := errors.Join(l.err, b.gpu.SyncStream(stream), b.gpu.DestroyStream(stream)); err != nil {
		return nil, errors.Join(err, l.blocks.Close())
	}
	return l.blocks, nil
}

func (l *loader) alloc(bytes int) pointer {
	if l.err != nil {
		return 0
	}
	block, err := l.backend.alloc(bytes)
	if l.err = err; err != nil {
		return 0
	}
	l.blocks = append(l.blocks, block)
	return block.pointer
}

// upload returns a copy of the values on the GPU, or 0 if there are none.
func upload[T any](l *loader, values []T) pointer {
	data := bytesOf(values)
	to := l.alloc(len(data))
	if to != 0 {
		l.err = l.backend.gpu.Upload(l.stream, to, data, driver.Rows{Count: 1, Bytes: len(data)})
	}
	return to
}

// projection is a table of matrices on the GPU, one for each expert. They keep their row-major layout,
// so borrowed weights run on the same kernels as our own.
type projection struct {
	table      pointer
	experts    int
	rows, cols int // the largest
	// tensorType is the type that all the matrices share, if tensor cores can read them all; else 0.
	tensorType experts.Type
}

func (l *loader) projection(matrices []experts.Matrix) projection {
	p := projection{experts: len(matrices)}
	var biases []float32
	bytes := 0
	for _, m := range matrices {
		if w := m.Weights; w.OnHost() {
			bytes += roundUp(w.Dim(0)*paddedBytes(w.Type(), w.Dim(1)), scratchAlignment)
		}
		biases = append(biases, m.Bias...)
	}
	next, bias := l.alloc(bytes), upload(l, biases)

	table := make([]matrix, len(matrices))
	for i, m := range matrices {
		w := m.Weights
		t, rows, cols := w.Type(), w.Dim(0), w.Dim(1)
		entry := matrix{rows: int32(rows), cols: int32(cols), typ: int32(t)}
		readable := t != experts.F32 && w.Len() > 0
		if w.OnHost() {
			entry.data, entry.pitch = next, int64(paddedBytes(t, cols))
			l.copyPadded(next, w)
			next += pointer(roundUp(rows*int(entry.pitch), scratchAlignment))
		} else {
			v := viewOf(w, 0)
			entry.data, entry.pitch = v.data, max(v.outer, int64(t.Bytes(cols)))
			readable = readable && v.direct(t, cols)
		}
		if len(m.Bias) > 0 {
			entry.bias = bias
			bias += pointer(4 * len(m.Bias))
		}
		if readable && l.backend.target == kernels.Hopper && l.err == nil {
			entry.tensorMap, l.err = l.backend.gpu.EncodeTensorMap(driver.Tiling{
				Data: entry.data, Rows: rows, Cols: cols, Pitch: int(entry.pitch), BoxRows: hopperBoxRows, BoxCols: hopperBoxCols,
			})
		}
		table[i] = entry
		p.rows, p.cols = max(p.rows, rows), max(p.cols, cols)
		if !readable || i > 0 && t != p.tensorType {
			t = 0
		}
		p.tensorType = t
	}
	p.table = upload(l, table)
	return p
}

// copyPadded copies a host matrix into rows that are padded with zeros.
func (l *loader) copyPadded(to pointer, w experts.Buffer) {
	if l.err != nil || w.Len() == 0 {
		return
	}
	t, gpu := w.Type(), l.backend.gpu
	rows := driver.Rows{Count: w.Dim(0), Bytes: t.Bytes(w.Dim(1)), DstPitch: paddedBytes(t, w.Dim(1)), SrcPitch: t.Bytes(w.Stride(0))}
	data, err := w.Bytes()
	if err == nil && rows.DstPitch > rows.Bytes {
		err = gpu.MemsetAsync(l.stream, to, 0, rows.Count*rows.DstPitch)
	}
	if err == nil {
		err = gpu.Upload(l.stream, to, data, rows)
	}
	if l.err = err; err == nil && l.backend.uploaded != nil {
		l.backend.uploaded(rows.Count * rows.Bytes)
	}
}

// weights is what LoadWeights returns.
type weights struct {
	projection
	blocks
}

func (b *backend) LoadWeights(matrices []experts.Matrix) (io.Closer, error) {
	w := &weights{}
	var err error
	w.blocks, err = b.load(func(l *loader) { w.projection = l.projection(matrices) })
	return w, err
}
