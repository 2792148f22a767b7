package cuda

import (
	"cmp"
	"fmt"
	"io"

	"github.com/moe/moe/cuda/driver"
	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/kernels"
	"github.com/moe/moe/internal/quant"
)

// maxCols keeps the bytes of a packed tile, and the kernels' counts of columns, within 31 bits.
const maxCols = 1 << 26

// projection is a table of matrices on the GPU, one for each expert. Floating-point weights keep their
// row-major layout, so borrowed ones run on the same kernels as our own. Quantized ones are packed.
type projection struct {
	format     format
	table      pointer
	codebook   pointer
	rows, cols int // the largest
	takesFP8   bool
	ragged     bool // some matrix's columns are no multiple of 8
}

// outline returns a projection that has no table yet.
func (l *loader) outline(matrices []experts.Matrix, f format) projection {
	p := projection{format: f, takesFP8: true, codebook: upload(l, quant.Codebook(f.typ.String()))}
	for _, m := range matrices {
		t, rows, cols := m.Weights.Type(), m.Weights.Dim(0), m.Weights.Dim(1)
		if l.err == nil && cols > maxCols {
			l.err = fmt.Errorf("a row of %v weights has %d columns, and the limit on CUDA is %d", t, cols, maxCols)
		}
		p.takesFP8 = p.takesFP8 && takesFP8(m)
		p.rows, p.cols, p.ragged = max(p.rows, rows), max(p.cols, cols), p.ragged || cols%8 != 0
	}
	return p
}

func (l *loader) projection(matrices []experts.Matrix, f format) projection {
	p := l.outline(matrices, f)
	borrowed := func(w experts.Buffer) bool { return !w.OnHost() && !f.packed() }
	var biases []float32
	total, largest := 0, 0
	for _, m := range matrices {
		if !borrowed(m.Weights) {
			total += storedBytes(m.Weights, f)
		}
		largest, biases = max(largest, unpackedBytes(m)), append(biases, m.Bias...)
	}
	next, bias := l.alloc(&l.blocks, total), upload(l, biases)
	var unpacked pointer
	if f.packed() {
		unpacked = l.alloc(&l.passing, largest)
	}

	table := make([]matrix, len(matrices))
	for i, m := range matrices {
		entry := &table[i]
		if *entry = entryOf(m, f, next); borrowed(m.Weights) {
			v := viewOf(m.Weights, 0)
			entry.data, entry.pitch = v.data, cmp.Or(v.outer, entry.pitch)
		} else {
			l.copyMatrix(entry, m, f, unpacked)
			next += pointer(storedBytes(m.Weights, f))
		}
		if len(m.Bias) > 0 {
			entry.bias = bias
			bias += pointer(4 * len(m.Bias))
		}
		if l.err == nil {
			l.err = l.backend.mapTensor(entry, f)
		}
	}
	p.table = upload(l, table)
	return p
}

// storedBytes returns the room that our copy of a matrix takes.
func storedBytes(w experts.Buffer, f format) int {
	return roundUp(f.bytes(w.Type(), w.Dim(0), w.Dim(1)), scratchAlignment)
}

// entryOf describes a copy of a matrix at an address.
func entryOf(m experts.Matrix, f format, data pointer) matrix {
	t, rows, cols := m.Weights.Type(), m.Weights.Dim(0), m.Weights.Dim(1)
	return matrix{data: data, pitch: int64(f.pitch(t, cols)), rows: int32(rows), cols: int32(cols), typ: int32(t), factor: 1}
}

// copyMatrix makes the copy that an entry describes. Only packing needs the room.
func (l *loader) copyMatrix(entry *matrix, m experts.Matrix, f format, room pointer) {
	if f.packed() {
		l.pack(entry, m, f, room)
	} else {
		l.copyRows(entry.data, int(entry.pitch), m.Weights)
	}
}

// mapTensor completes an entry whose kernel reads it through the tensor memory accelerator.
func (b *backend) mapTensor(entry *matrix, f format) (err error) {
	if !f.plain() && !f.packed() && b.target == kernels.Hopper {
		entry.tensorMap, err = b.gpu.EncodeTensorMap(kernels.Tiling{
			Data: uintptr(entry.data), Rows: int(entry.rows), Cols: int(entry.cols), Pitch: int(entry.pitch), BoxRows: hopperBoxRows, BoxCols: hopperBoxCols,
		})
	}
	return err
}

// copyRows copies a host matrix into rows of the given pitch, padded with zeros.
func (l *loader) copyRows(to pointer, pitch int, w experts.Buffer) {
	if l.err != nil || w.Len() == 0 {
		return
	}
	t, gpu := w.Type(), l.backend.gpu
	rows := driver.Rows{Count: w.Dim(0), Bytes: t.Bytes(w.Dim(1)), DstPitch: pitch, SrcPitch: t.Bytes(w.Stride(0))}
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
	experts int
}

func (b *backend) LoadWeights(matrices []experts.Matrix) (io.Closer, error) {
	w := &weights{experts: len(matrices)}
	var err error
	w.blocks, err = b.load(func(l *loader) { w.projection = l.projection(matrices, formatOf(matrices)) })
	return w, err
}
