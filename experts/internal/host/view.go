package host

import (
	"cmp"
	"encoding/binary"

	"github.com/moe/moe/experts"
)

// view addresses the rows of a host buffer, which need not be aligned. Row (i, j) of a matrix is
// the part of row i that starts at column j.
type view struct {
	typ          experts.Type
	data         []byte
	outer, inner int // steps along the first two axes, in bytes
}

func (v view) row(i, j int) []byte {
	if v.data == nil {
		return nil
	}
	return v.data[i*v.outer+j*v.inner:]
}

// load fills dst from the start of a row.
func (v view) load(dst []float32, i, j int) {
	_ = v.typ.Decode(dst, v.row(i, j)) // the stream has checked the type and the shape
}

// store writes src to a row, from the given column on.
func (v view) store(i, j, column int, src []float32) {
	_ = v.typ.Encode(v.row(i, j)[v.typ.Bytes(column):], src) // as in load
}

// storeIDs writes the whole of an I32 matrix with so many columns.
func (v view) storeIDs(ids []int32, slots int) {
	for i, id := range ids {
		binary.LittleEndian.PutUint32(v.row(i/slots, i%slots), uint32(id))
	}
}

// opener gets at the buffers of an operation, and keeps the first error: that memory has been closed.
// A buffer that was left out gives a zero value.
type opener struct{ err error }

func (o *opener) view(b experts.Buffer) view {
	t := b.Type()
	return view{t, open(o, b, b.Bytes), t.Bytes(b.Stride(0)), t.Bytes(b.Stride(1))}
}

func (o *opener) ints(b experts.Buffer) []int32     { return open(o, b, b.Int32s) }
func (o *opener) floats(b experts.Buffer) []float32 { return open(o, b, b.Float32s) }

func open[T any](o *opener, b experts.Buffer, read func() ([]T, error)) []T {
	if b.IsZero() {
		return nil
	}
	values, err := read()
	o.err = cmp.Or(o.err, err)
	return values
}
