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
// A program that follows the manual, which is the README and docs/, keeps working in later releases. Where a release must
// break one, CHANGELOG.md gives the upgrade step. Names that the manual does not show may change. Releases may also add
// struct fields, so write struct literals with field names; and they may raise limits, reword errors, and change the last bits
// of results and the names in [Result.Path].
package moe

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/experts/cpu"
	"github.com/moe/moe/internal/compose"
	"github.com/moe/moe/mask"
)

// Layer is a layer that is loaded on a device. It is safe for concurrent use.
type Layer struct {
	device    *experts.Device
	hidden    int
	signature experts.Signature
	banks     []bank

	life    sync.RWMutex // held for reading during every call
	form    Form         // nil once closed
	owned   compose.Closers
	streams *streamPool
}

// bank is the ids that a bank owns.
type bank struct {
	name string
	ids  mask.Range
}

// New loads a layer in its fused form, as far as the device has one for it. The composed form runs the rest, and a layer that
// neither can run is refused with [errors.ErrUnsupported]. A nil device stands for a CPU device of the layer's own.
// The device may borrow weights, as [experts.Matrix] says, until the layer is closed.
func New(dev *experts.Device, spec experts.Spec) (*Layer, error) {
	return load(dev, spec, compose.Load)
}

// Compose is [New] with nothing fused: route, mask, one MulMatID for each bank and projection, activate and combine.
// Off the host it refuses a description that is BatchInvariant, with [errors.ErrUnsupported].
func Compose(dev *experts.Device, spec experts.Spec) (*Layer, error) {
	return load(dev, spec, compose.Operations)
}

// FromPlan is [New] for a description that the caller has lowered, and perhaps changed since.
func FromPlan(dev *experts.Device, plan experts.Plan) (*Layer, error) {
	if err := plan.Validate(); err != nil {
		return nil, err
	}
	return loadPlan(dev, plan, compose.Load)
}

// Form is a way to run a layer that another package provides, as packages offload and parallel do. It has two methods:
//
//	Forward(ctx context.Context, s *experts.Stream, batch experts.Batch) error
//	Close() error
//
// Forward does what [Layer.Forward] describes. It checks its arguments, and is safe for concurrent use.
type Form = compose.Form

// Adopt returns the layer that a form runs on a device. It loads nothing, and reads only the sizes and names of spec.
// Unless it fails, closing the layer closes the form.
func Adopt(dev *experts.Device, spec experts.Spec, f Form) (*Layer, error) {
	if dev == nil || f == nil {
		return nil, errors.New("a device and a form are needed")
	}
	return load(dev, spec, func(*experts.Device, experts.Plan) (Form, error) { return f, nil })
}

type formLoader func(*experts.Device, experts.Plan) (Form, error)

func load(dev *experts.Device, spec experts.Spec, loadForm formLoader) (*Layer, error) {
	plan, err := spec.Lower()
	if err != nil {
		return nil, err
	}
	return loadPlan(dev, plan, loadForm)
}

func loadPlan(dev *experts.Device, plan experts.Plan, loadForm formLoader) (_ *Layer, err error) {
	l := &Layer{device: dev, hidden: plan.Hidden, signature: plan.Signature()}
	if dev == nil {
		if l.device, err = cpu.Open(cpu.Options{}); err != nil {
			return nil, err
		}
		l.owned = compose.Closers{l.device.Close}
	}
	for _, g := range plan.Routed() {
		if int(g.IDs.Lo) < l.signature.IDs() { // weighted shared experts come after the banks
			l.banks = append(l.banks, bank{g.Name, g.IDs})
		}
	}
	if l.form, err = loadForm(l.device, plan); err != nil {
		return nil, errors.Join(err, l.owned.Close())
	}
	l.streams = joinPool(l.device)
	l.owned = append(l.owned, l.form.Close, l.streams.Close)
	return l, nil
}

// Device returns the device that the layer is loaded on.
func (l *Layer) Device() *experts.Device { return l.orZero().device }

// Hidden returns H, the length of a token.
func (l *Layer) Hidden() int { return l.orZero().hidden }

// Experts returns how many ids the routers choose among, over all pools and with identity experts: the length of a [mask.Table].
func (l *Layer) Experts() int { return l.orZero().signature.IDs() }

// TopK returns how many slots the routers give each token.
func (l *Layer) TopK() int { return l.orZero().signature.TopK() }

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
	return l.form.Forward(ctx, s, batch)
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
	if l.form == nil {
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
	l.form = nil
	return l.owned.Close()
}
