package cuda

import (
	"cmp"
	"fmt"
	"io"

	"github.com/moe/moe/cuda/driver"
	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/kernels"
)

// maxCols keeps the bytes of a packed tile, and the kernels' counts of columns, within 31 bits.
const maxCols = 1 << 26

// prepare loads all of a projection but its matrices.
func (l *loader) prepare(p *projection) {
	if l.err == nil && p.cols > maxCols {
		l.err = fmt.Errorf("a row of weights has %d columns, and the limit on CUDA is %d", p.cols, maxCols)
	}
	if !p.format.plain() {
		l.backend.expect(p.format.module())
	}
	p.codebook = upload(l, p.format.codebook())
}

// projection loads the matrices that p is the outline of.
func (l *loader) projection(p *projection, matrices []experts.Matrix) {
	l.prepare(p)
	f := p.format
	borrowed := func(w experts.Buffer) bool { return !w.OnHost() && !f.packed() }
	var biases []float32
	total, adapterTotal, largest := 0, 0, 0
	for _, m := range matrices {
		if !borrowed(m.Weights) {
			total += storedBytes(m.Weights, f)
		}
		adapterTotal += adapterBytes(m)
		largest, biases = max(largest, unpackedBytes(m)), append(biases, m.Bias...)
	}
	next, bias := l.alloc(&l.blocks, total), upload(l, biases)
	var adapters, unpacked pointer
	if adapterTotal > 0 { // together they lie on few pages
		adapters = l.alloc(&l.blocks, adapterTotal)
	}
	if f.packed() {
		unpacked = l.alloc(&l.temporary, largest)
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
		if adapted(m) {
			l.adapt(entry, m, adapters)
			adapters += pointer(adapterBytes(m))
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
}

// storedBytes returns the room that our copy of a matrix takes.
func storedBytes(w experts.Buffer, f format) int {
	return roundUp(f.bytes(w.Type(), w.Dim(0), w.Dim(1)), alignment)
}

// entryOf describes a copy of a matrix at an address.
func entryOf(m experts.Matrix, f format, data pointer) matrix {
	t, rows, cols := m.Weights.Type(), m.Weights.Dim(0), m.Weights.Dim(1)
	return matrix{data: data, pitch: int64(f.pitch(t, cols)), rows: int32(rows), cols: int32(cols), typ: int32(t), factor: 1, ownFactor: 1}
}

// copyMatrix makes the copy that an entry describes. A quantized matrix passes through room on its way.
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
	rowBytes := t.Bytes(w.Dim(1))
	if pitch > rowBytes {
		if l.err = gpu.MemsetAsync(l.stream, to, 0, w.Dim(0)*pitch); l.err != nil {
			return
		}
	}
	l.err = w.Stage(func(first int, rows experts.Buffer) error {
		data, err := rows.Bytes()
		if err != nil {
			return err
		}
		shape := driver.Rows{Count: rows.Dim(0), Bytes: rowBytes, DstPitch: pitch, SrcPitch: t.Bytes(rows.Stride(0))}
		return gpu.Upload(l.stream, to+pointer(first*pitch), data, shape)
	})
	if l.err == nil && l.backend.uploaded != nil {
		l.backend.uploaded(w.Dim(0) * rowBytes)
	}
}

// loadedWeights is what LoadWeights returns.
type loadedWeights struct {
	projection
	blocks
	experts int
}

func (b *backend) LoadWeights(matrices []experts.Matrix) (_ io.Closer, err error) {
	w := &loadedWeights{projection: outlineProjection(matrices, formatOf(matrices)), experts: len(matrices)}
	w.blocks, err = b.load(func(l *loader) { l.projection(&w.projection, matrices) })
	return w, err
}

func (b *backend) Fuse(plan experts.Plan) (_ io.Closer, err error) {
	if isLatent(plan) {
		return b.fuseLatent(plan)
	}
	var f *fusedLayer
	loaded, err := b.load(func(l *loader) { f = l.fused(plan) })
	if err != nil {
		return nil, err
	}
	f.blocks = loaded
	return f, nil
}

// fused loads a plan that has no latent projections.
func (l *loader) fused(plan experts.Plan) *fusedLayer {
	f, all := outlineLayer(plan)
	if f.allowsFP8 && l.backend.target == kernels.Hopper {
		f.packForFP8()
	}
	l.layer(f, plan)
	for p, span := range f.projections() {
		l.projection(p, span.matrices(all))
	}
	f.allowsFP8 = f.allowsFP8 && !l.spreadScales
	return f
}

// layer loads all of a layer but its projections.
func (l *loader) layer(f *fusedLayer, plan experts.Plan) {
	var columnScales []float32
	if n := plan.RouterNorm; n != nil {
		if columnScales = n.Weights; n.WeightsFirst {
			f.routerNorm.weights = upload(l, n.Weights)
		}
	}
	if n := inputNormOf(plan); n != nil {
		f.inputNorm.weights = upload(l, n.Weights)
	}
	for i, n := range f.expertNorms {
		f.expertNorms[i].weights = upload(l, plan.Groups[n.group].Norm.Weights)
	}
	l.routing(&f.routing, plan.Routers, columnScales, sharedGateOf(plan))
	f.banks = upload(l, banksOf(plan))
}
