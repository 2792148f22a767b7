package webgpu

import (
	"iter"
	"slices"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/experts/webgpu/internal/wgpu"
)

// pieceBytes bounds what passes between host and device at a time, and so the memory in between.
func (b *backend) pieceBytes() int { return min(32<<20, b.limits.Binding-wgpu.Alignment) }

// Copy goes by pieces that each fit a binding. WebGPU itself moves only whole, consecutive words, so anything
// else passes through a dense buffer and a shader.
func (q *queue) Copy(dst, src experts.Buffer) error {
	q.copy(dst, src)
	return q.done()
}

func (q *queue) copy(dst, src experts.Buffer) {
	if q.err != nil || dst.Len() == 0 {
		return
	}
	t := dst.Type()
	switch {
	case max(span(dst), span(src)) > q.pieceBytes():
		shape := dst.Shape()
		axis := slices.IndexFunc(shape, func(n int) bool { return n > 1 })
		middle := shape[axis] / 2
		if axis == len(shape)-1 {
			middle = roundUp(middle, 4*t.Block())
		}
		q.copy(q.keep(dst.Slice(axis, 0, middle)), q.keep(src.Slice(axis, 0, middle)))
		q.copy(q.keep(dst.Slice(axis, middle, shape[axis])), q.keep(src.Slice(axis, middle, shape[axis])))
	case src.OnHost() && inWords(dst):
		q.write(dst, q.gather(src))
	case src.OnHost():
		staging := q.temporary(stagingRole, t, dst.Shape()...)
		q.write(staging, q.gather(src))
		q.move(dst, staging)
	case dst.OnHost():
		if !inWords(src) {
			staging := q.temporary(stagingRole, t, dst.Shape()...)
			q.move(staging, src)
			src = staging
		}
		q.read(src, func(data []byte) {
			for row := range q.hostRows(dst) {
				data = data[copy(row, data):]
			}
		})
	default:
		q.move(dst, src)
	}
}

func bytesOf(b experts.Buffer) int { return b.Type().Bytes(b.Len()) }

// inWords reports whether a buffer is a run of whole words.
func inWords(b experts.Buffer) bool {
	_, offset := b.Memory()
	return span(b) == bytesOf(b) && offset%4 == 0 && span(b)%4 == 0
}

// rowsOf returns the lengths of a buffer's outer two axes, or 1 where it has none, and the bytes of a row.
func rowsOf(b experts.Buffer) (outer, inner, bytes int) {
	shape := b.Shape()
	last := len(shape) - 1
	bytes = b.Type().Bytes(shape[last])
	shape = append(shape[:last], 1, 1)
	return shape[0], shape[1], bytes
}

// move copies between buffers on the device that each fit a binding.
func (q *queue) move(dst, src experts.Buffer) {
	if q.err == nil {
		outer, inner, bytes := rowsOf(dst)
		q.forEach("copy", [3]int{outer, inner, divideUp(bytes+3, 4)}, []int{bytes}, dst, src)
	}
}

// hostRows yields the memory of a host buffer without its gaps.
func (q *queue) hostRows(b experts.Buffer) iter.Seq[[]byte] {
	data, err := b.Bytes()
	q.fail(err)
	outer, inner, bytes := rowsOf(b)
	if len(data) == bytesOf(b) || err != nil {
		outer, inner, bytes = 1, 1, len(data)
	}
	return func(yield func([]byte) bool) {
		for row := range outer * inner {
			if !yield(data[b.Type().Bytes(row/inner*b.Stride(0)+row%inner*b.Stride(1)):][:bytes]) {
				return
			}
		}
	}
}

// gather returns the bytes of a host buffer, dense and filled up to whole words.
func (q *queue) gather(b experts.Buffer) []byte {
	var data []byte
	size := roundUp(bytesOf(b), 4)
	for row := range q.hostRows(b) {
		if len(row) == size {
			return row
		}
		data = append(slices.Grow(data, size-len(data)), row...)
	}
	return append(data, make([]byte, size-len(data))...)
}

// write fills whole words from the start of a dense buffer, after the pending dispatches.
func (q *queue) write(dst experts.Buffer, data []byte) {
	if q.submit(); q.err == nil {
		buffer, offset := placeOf(dst)
		q.fail(q.gpu.Write(buffer, offset, data))
	}
}

// read waits for the device, and lends use the words that hold a dense buffer.
func (q *queue) read(src experts.Buffer, use func([]byte)) {
	if q.submit(); q.err == nil {
		buffer, offset := placeOf(src)
		q.fail(q.gpu.Read(buffer, offset, roundUp(bytesOf(src), 4), use))
	}
}
