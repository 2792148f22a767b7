package simd

import (
	"sync/atomic"
	"unsafe"

	"github.com/moe/moe/experts/internal/host"
	"github.com/moe/moe/internal/half"
)

// layout is the form in which a kernel takes its input.
type layout uint8

const (
	floats     layout = iota
	pairs             // BF16
	splitPairs        // BF16 as well, and what that leaves of each value is the remainder

	// The rest are integers under one scale for the row. The row's sums follow them, as sumsAt describes.
	words       // int16s, each 16 in the level's own order
	bytes       // each is an int8 times a multiplier up to 255 that four of them share, as generate/bytes.go describes
	zippedBytes // the same, with each 32 in the order 0-7, 16-23, 8-15, 24-31
	layouts
)

// bytes returns the size of so many values, a whole number of a kernel's steps.
func (l layout) bytes(n int) int {
	if l == floats {
		return 4 * n
	}
	return 2 * n
}

// parts returns the most that a row has in the layout.
func (l layout) parts() int {
	return [...]int{floats: 1, pairs: 1, splitPairs: 2, words: 2, bytes: 3, zippedBytes: 3}[l]
}

// Forms is a set of layouts.
type Forms uint8

func (f Forms) has(l layout) bool { return f&(1<<l) != 0 }

// Input is rows of activations, as float32 and in the forms that matrices take. The zero value has no rows.
// Different rows may be written side by side.
type Input struct {
	// Values holds a row at every Stride.
	Values []float32
	Stride int
	// Activated marks the rows between an expert's products, which may be rounded more coarsely.
	Activated bool

	rows    int
	coded   [layouts]plane
	version atomic.Uint64 // changes whenever a row of splitPairs does
}

// versions numbers the states of all inputs, so that no two are taken for each other.
var versions atomic.Uint64

// maxParts is the most rows of a plane that add up to one row of input.
const maxParts = 3

// plane is rows in one layout: the first parts of all of them, then the second ones, and then the third ones.
type plane struct {
	data   []byte
	stride int
	scales [][maxParts]float32 // of each row's parts, if they are integers; 0 for a further part that it lacks
}

// Reserve makes room for rows of up to cols values, and leaves their contents undefined.
func (in *Input) Reserve(rows, cols int, forms Forms) {
	in.rows, in.Stride = rows, Padded(cols)+16 // keeps the rows of a tile from sharing a set of the cache
	in.Values = host.Resized(in.Values, rows*in.Stride)
	in.coded[floats] = plane{data: bytesOf(in.Values), stride: 4 * in.Stride}
	for l := pairs; l < layouts; l++ {
		if p := &in.coded[l]; forms.has(l) {
			p.stride = (in.sumsAt(32)+in.Stride/8+sumsSlack)&^63 + 64
			p.data, p.scales = host.Resized(p.data, l.parts()*rows*p.stride), host.Resized(p.scales, rows)
		}
	}
}

// sumsSlack is the bytes that kernels may read or write past the last of a row's sums.
const sumsSlack = 16

// sumsAt returns the byte of a row of integers at which the sums of each 16 of them start, or those of each 32. They are float32s.
func (in *Input) sumsAt(each int) int {
	if each == 16 {
		return words.bytes(in.Stride)
	}
	return words.bytes(in.Stride) + in.Stride/4 + sumsSlack
}

func (in *Input) sums(form layout, row, each, n int) []float32 {
	return unsafe.Slice((*float32)(unsafe.Pointer(&in.coded[form].row(row)[in.sumsAt(each)])), n)
}

// Row returns the first so many values of a row.
func (in *Input) Row(row, cols int) []float32 { return in.Values[row*in.Stride:][:cols:in.Stride] }

func (p plane) row(i int) []byte { return p.data[i*p.stride:][:p.stride] }

// Prepare derives the given forms of a row from its first so many values.
func (in *Input) Prepare(s *Scratch, row, cols int, forms Forms) {
	x := in.Row(row, Padded(cols))
	clear(x[cols:])
	if forms.has(pairs) {
		half.EncodeBF16(in.coded[pairs].row(row), x)
	}
	if cols == 0 {
		return
	}
	if forms.has(splitPairs) {
		in.version.Store(versions.Add(1))
		high, low := in.coded[splitPairs].row(row), in.coded[splitPairs].row(in.rows+row)
		splitVector(&span{x: &x[0], y: &high[0], other: (*float32)(unsafe.Pointer(&low[0])), steps: len(x) / 8})
	}
	for form := words; form < layouts; form++ {
		if forms.has(form) {
			in.roundInParts(s, form, row, x)
		}
	}
}
