package experts

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"

	"github.com/moe/moe/internal/mapped"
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
		if m.LowRank != nil || m.Columns != nil {
			return nil, fmt.Errorf("expert %d: only a layer applies %s or %s: %w", id, LowRanks, Permutes, errors.ErrUnsupported)
		}
		if err := errors.Join(m.validate(matrices[0], first.Dim(0), first.Dim(1)), d.canLoad(m)); err != nil {
			return nil, fmt.Errorf("expert %d: %w", id, err)
		}
	}
	loaded, files, err := d.load(slices.Values(matrices), func() (io.Closer, error) { return d.backend.LoadWeights(matrices) })
	if err != nil {
		return nil, err
	}
	return &Weights{resource{device: d, loaded: loaded, files: files}, len(matrices), first.Dim(0), first.Dim(1)}, nil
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
	signature Signature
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
	if err := validateRouters(routers); err != nil {
		return nil, err
	}
	if err := d.Require(routerFeatures(routers)...); err != nil {
		return nil, err
	}
	loaded, err := d.backend.LoadRouters(routers)
	if err != nil {
		return nil, err
	}
	return &Routers{resource{device: d, loaded: loaded}, signatureOf(routers)}, nil
}

// Fused is a whole layer, loaded for [Stream.Forward]. It is safe for concurrent use.
type Fused struct {
	resource
	signature Signature
}

// Close releases the layer. Work that is already queued finishes first.
func (f *Fused) Close() error {
	if f == nil {
		return nil
	}
	return f.close()
}

// Fuses reports whether [Device.Fuse] takes a plan, given that the device runs the types of its weights.
func (d *Device) Fuses(plan Plan) bool { return d.whyNotFused(plan) == "" }

// whyNotFused returns what keeps the device from fusing a plan, or "".
func (d *Device) whyNotFused(plan Plan) string {
	fuser, ok := d.Backend().(Fuser)
	switch {
	case !ok:
		return "any layer"
	case plan.HasSteps() && (!plan.onlyNormsInput() || !fuser.Fuses(InputNorms)) && (!plan.onlyLatent() || !fuser.Fuses(Latents)):
		return "the steps around the experts"
	}
	for _, f := range append(plan.Features(), plan.structure()...) {
		if !fuser.Fuses(f) {
			return string(f)
		}
	}
	if decliner, ok := fuser.(Decliner); ok {
		return decliner.Declines(plan)
	}
	return ""
}

// Fuse loads a plan in its fused form. The error is [errors.ErrUnsupported] if the device has none for it.
func (d *Device) Fuse(plan Plan) (*Fused, error) {
	if err := d.enter(); err != nil {
		return nil, err
	}
	defer d.leave()
	if err := plan.Validate(); err != nil {
		return nil, err
	}
	for m := range plan.matrices() {
		if err := d.canLoad(m); err != nil {
			return nil, err
		}
	}
	if why := d.whyNotFused(plan); why != "" {
		return nil, fmt.Errorf("%s does not fuse %s: %w", d.Kind(), why, errors.ErrUnsupported)
	}
	loaded, files, err := d.load(plan.matrices(), func() (io.Closer, error) { return d.backend.(Fuser).Fuse(plan) })
	if err != nil {
		return nil, err
	}
	return &Fused{resource{device: d, loaded: loaded, files: files}, plan.Signature().WithLengths(d)}, nil
}

// resource is something that a back end loaded.
type resource struct {
	device *Device
	life   sync.RWMutex
	loaded io.Closer    // nil once closed
	files  mapped.Files // whose weights it borrows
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
