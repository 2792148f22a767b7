package experts

import (
	"errors"
	"fmt"
	"math"
	"slices"
)

const maxRank = 3

// Buffer is a view of memory on the host or on a device: a type, up to three dimensions, and strides.
// The last axis is contiguous. Buffers are small values; copies and views share the memory.
// For a quantized type, shape and strides count weights, and rows are whole blocks.
// The zero Buffer stands for an optional argument that is left out.
type Buffer struct {
	memory Memory
	typ    Type
	rank   int
	offset int // in elements
	shape  [maxRank]int
	stride [maxRank]int
}

// Memory is the block behind a buffer. Back ends implement it.
type Memory interface {
	// Size returns the length in bytes, which is 0 once the block is freed.
	Size() int
	// Owner returns the back end that holds the block, or nil for host memory.
	Owner() Backend
	// Address places the block among its owner's others: two blocks share bytes exactly if their
	// ranges of addresses overlap.
	Address() uintptr
	// Free releases the block, unless it is borrowed.
	Free() error
}

// NewBuffer returns a dense view of the start of a block. It is for back ends: see [Wrap] and [Device.Alloc].
func NewBuffer(memory Memory, t Type, shape ...int) (Buffer, error) {
	return NewBufferAt(memory, 0, t, shape...)
}

// NewBufferAt is [NewBuffer] for a view that starts so many elements into the block.
func NewBufferAt(memory Memory, offset int, t Type, shape ...int) (Buffer, error) {
	if memory == nil {
		return Buffer{}, errors.New("a buffer needs memory")
	}
	b, err := dense(t, shape)
	if err != nil {
		return Buffer{}, err
	}
	if offset < 0 || offset > math.MaxInt/4-b.Len() || offset%t.Block() != 0 {
		return Buffer{}, fmt.Errorf("%v cannot start at element %d", b, offset)
	}
	b.memory, b.offset = memory, offset
	if need := t.Bytes(offset + b.Len()); need > memory.Size() {
		return Buffer{}, fmt.Errorf("%v needs %d bytes, but its memory has %d", b, need, memory.Size())
	}
	return b, nil
}

// dense lays out a buffer that has no memory yet.
func dense(t Type, shape []int) (Buffer, error) {
	if !t.valid() {
		return Buffer{}, fmt.Errorf("unknown %v", t)
	}
	if len(shape) < 1 || len(shape) > maxRank {
		return Buffer{}, fmt.Errorf("a buffer has 1 to %d dimensions, not %d", maxRank, len(shape))
	}
	b := Buffer{typ: t, rank: len(shape)}
	copy(b.shape[:], shape)
	size := 1
	for axis := b.rank - 1; axis >= 0; axis-- {
		n := shape[axis]
		if n < 0 || n > math.MaxInt32 || n > math.MaxInt/4/size { // no element takes over 4 bytes
			return Buffer{}, fmt.Errorf("%v has a dimension that is negative or too large", b)
		}
		b.stride[axis] = size
		size *= max(n, 1)
	}
	if err := t.whole(shape[b.rank-1]); err != nil {
		return Buffer{}, fmt.Errorf("the rows of %v: %w", b, err)
	}
	return b, nil
}

// IsZero reports whether b is the zero Buffer.
func (b Buffer) IsZero() bool { return b.memory == nil }

// Type returns the element type.
func (b Buffer) Type() Type { return b.typ }

// Shape returns a copy of the dimensions, outermost first.
func (b Buffer) Shape() []int { return slices.Clone(b.shape[:b.rank]) }

// Dim returns the length of an axis, or 0 if there is no such axis.
func (b Buffer) Dim(axis int) int {
	if axis < 0 || axis >= b.rank {
		return 0
	}
	return b.shape[axis]
}

// Stride returns the step along an axis in elements, or 0 if there is no such axis.
func (b Buffer) Stride(axis int) int {
	if axis < 0 || axis >= b.rank {
		return 0
	}
	return b.stride[axis]
}

// Len returns the number of elements.
func (b Buffer) Len() int {
	n := min(b.rank, 1)
	for _, dim := range b.shape[:b.rank] {
		n *= dim
	}
	return n
}

// Memory returns the block behind b, and the place of b's first element in it, in bytes.
func (b Buffer) Memory() (block Memory, offset int) { return b.memory, b.typ.Bytes(b.offset) }

// Free releases the memory of b and of every view of it. Borrowed memory is left alone.
func (b Buffer) Free() error {
	if b.IsZero() {
		return nil
	}
	return b.memory.Free()
}

func (b Buffer) String() string {
	if b.rank == 0 {
		return "no buffer"
	}
	return fmt.Sprintf("%v%v", b.typ, b.Shape())
}

// Slice returns the view of positions [lo, hi) along an axis.
func (b Buffer) Slice(axis, lo, hi int) (Buffer, error) {
	if axis < 0 || axis >= b.rank || lo < 0 || hi < lo || hi > b.shape[axis] {
		return Buffer{}, fmt.Errorf("%v has no positions [%d, %d) on axis %d", b, lo, hi, axis)
	}
	if block := b.typ.Block(); axis == b.rank-1 && (lo%block != 0 || hi%block != 0) {
		return Buffer{}, fmt.Errorf("positions [%d, %d) cut the blocks of %v, which hold %d values", lo, hi, b, block)
	}
	b.shape[axis] = hi - lo
	if b.Len() > 0 {
		b.offset += lo * b.stride[axis]
	}
	return b, nil
}

// Index returns the view, with one dimension fewer, of position i along an axis other than the last.
func (b Buffer) Index(axis, i int) (Buffer, error) {
	if axis == b.rank-1 {
		return Buffer{}, fmt.Errorf("the last axis of %v can be sliced but not indexed", b)
	}
	b, err := b.Slice(axis, i, i+1)
	if err != nil {
		return Buffer{}, err
	}
	copy(b.shape[axis:], b.shape[axis+1:])
	copy(b.stride[axis:], b.stride[axis+1:])
	b.rank--
	b.shape[b.rank], b.stride[b.rank] = 0, 0
	return b, nil
}

// Reshape returns the same elements under other dimensions. A strided view can only gain or lose
// outer axes of length 1.
func (b Buffer) Reshape(shape ...int) (Buffer, error) {
	view, err := dense(b.typ, shape)
	if err != nil {
		return Buffer{}, err
	}
	if view.Len() != b.Len() {
		return Buffer{}, fmt.Errorf("%v cannot become %v", b, view)
	}
	view.memory, view.offset = b.memory, b.offset
	if b.Len() == 0 || b.span() == b.Len() {
		return view, nil
	}
	from := 0
	for axis, n := range shape {
		if n == 1 {
			continue
		}
		for b.shape[from] == 1 {
			from++
		}
		if b.shape[from] != n || axis == view.rank-1 && b.stride[from] != 1 {
			return Buffer{}, fmt.Errorf("the strided view %v cannot become %v", b, view)
		}
		view.stride[axis] = b.stride[from]
		from++
	}
	return view, nil
}

// span returns the number of elements from the first to the last, gaps included.
func (b Buffer) span() int {
	if b.Len() == 0 {
		return 0
	}
	n := 1
	for axis := range b.rank {
		n += (b.shape[axis] - 1) * b.stride[axis]
	}
	return n
}
