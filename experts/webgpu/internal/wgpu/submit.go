package wgpu

import (
	"slices"
	"unsafe"
)

const (
	// MaxDispatches is the most that one call of [Device.Run] takes.
	MaxDispatches = 256
	// MaxBindings is the number of storage buffers that every adapter allows. The parameters are the binding after them.
	MaxBindings = 8
	// ParamWords is the size of a dispatch's parameters.
	ParamWords = Alignment / 4
	paramBytes = 4 * ParamWords

	// maxInFlight bounds the submissions, and so the library's memory, that a caller who never waits can pile up.
	maxInFlight = 32
)

// Dispatch is one run of a shader.
type Dispatch struct {
	Pipeline *Pipeline
	Groups   [2]int
	Bindings []Binding
	Params   [ParamWords]uint32 // a uniform buffer
}

// Binding is part of a buffer. Its offset is a multiple of [Alignment], and its size one of 4.
type Binding struct {
	Buffer       *Buffer
	Offset, Size int
}

// Run submits dispatches, each of which sees what the earlier ones wrote. After an error, none of them has run.
func (d *Device) Run(dispatches []Dispatch) error {
	params := make([]uint32, 0, len(dispatches)*ParamWords)
	for i := range dispatches {
		params = append(params, dispatches[i].Params[:]...)
	}
	return d.do(func() error {
		for i := range dispatches {
			if slices.ContainsFunc(dispatches[i].Bindings, func(b Binding) bool { return b.Buffer.handle == 0 }) {
				return ErrReleased
			}
		}
		// The queue orders this write after earlier submissions, so one buffer serves them all.
		if err := d.write(d.params, 0, unsafe.Slice((*byte)(unsafe.Pointer(&params[0])), 4*len(params))); err != nil {
			return err
		}
		return d.submit(func(encoder handle) {
			pass := lib.CommandEncoderBeginComputePass(encoder, 0)
			defer lib.ComputePassEncoderRelease(pass)
			for i := range dispatches {
				d.encode(pass, &dispatches[i], i)
			}
			lib.ComputePassEncoderEnd(pass)
		})
	})
}

func (d *Device) encode(pass handle, dispatch *Dispatch, index int) {
	entries := make([]bindGroupEntry, 1, MaxBindings+1)
	entries[0] = bindGroupEntry{binding: MaxBindings, buffer: d.params.handle, offset: uint64(index * paramBytes), size: paramBytes}
	for i, b := range dispatch.Bindings {
		entries = append(entries, bindGroupEntry{binding: uint32(i), buffer: b.Buffer.handle, offset: uint64(b.Offset), size: uint64(b.Size)})
	}
	group := lib.DeviceCreateBindGroup(d.handle, &bindGroupDescriptor{layout: dispatch.Pipeline.layout, count: uintptr(len(entries)), entries: &entries[0]})
	defer lib.BindGroupRelease(group)
	lib.ComputePassEncoderSetPipeline(pass, dispatch.Pipeline.handle)
	lib.ComputePassEncoderSetBindGroup(pass, 0, group, 0, 0)
	lib.ComputePassEncoderDispatchWorkgroups(pass, uint32(dispatch.Groups[0]), uint32(dispatch.Groups[1]), 1)
}

// submit sends the pending writes, and then what record encodes.
func (d *Device) submit(record func(encoder handle)) error {
	encoder := lib.DeviceCreateCommandEncoder(d.handle, 0)
	defer lib.CommandEncoderRelease(encoder)
	record(encoder)
	commands := lib.CommandEncoderFinish(encoder, 0)
	defer lib.CommandBufferRelease(commands)
	if err := d.checkVital(); err != nil {
		return err
	}
	d.inFlight = append(d.inFlight, lib.QueueSubmitForIndex(d.queue, 1, &commands))
	if len(d.inFlight) > maxInFlight {
		lib.DevicePoll(d.handle, 1, &d.inFlight[0])
		d.inFlight = d.inFlight[1:]
	}
	return d.check()
}

// Wait returns once everything that was written or submitted is done.
func (d *Device) Wait() error { return d.do(d.wait) }

func (d *Device) wait() error {
	if err := d.submit(func(handle) {}); err != nil {
		return err
	}
	return d.drain()
}

// drain waits for what was submitted.
func (d *Device) drain() error {
	if err := d.checkVital(); err != nil {
		return err
	}
	lib.DevicePoll(d.handle, 1, nil)
	d.inFlight, d.staged = d.inFlight[:0], 0
	return d.check()
}
