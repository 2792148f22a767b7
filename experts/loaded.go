package experts

import (
	"errors"
	"fmt"
	"io"
	"sync"

	"github.com/moe/moe/router"
)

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
