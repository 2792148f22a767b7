package host

import (
	"cmp"
	"encoding/binary"
	"math"

	"github.com/moe/moe/experts"
)

// View addresses the rows of a host buffer, which need not be aligned. Row (i, j) of a matrix is
// the part of row i that starts at column j.
type View struct {
	typ          experts.Type
	data         []byte
	outer, inner int // steps along the first two axes, in bytes
}

// Given reports whether the buffer has any values.
func (v *View) Given() bool { return v.data != nil }

func (v *View) row(i, j int) []byte {
	if v.data == nil {
		return nil
	}
	return v.data[i*v.outer+j*v.inner:]
}

// Load fills dst from the start of a row.
func (v *View) Load(dst []float32, i, j int) {
	_ = v.typ.Decode(dst, v.row(i, j)) // the stream has checked the type and the shape
}

// Store writes src to a row, from the given column on.
func (v *View) Store(i, j, column int, src []float32) {
	_ = v.typ.Encode(v.row(i, j)[v.typ.Bytes(column):], src) // as in Load
}

func (v *View) int(i, j int) int32     { return int32(binary.LittleEndian.Uint32(v.row(i, j))) }
func (v *View) float(i, j int) float32 { return math.Float32frombits(uint32(v.int(i, j))) }

// storeIDs writes the whole of an I32 matrix with so many columns.
func (v *View) storeIDs(ids []int32, slots int) {
	for i, id := range ids {
		binary.LittleEndian.PutUint32(v.row(i/slots, i%slots), uint32(id))
	}
}

// opener gets at the buffers of an operation, and keeps the first error: that memory has been closed.
// A buffer that was left out gives a zero value.
type opener struct{ err error }

func (o *opener) view(b experts.Buffer) View {
	if b.IsZero() {
		return View{}
	}
	data, err := b.Bytes()
	o.err = cmp.Or(o.err, err)
	t := b.Type()
	return View{t, data, t.Bytes(b.Stride(0)), t.Bytes(b.Stride(1))}
}

// ints returns a dense copy of an I32 vector or matrix, in the memory of dst if that has room.
func (o *opener) ints(dst []int32, b experts.Buffer) []int32 {
	v, cols := o.view(b), max(b.Dim(1), 1)
	if !v.Given() {
		return dst[:0]
	}
	dst = Resized(dst, b.Len())
	for i := range dst {
		dst[i] = v.int(i/cols, i%cols)
	}
	return dst
}
