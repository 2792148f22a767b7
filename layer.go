// Package moe runs Mixture-of-Experts layers:
//
//	y[t] = shared(x[t]) + Σ_s weight[t][s] · expert[ids[t][s]](x[t])
//
// [Open] reads a layer from a checkpoint, and [New] loads one that is described by hand. [Layer.Run]
// takes plain slices, [Layer.RunMatrix] a gonum matrix, and [Layer.Forward] the caller's own stream
// and buffers. A slot whose expert id is -1 is skipped, and costs nothing.
//
// A layer runs on the CPU unless it is given a device, such as one from package cuda.
//
// # Compatibility
//
// Later releases keep the exported names and signatures of this module's packages, and the commands and flags of cmd/moe.
// They may add struct fields, whose zero values change nothing, so write struct literals with field names. They may also raise
// limits such as router.MaxTopK, reword errors, and change the last bits of results and the names in [Result.Path].
package moe

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/experts/cpu"
	"github.com/moe/moe/mask"
)

// Layer is a layer that is loaded on a device. It is safe for concurrent use.
type Layer struct {
	device       *experts.Device
	hidden, topK int
	ids, widest  int // of all pools, and of the largest
	banks        []bank
	chunkBytes   int // bounds the temporaries that the experts of the composed form take in one call

	life    sync.RWMutex // held for reading during every call
	forward form         // nil once closed
	owned   closers
	streams streamPool
}

// form is a way to run a layer: fused or composed.
type form func(context.Context, *experts.Stream, experts.Batch) error

// bank is the ids that a bank owns.
type bank struct {
	name string
	ids  mask.Range
}

// New loads a layer in its fused form if the device has one, and otherwise in the composed form.
// A nil device stands for a CPU device of the layer's own. The device may borrow weights, as [experts.Matrix] says,
// until the layer is closed.
func New(dev *experts.Device, spec experts.Spec) (*Layer, error) {
	return load(dev, spec, (*Layer).fuse)
}

// Compose is [New] for the composed form, on any device: route, mask, one MulMatID for each bank and
// projection, activate and combine. It allocates temporaries in every call and waits for its work.
// Off the host it refuses a description that is BatchInvariant, with [errors.ErrUnsupported].
func Compose(dev *experts.Device, spec experts.Spec) (*Layer, error) {
	return load(dev, spec, (*Layer).compose)
}

// Form is a way to run a layer that another package provides, as packages offload and parallel do.
// It never gains methods.
type Form interface {
	// Forward does what [Layer.Forward] describes. It checks its arguments, and is safe for concurrent use.
	Forward(ctx context.Context, s *experts.Stream, batch experts.Batch) error
	io.Closer
}

// Adopt returns the layer that a form runs on a device. It loads nothing, and reads only the sizes and names of spec.
// Unless it fails, closing the layer closes the form.
func Adopt(dev *experts.Device, spec experts.Spec, f Form) (*Layer, error) {
	if dev == nil || f == nil {
		return nil, errors.New("a device and a form are needed")
	}
	return load(dev, spec, func(l *Layer, _ experts.Spec) error {
		l.forward, l.owned = f.Forward, closers{f}
		return nil
	})
}

func load(dev *experts.Device, spec experts.Spec, build func(*Layer, experts.Spec) error) (_ *Layer, err error) {
	if err := spec.Validate(); err != nil {
		return nil, err
	}
	l := &Layer{device: dev, hidden: spec.Hidden, topK: spec.Routers[0].TopK, chunkBytes: 64 << 20}
	if dev == nil {
		if l.device, err = cpu.Open(cpu.Options{}); err != nil {
			return nil, err
		}
		l.owned = closers{l.device}
	}
	for _, r := range spec.Routers {
		l.widest = max(l.widest, r.Experts)
	}
	for _, b := range spec.Banks {
		l.banks = append(l.banks, bank{b.Name, mask.Range{Lo: int32(l.ids), Hi: int32(l.ids + b.Len())}})
		l.ids += b.Len()
	}
	if err := build(l, spec); err != nil {
		return nil, errors.Join(err, l.owned.Close())
	}
	return l, nil
}

func (l *Layer) fuse(spec experts.Spec) error {
	if _, fuses := l.device.Backend().(experts.Fuser); !fuses {
		return l.compose(spec)
	}
	fused, err := l.device.Fuse(spec)
	if err != nil {
		return err
	}
	l.owned = append(l.owned, fused)
	l.forward = func(ctx context.Context, s *experts.Stream, batch experts.Batch) error {
		return s.Forward(ctx, fused, batch)
	}
	return nil
}

// Device returns the device that the layer is loaded on.
func (l *Layer) Device() *experts.Device { return l.orZero().device }

// Hidden returns H, the length of a token.
func (l *Layer) Hidden() int { return l.orZero().hidden }

// Experts returns how many ids the routers choose among, over all pools and with identity experts: the length of a [mask.Table].
func (l *Layer) Experts() int { return l.orZero().ids }

// TopK returns how many slots the routers give each token.
func (l *Layer) TopK() int { return l.orZero().topK }

func (l *Layer) orZero() *Layer {
	if l == nil {
		return &Layer{}
	}
	return l
}

// Forward runs the layer over a batch, on a stream of the layer's device. As with any operation of a
// stream, the work may be done, and a bad id reported, as late as [experts.Stream.Sync].
// A cancelled context stops it before the next part of a large batch, which leaves Output undefined.
func (l *Layer) Forward(ctx context.Context, s *experts.Stream, batch experts.Batch) error {
	if err := l.enter(ctx); err != nil {
		return err
	}
	defer l.life.RUnlock()
	return l.forward(ctx, s, batch)
}

// enter holds the layer open until life is unlocked.
func (l *Layer) enter(ctx context.Context) error {
	if l == nil || ctx == nil {
		return errors.New("a layer and a context are needed")
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	l.life.RLock()
	if l.forward == nil {
		l.life.RUnlock()
		return fmt.Errorf("the layer is %w", experts.ErrClosed)
	}
	return nil
}

// Close waits for calls in progress, and releases the layer with the checkpoint and the device that
// it opened. A device that it was given stays open.
func (l *Layer) Close() error {
	l = l.orZero()
	l.life.Lock()
	defer l.life.Unlock()
	l.forward = nil
	return errors.Join(l.streams.Close(), l.owned.Close())
}

// closers is things to release, the last one first.
type closers []io.Closer

func (c *closers) Close() error {
	var errs []error
	for _, closer := range slices.Backward(*c) {
		errs = append(errs, closer.Close())
	}
	*c = nil
	return errors.Join(errs...)
}
