// Package experts holds what every back end shares: buffers, weights, the description of a layer,
// and the devices and streams that run them.
//
// Its central operation is [Stream.MulMatID], a grouped product in which the expert id -1 means skip.
// With [Stream.Route], [Stream.Mask], [Stream.Activate] and [Stream.Combine] it makes the composed form
// of a layer; [Stream.Forward] is the fused form. Packages cpu, reference and cuda open devices.
//
// Shapes are row-major: T tokens, H hidden size, E experts, U slots per token, and M outputs and
// K inputs of one matrix.
package experts

import (
	"errors"
	"fmt"
	"io"
	"sync"

	"github.com/moe/moe/router"
)

// ErrClosed is the cause of errors from using something that was closed or freed.
var ErrClosed = errors.New("closed")

// ErrTokenType is the cause of the error for a token whose type is negative.
var ErrTokenType = errors.New("a token type must not be negative")

// Device allocates buffers, loads weights and makes streams. It is safe for concurrent use.
type Device struct {
	backend Backend
	life    sync.RWMutex // held for reading during every call on the device or on what it made
	closed  bool
}

// NewDevice puts the argument checks in front of a back end.
func NewDevice(backend Backend) *Device { return &Device{backend: backend} }

// Backend returns the back end, for its own package's use.
func (d *Device) Backend() Backend {
	if d == nil {
		return nil
	}
	return d.backend
}

// Kind returns "cuda", "cpu" or "reference".
func (d *Device) Kind() string {
	if d.Backend() == nil {
		return ""
	}
	kind, _ := d.backend.Name()
	return kind
}

// String returns the kind and the hardware.
func (d *Device) String() string {
	if d.Backend() == nil {
		return "no device"
	}
	kind, hardware := d.backend.Name()
	return kind + " (" + hardware + ")"
}

// enter holds the device open until leave.
func (d *Device) enter() error {
	if d.Backend() == nil {
		return errors.New("no device was given")
	}
	d.life.RLock()
	if d.closed {
		d.leave()
		return fmt.Errorf("the device is %w", ErrClosed)
	}
	return nil
}

func (d *Device) leave() { d.life.RUnlock() }

// Close waits for calls in progress, and releases the device with everything that it still holds.
func (d *Device) Close() error {
	if d.Backend() == nil {
		return nil
	}
	d.life.Lock()
	defer d.life.Unlock()
	if d.closed {
		return nil
	}
	d.closed = true
	return d.backend.Close()
}

// Alloc returns a dense buffer with undefined contents. Release it with [Buffer.Free].
func (d *Device) Alloc(t Type, shape ...int) (Buffer, error) {
	b, err := dense(t, shape)
	if err != nil {
		return Buffer{}, err
	}
	if err := d.enter(); err != nil {
		return Buffer{}, err
	}
	defer d.leave()
	if b.memory, err = d.backend.Alloc(t.Bytes(b.Len())); err != nil {
		return Buffer{}, fmt.Errorf("allocating %v%v: %w", t, b.Shape(), err)
	}
	return b, nil
}

// Reaches reports whether the device's operations can take b as it is.
func (d *Device) Reaches(b Buffer) bool {
	if b.IsZero() || d.Backend() == nil {
		return false
	}
	return b.memory.Owner() == d.backend || b.OnHost() && d.backend.Host()
}

// Weights is one projection of a bank, [E, M, K], loaded on a device. It is safe for concurrent use.
type Weights struct {
	resource
	experts, rows, cols int
}

// Close releases the weights. Work that is already queued finishes first.
func (w *Weights) Close() error {
	if w == nil {
		return nil
	}
	return w.close()
}

// LoadWeights loads one matrix for each expert, all of one shape, type and Block.
func (d *Device) LoadWeights(matrices []Matrix) (*Weights, error) {
	if err := d.enter(); err != nil {
		return nil, err
	}
	defer d.leave()
	if len(matrices) < 1 || len(matrices) > router.MaxExperts {
		return nil, fmt.Errorf("a bank has 1 to %d experts, not %d", router.MaxExperts, len(matrices))
	}
	first := matrices[0].Weights
	for id, m := range matrices {
		if err := errors.Join(m.validate(matrices[0], first.Dim(0), first.Dim(1)), d.canLoad(m)); err != nil {
			return nil, fmt.Errorf("expert %d: %w", id, err)
		}
	}
	loaded, err := d.backend.LoadWeights(matrices)
	if err != nil {
		return nil, err
	}
	return &Weights{resource{device: d, loaded: loaded}, len(matrices), first.Dim(0), first.Dim(1)}, nil
}

func (d *Device) canLoad(m Matrix) error {
	if w := m.Weights; !w.IsZero() && !w.OnHost() && !d.Reaches(w) {
		return fmt.Errorf("weights %v are on another device", w)
	}
	return nil
}

// Routers is the routers of a layer, loaded on a device. It is safe for concurrent use.
type Routers struct {
	resource
	routing
}

// Close releases the routers. Work that is already queued finishes first.
func (r *Routers) Close() error {
	if r == nil {
		return nil
	}
	return r.close()
}

// LoadRouters loads one router for each token type. Their pools are consecutive runs of ids.
func (d *Device) LoadRouters(routers ...router.Router) (*Routers, error) {
	if err := d.enter(); err != nil {
		return nil, err
	}
	defer d.leave()
	shape, err := routingOf(routers)
	if err != nil {
		return nil, err
	}
	loaded, err := d.backend.LoadRouters(routers)
	if err != nil {
		return nil, err
	}
	return &Routers{resource{device: d, loaded: loaded}, shape}, nil
}

// Fused is a whole layer, loaded for [Stream.Forward]. It is safe for concurrent use.
type Fused struct {
	resource
	routing
}

// Close releases the layer. Work that is already queued finishes first.
func (f *Fused) Close() error {
	if f == nil {
		return nil
	}
	return f.close()
}

// Fuse loads a layer in its fused form. The error is [errors.ErrUnsupported] if the device has none.
func (d *Device) Fuse(spec Spec) (*Fused, error) {
	if err := d.enter(); err != nil {
		return nil, err
	}
	defer d.leave()
	if err := spec.validate(d.canLoad); err != nil {
		return nil, err
	}
	fuser, ok := d.backend.(Fuser)
	if !ok {
		return nil, fmt.Errorf("fusing a layer on %s: %w", d.Kind(), errors.ErrUnsupported)
	}
	shape, err := routingOf(spec.Routers)
	if err != nil {
		return nil, err
	}
	shape.hidden = spec.Hidden
	loaded, err := fuser.Fuse(spec)
	if err != nil {
		return nil, err
	}
	return &Fused{resource{device: d, loaded: loaded}, shape}, nil
}

// resource is something that a back end loaded.
type resource struct {
	device *Device
	life   sync.RWMutex
	loaded io.Closer // nil once closed
}

// enter holds the resource open until leave. The caller has entered the device.
func (r *resource) enter(what string, d *Device) error {
	if r.device != d {
		return fmt.Errorf("%s: loaded on another device than the stream's", what)
	}
	r.life.RLock()
	if r.loaded == nil {
		r.leave()
		return fmt.Errorf("%s: already %w", what, ErrClosed)
	}
	return nil
}

func (r *resource) leave() { r.life.RUnlock() }

func (r *resource) close() error {
	if closed := r.device.enter() != nil; closed {
		return nil // the device released it
	}
	defer r.device.leave()
	r.life.Lock()
	defer r.life.Unlock()
	if r.loaded == nil {
		return nil
	}
	loaded := r.loaded
	r.loaded = nil
	return loaded.Close()
}
