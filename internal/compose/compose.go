// Package compose runs a plan as a sequence of a stream's operations: route, the steps before the experts, the experts,
// and the steps after them. Its temporaries are in the stream's scratch memory, so after its first call on a stream it
// allocates nothing and never waits for the device.
package compose

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/moe/moe/experts"
)

// Form is a loaded plan. It checks its arguments, and is safe for concurrent use.
type Form interface {
	Forward(ctx context.Context, s *experts.Stream, batch experts.Batch) error
	io.Closer
}

// Load loads a valid plan in the fastest form that the device has. That is the fused form; or else the composed one,
// in which the experts are still fused if the device takes them without their routers and steps.
func Load(dev *experts.Device, plan experts.Plan) (_ Form, err error) {
	if !dev.OnHost() {
		if plan, err = mergeUpdates(plan); err != nil {
			return nil, err
		}
	}
	if dev.Fuses(plan) {
		return fuse(dev, plan)
	}
	return load(dev, plan, nil, func(l *loader, subset experts.Plan) part {
		if dev.Fuses(subset) {
			return part{form: keep(l, func() (Form, error) { return fuse(dev, subset) })}
		}
		return l.groups(subset)
	})
}

// Operations loads a valid plan with nothing fused: each group is a mask, a MulMatID for each projection, an activation and a sum.
func Operations(dev *experts.Device, plan experts.Plan) (Form, error) {
	return load(dev, plan, nil, (*loader).groups)
}

// Around loads the routers and steps of a valid plan around experts that another package runs. loadExperts gets a subset
// of the plan that has every routed group. Its form is called once in each call, with the whole batch, even an empty one.
// That form may use the stream's scratch memory, so each call gets its temporaries from memory, which must return a block
// that no other call uses meanwhile.
func Around(dev *experts.Device, plan experts.Plan, memory func(bytes int) (experts.Memory, error), loadExperts func(experts.Plan) (Form, error)) (Form, error) {
	return load(dev, plan, memory, func(l *loader, subset experts.Plan) part {
		if len(subset.Routed()) == 0 {
			return l.groups(subset)
		}
		return part{form: keep(l, func() (Form, error) { return loadExperts(subset) })}
	})
}

type fused struct{ *experts.Fused }

func fuse(dev *experts.Device, plan experts.Plan) (Form, error) {
	f, err := dev.Fuse(plan)
	if err != nil {
		return nil, err
	}
	return fused{f}, nil
}

func (f fused) Forward(ctx context.Context, s *experts.Stream, batch experts.Batch) error {
	return s.Forward(ctx, f.Fused, batch)
}

// A chunk is the tokens that the experts and the steps take at a time. Its temporaries stay within these bounds,
// unless one token needs more. Each chunk reads all the weights again, which only a GPU is fast enough to notice.
const (
	chunkTokens    = 1 << 14
	hostChunkBytes = 64 << 20
	gpuChunkBytes  = 1 << 30
)

// composed is a plan that is loaded as the separate things that a stream's operations take.
type composed struct {
	owned     Closers
	device    *experts.Device
	signature experts.Signature

	hidden, expertHidden int
	ids, fixedSlots      int

	routers              *experts.Routers // nil if the plan has none
	routerNorm           *norm
	before, after, final []step
	// routed also has the shared expert, unless steps come between the two.
	routed, shared part

	zeros         experts.Buffer                          // I32 [chunkTokens, 1]: the id of the only matrix of a step or of the shared expert
	ones          experts.Buffer                          // F32 [chunkTokens], if the device may leave the factors of a batch unwritten
	narrow        bool                                    // the routed experts round their rows to 16 bits anyway
	foreignMemory func(bytes int) (experts.Memory, error) // see Around
	invariant     bool
	chunkBytes    int
}

// part is some groups of the plan, which one form runs together, or else operations one by one.
type part struct {
	form   Form
	groups []group
}

func load(dev *experts.Device, plan experts.Plan, foreignMemory func(int) (experts.Memory, error), loadPart func(*loader, experts.Plan) part) (Form, error) {
	// Routing can be made invariant, and a foreign form answers for its experts.
	if plan.BatchInvariant && !dev.OnHost() && (foreignMemory == nil || plan.HasSteps()) {
		return nil, fmt.Errorf("composing a layer that is BatchInvariant on %s: %w", dev.Kind(), errors.ErrUnsupported)
	}
	if err := dev.Require(plan.Features()...); err != nil {
		return nil, err
	}
	f := &composed{
		device: dev, signature: plan.Signature(), hidden: plan.Hidden, expertHidden: plan.ExpertHidden(), ids: plan.IDs,
		fixedSlots: plan.FixedSlots, narrow: !dev.OnHost() && !slices.ContainsFunc(plan.Routed(), needsFloat32),
		foreignMemory: foreignMemory, invariant: plan.BatchInvariant, chunkBytes: hostChunkBytes,
	}
	l := &loader{composed: f}
	if len(plan.Routers) > 0 {
		f.routers = keep(l, func() (*experts.Routers, error) { return dev.LoadRouters(plan.Routers...) })
		if _, extended := dev.Backend().(experts.Extended); !extended {
			f.ones = upload(l, slices.Repeat([]float32{1}, chunkTokens), chunkTokens)
		}
	}
	f.routerNorm = l.norm(plan.RouterNorm, plan.Hidden)
	f.before, f.after, f.final = l.steps(plan.Before, plan.Hidden), l.steps(plan.After, f.expertHidden), l.steps(plan.Final, plan.Hidden)
	if shared := plan.Shared(); shared != nil && len(plan.Before)+len(plan.After) > 0 {
		f.routed, f.shared = loadPart(l, plan.Subset(plan.Routed()...)), loadPart(l, plan.Subset(*shared))
	} else {
		f.routed = loadPart(l, plan.Subset(plan.Groups...))
	}
	if _, ok := f.routed.form.(fused); ok {
		f.signature = f.signature.WithLengths(dev)
	}
	if !dev.OnHost() {
		f.chunkBytes = gpuChunkBytes
	}
	if err := errors.Join(l.err, l.stream.Close()); err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return f, nil
}

// needsFloat32 reports whether a group would notice if its rows were rounded to 16 bits.
func needsFloat32(g experts.Group) bool {
	if len(g.Experts) == 0 {
		return true
	}
	e := g.Experts[0]
	return slices.Contains([]experts.Type{e.Gate.Weights.Type(), e.Up.Weights.Type(), e.Down.Weights.Type()}, experts.F32)
}

// foreign reports whether another package runs the routed experts, as after [Around].
func (f *composed) foreign() bool { return f.foreignMemory != nil }

func (f *composed) Close() error { return f.owned.Close() }

// Closers is things to release, the last one first.
type Closers []func() error

// Close releases them all, and empties the list.
func (c *Closers) Close() (err error) {
	for _, release := range slices.Backward(*c) {
		err = errors.Join(err, release())
	}
	*c = nil
	return err
}
