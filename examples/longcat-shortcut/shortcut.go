//go:build gorgoniacu && cgo

package main

import (
	"context"
	"errors"
	"runtime"
	"unsafe"

	"gorgonia.org/cu"

	"github.com/moe/moe"
	"github.com/moe/moe/cuda"
	"github.com/moe/moe/cuda/gorgoniacu"
	"github.com/moe/moe/experts"
)

// shortcut returns x + moe(x) for tokens of the given width.
func shortcut(ctx context.Context, folder string, index int, x []float32, width int) (sum []float32, err error) {
	release := func(f func() error) { err = errors.Join(err, f()) }

	// The program's own context is current on this thread only. Destroying it, last of all,
	// frees the streams, events and memory that cu made in it.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	gpu, err := cu.GetDevice(0)
	if err != nil {
		return nil, err
	}
	own, err := gpu.MakeContext(cu.SchedAuto)
	if err != nil {
		return nil, err
	}
	defer release(own.Destroy)

	driver, err := gorgoniacu.Driver()
	if err != nil {
		return nil, err
	}
	device, err := cuda.Open(cuda.Options{Driver: driver, Context: gorgoniacu.Context(own)})
	if err != nil {
		return nil, err
	}
	defer release(device.Close) // with the streams that it wrapped
	layer, err := moe.Open(device, folder, index)
	if err != nil {
		return nil, err
	}
	defer release(layer.Close)

	tokens, bytes := len(x)/width, int64(4*len(x))
	first, firstErr := newStream(device)
	second, secondErr := newStream(device)
	input, inputErr := newBuffer(device, tokens, width)
	hidden, hiddenErr := newBuffer(device, tokens, width)
	added, addedErr := newBuffer(device, tokens, width)
	if err := errors.Join(firstErr, secondErr, inputErr, hiddenErr, addedErr); err != nil {
		return nil, err
	}
	addedRows, err := added.Reshape(tokens, 1, width)
	if err != nil {
		return nil, err
	}

	sum = make([]float32, len(x))
	var pinner runtime.Pinner // the streams use both slices after the calls that name them return
	pinner.Pin(&x[0])
	pinner.Pin(&sum[0])
	defer pinner.Unpin()
	for _, step := range []func() error{
		func() error { return cu.MemcpyHtoDAsync(input.own, unsafe.Pointer(&x[0]), bytes, first.own) },
		func() error { return second.waitFor(first) },
		func() error {
			return layer.Forward(ctx, second.Stream, experts.Batch{Input: input.Buffer, Output: added.Buffer})
		},
		// The model's dense MLPs and its second attention go here. A copy stands in for them.
		func() error { return cu.MemcpyDtoDAsync(hidden.own, input.own, bytes, first.own) },
		func() error { return first.waitFor(second) },
		func() error { return first.Combine(hidden.Buffer, experts.Sum{Rows: addedRows, Accumulate: true}) },
		func() error { return cu.MemcpyDtoHAsync(unsafe.Pointer(&sum[0]), hidden.own, bytes, first.own) },
	} {
		if err = step(); err != nil {
			break
		}
	}
	// Each stream reports the errors of its own work.
	_, firstErr = first.Sync()
	_, secondErr = second.Sync()
	return sum, errors.Join(err, firstErr, secondErr)
}

// stream is one of the program's streams, and package moe's view of it.
type stream struct {
	own cu.Stream
	*experts.Stream
}

func newStream(device *experts.Device) (s stream, err error) {
	if s.own, err = cu.MakeStream(cu.NonBlocking); err != nil {
		return s, err
	}
	s.Stream, err = cuda.WrapStream(device, gorgoniacu.Stream(s.own))
	return s, err
}

// waitFor holds back later work on s until what is now queued on other is done. The host does not wait.
func (s stream) waitFor(other stream) error {
	event, err := cu.MakeEvent(cu.DisableTiming)
	if err != nil {
		return err
	}
	if err := event.Record(other.own); err != nil {
		return err
	}
	return s.own.Wait(event, 0)
}

// buffer is one of the program's float32 matrices, and package moe's view of it.
type buffer struct {
	own cu.DevicePtr
	experts.Buffer
}

func newBuffer(device *experts.Device, rows, cols int) (b buffer, err error) {
	if b.own, err = cu.MemAlloc(int64(4 * rows * cols)); err != nil {
		return b, err
	}
	b.Buffer, err = cuda.Wrap(device, gorgoniacu.Pointer(b.own), experts.F32, rows, cols)
	return b, err
}
