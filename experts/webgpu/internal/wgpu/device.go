package wgpu

import (
	"cmp"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
)

// Alignment suits the offset of a binding on every adapter.
const Alignment = 256

// ErrReleased is the error for work on a buffer that has been released.
var ErrReleased = errors.New("a buffer was released while an operation was using it")

// Device is an open adapter with its one queue. It is safe for concurrent use, and runs work in the order of the calls.
type Device struct {
	id uintptr

	lock          sync.Mutex
	handle, queue handle
	buffers       map[*Buffer]bool
	pipelines     []*Pipeline
	params        *Buffer
	readback      *Buffer
	inFlight      []uint64 // the latest submissions
	staged        int      // the bytes that were written since the queue was last empty

	failure error // reported during the present call
	lost    error
	mapped  bool
}

var lastID atomic.Uintptr

// Open opens an adapter with all its limits, and no optional feature.
func (a Adapter) Open() (*Device, error) {
	d := &Device{id: lastID.Add(1), buffers: map[*Buffer]bool{}}
	listeners.Store(d.id, d)
	c := callbacks()
	descriptor := &deviceDescriptor{limits: &a.limits, lost: d.callback(c.lost), failed: c.failed, userdata: d.id, repeated: d.id}
	lib.AdapterRequestDevice(a.handle, descriptor, d.callback(c.opened))
	if d.failure != nil {
		listeners.Delete(d.id)
		return nil, fmt.Errorf("opening %s: %w", a.Name, d.failure)
	}
	d.queue = lib.DeviceGetQueue(d.handle)
	var err error
	if d.params, err = d.newBuffer(MaxDispatches*paramBytes, usageUniform|usageCopyDst); err != nil {
		return nil, errors.Join(err, d.Close())
	}
	return d, nil
}

// do runs calls of the library, unless the device is lost.
func (d *Device) do(calls func() error) error {
	d.lock.Lock()
	defer d.lock.Unlock()
	if d.lost != nil {
		return d.lost
	}
	return calls()
}

// check returns, and forgets, what the library has reported.
func (d *Device) check() error {
	failure := d.failure
	d.failure = nil
	return cmp.Or(d.lost, failure)
}

// checkVital is check after calls in which the library gives up the device if memory runs out, without saying so.
func (d *Device) checkVital() error {
	if errors.Is(d.failure, ErrOutOfMemory) {
		d.lose(d.failure)
	}
	return d.check()
}

func (d *Device) lose(cause error) {
	d.lost = cmp.Or(d.lost, fmt.Errorf("the WebGPU device is lost, and must be opened again: %w", cause))
}

// Close waits for the queue and releases everything.
func (d *Device) Close() error {
	err := d.Wait()
	d.lock.Lock()
	defer d.lock.Unlock()
	for b := range d.buffers {
		d.release(b)
	}
	for _, p := range d.pipelines {
		lib.BindGroupLayoutRelease(p.layout)
		lib.ComputePipelineRelease(p.handle)
	}
	if d.lost == nil { // releasing a device waits for it
		lib.QueueRelease(d.queue)
		lib.DeviceRelease(d.handle)
	}
	d.pipelines, d.lost = nil, errors.New("the WebGPU device is closed")
	listeners.Delete(d.id)
	return err
}

// Pipeline is a compiled shader. It lasts as long as its device.
type Pipeline struct{ handle, layout handle }

// Compile compiles the entry point main of a WGSL module. Its bindings are in group 0, and it must use them all.
func (d *Device) Compile(name, code string) (p *Pipeline, err error) {
	err = d.do(func() error {
		source := &shaderSource{chain{sType: sTypeShaderSourceWGSL}, viewOf(code)}
		module := lib.DeviceCreateShaderModule(d.handle, &shaderModuleDescriptor{source, viewOf(name)})
		defer lib.ShaderModuleRelease(module)
		pipeline := lib.DeviceCreateComputePipeline(d.handle, &computePipelineDescriptor{label: viewOf(name), module: module, entryPoint: viewOf("main")})
		if err := d.checkVital(); err != nil {
			lib.ComputePipelineRelease(pipeline)
			return fmt.Errorf("compiling %s: %w", name, err)
		}
		p = &Pipeline{pipeline, lib.ComputePipelineGetBindGroupLayout(pipeline, 0)}
		d.pipelines = append(d.pipelines, p)
		return nil
	})
	return p, err
}
