package compose

import (
	"context"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/fault"
)

// call is one pass through a composed layer. After an operation has failed, the rest do nothing.
//
// A call runs twice. The first run has no stream: it only takes temporaries, which measures the memory that the second
// one needs. So the two can never disagree.
type call struct {
	*composed
	ctx    context.Context
	stream *experts.Stream
	err    error
	fault  error // the first bad value in a buffer, which counts as -1 and stops nothing

	memory     experts.Memory
	used, peak int // bytes of memory
}

// alignment is that of every temporary, in bytes.
const alignment = 256

// runs reports whether the next operation is to be queued.
func (c *call) runs() bool { return c.stream != nil && c.err == nil }

// note records the outcome of an operation.
func (c *call) note(err error) {
	switch {
	case err == nil || c.err != nil:
	case !fault.Is(err):
		c.err = err
	case c.fault == nil:
		c.fault = err
	}
}

func (c *call) view(b experts.Buffer, err error) experts.Buffer {
	c.note(err)
	return b
}

// temporary takes the next stretch of the call's memory. Setting used back to an earlier value releases it.
func (c *call) temporary(t experts.Type, shape ...int) experts.Buffer {
	n := 1
	for _, dim := range shape {
		n *= dim
	}
	start := c.used / t.Bytes(1)
	c.used += (t.Bytes(n) + alignment - 1) / alignment * alignment
	if c.peak = max(c.peak, c.used); !c.runs() {
		return experts.Buffer{}
	}
	return c.view(experts.NewBufferAt(c.memory, start, t, shape...))
}

// slice returns positions [lo, hi) along an axis of a buffer, or no buffer for none.
func (c *call) slice(b experts.Buffer, axis, lo, hi int) experts.Buffer {
	if b.IsZero() {
		return b
	}
	return c.view(b.Slice(axis, lo, hi))
}

// shaped returns a buffer in another shape, or no buffer for none.
func (c *call) shaped(b experts.Buffer, shape ...int) experts.Buffer {
	if b.IsZero() {
		return b
	}
	return c.view(b.Reshape(shape...))
}

// single returns a matrix [T, N] as [T, 1, N].
func (c *call) single(b experts.Buffer) experts.Buffer { return c.shaped(b, b.Dim(0), 1, b.Dim(1)) }

func (c *call) mask(dst, ids experts.Buffer, m experts.Mask) {
	if c.runs() {
		c.note(c.stream.Mask(dst, ids, m))
	}
}

func (c *call) mulMatID(dst experts.Buffer, w *experts.Weights, b, ids experts.Buffer) {
	if c.runs() {
		c.note(c.stream.MulMatID(dst, w, b, ids))
	}
}

func (c *call) activate(dst experts.Buffer, g experts.Gated) {
	if c.runs() {
		c.note(c.stream.Activate(dst, g))
	}
}

func (c *call) combine(dst experts.Buffer, sum experts.Sum) {
	if c.runs() {
		c.note(c.stream.Combine(dst, sum))
	}
}
