package moe

import (
	"errors"
	"fmt"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/mask"
)

// call is the steps and the temporary buffers of one pass through a layer. After a step has failed,
// the rest do nothing.
type call struct {
	stream      *experts.Stream
	temporaries []experts.Buffer
	err         error
	fault       error // the first bad id or token type, which counts as -1 and stops nothing
}

func (c *call) do(step func() error) {
	if c.err != nil {
		return
	}
	switch err := step(); {
	case err == nil:
	case !errors.As(err, new(*mask.IDError)) && !errors.Is(err, experts.ErrTokenType):
		c.err = err
	case c.fault == nil:
		c.fault = err
	}
}

// buffer is do for a step that gives a buffer.
func (c *call) buffer(step func() (experts.Buffer, error)) (b experts.Buffer) {
	c.do(func() (err error) {
		b, err = step()
		return err
	})
	return b
}

// alloc returns a temporary.
func (c *call) alloc(t experts.Type, shape ...int) experts.Buffer {
	b := c.buffer(func() (experts.Buffer, error) { return c.stream.Device().Alloc(t, shape...) })
	c.temporaries = append(c.temporaries, b)
	return b
}

// place returns values where the device reaches them: as they are, or in a temporary. Nil gives no buffer.
func place[T float32 | int32](c *call, name string, values []T, shape ...int) experts.Buffer {
	if values == nil {
		return experts.Buffer{}
	}
	host := c.buffer(func() (experts.Buffer, error) {
		b, err := experts.Wrap(values, shape...)
		if err != nil {
			return b, fmt.Errorf("%s has %d values, want the shape %v", name, len(values), shape)
		}
		return b, nil
	})
	if c.stream.Device().Reaches(host) {
		return host
	}
	b := c.alloc(host.Type(), shape...)
	c.do(func() error { return c.stream.Copy(b, host) })
	return b
}

// slice returns positions [lo, hi) along an axis of a buffer, or no buffer for none.
func (c *call) slice(b experts.Buffer, axis, lo, hi int) experts.Buffer {
	if b.IsZero() {
		return b
	}
	return c.buffer(func() (experts.Buffer, error) { return b.Slice(axis, lo, hi) })
}

// single returns a matrix [T, N] as [T, 1, N].
func (c *call) single(b experts.Buffer) experts.Buffer {
	return c.buffer(func() (experts.Buffer, error) { return b.Reshape(b.Dim(0), 1, b.Dim(1)) })
}

// shaped returns the start of a flat temporary in the given shape.
func (c *call) shaped(flat experts.Buffer, shape ...int) experts.Buffer {
	n := 1
	for _, dim := range shape {
		n *= dim
	}
	start := c.slice(flat, 0, 0, n)
	return c.buffer(func() (experts.Buffer, error) { return start.Reshape(shape...) })
}

// finish frees the temporaries, which waits for the work that uses them, and returns the call's error.
func (c *call) finish() error {
	for _, b := range c.temporaries {
		if err := b.Free(); c.err == nil {
			c.err = err
		}
	}
	if c.err != nil {
		return c.err
	}
	return c.fault
}
