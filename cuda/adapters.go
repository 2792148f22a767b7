package cuda

import (
	"slices"

	"github.com/moe/moe/cuda/driver"
	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/half"
)

// A packed matrix may have a low-rank update, and its own order of inputs. Both leave the weights as they are, and take
// a kernel in front of the product: kernels/src/products/adapters.cu.

// adapted reports whether a matrix has either.
func adapted(m experts.Matrix) bool { return m.LowRank != nil || m.Columns != nil }

// paddedRank returns the rank of a matrix's update as the kernels see it, or 0.
func paddedRank(m experts.Matrix) int {
	if m.LowRank == nil {
		return 0
	}
	return roundUp(m.LowRank.A.Dim(0), thinRows)
}

// updateBytes returns the sizes of the two parts of matrix.update.
func updateBytes(m experts.Matrix) (b, a int) {
	return 2 * roundUp(m.Weights.Dim(0), packedTileRows) * paddedRank(m), paddedRank(m) * paddedBytes(experts.BF16, m.Weights.Dim(1))
}

// adapterBytes returns the room that a matrix's update and order take.
func adapterBytes(m experts.Matrix) int {
	b, a := updateBytes(m)
	return roundUp(b+a+4*roundUp(len(m.Columns), 8), alignment)
}

// adapt copies a matrix's update and order to an address, and completes the entry that packing has made.
func (l *loader) adapt(entry *matrix, m experts.Matrix, to pointer) {
	bBytes, aBytes := updateBytes(m)
	data := make([]byte, adapterBytes(m))
	if m.Columns != nil {
		copy(data[bBytes+aBytes:], bytesOf(m.Columns))
		entry.columns = to + pointer(bBytes+aBytes)
	}
	if update := m.LowRank; update != nil {
		rank := paddedRank(m)
		l.encodeRows(data, 2*rank, update.B, nil)
		l.encodeRows(data[bBytes:], aBytes/rank, update.A, m.Columns)
		entry.update, entry.rank, entry.ownFactor, entry.factor = to, int32(rank), entry.factor, 1
	}
	l.put(to, data)
}

// encodeRows writes a floating-point matrix as BF16 rows of the given pitch, with its columns in an order if one is given.
func (l *loader) encodeRows(dst []byte, pitch int, b experts.Buffer, order []int32) {
	values := l.float32s(b)
	if l.err != nil {
		return
	}
	ordered := make([]float32, len(order))
	for row := range slices.Chunk(values, b.Dim(1)) {
		if order != nil {
			for j, input := range order {
				ordered[j] = row[input]
			}
			row = ordered
		}
		half.EncodeBF16(dst, row)
		dst = dst[pitch:]
	}
}

// float32s returns the values of a floating-point matrix that is on the host or on the GPU.
func (l *loader) float32s(b experts.Buffer) (values []float32) {
	if l.err == nil && !b.OnHost() {
		t := b.Type()
		rows := driver.Rows{Count: b.Dim(0), Bytes: t.Bytes(b.Dim(1)), DstPitch: t.Bytes(b.Dim(1)), SrcPitch: t.Bytes(b.Stride(0))}
		data := make([]byte, rows.Count*rows.Bytes)
		if l.err = l.backend.gpu.Download(l.stream, data, addressOf(b), rows); l.err == nil {
			b, l.err = experts.WrapBytes(t, data, b.Shape()...)
		}
	}
	if l.err == nil {
		values, l.err = b.Float32s()
	}
	return values
}
