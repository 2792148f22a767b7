package parallel

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/moe/moe"
	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/compose"
	"github.com/moe/moe/internal/relay"
	"github.com/moe/moe/internal/sequence"
)

// spreadLayer is one rank's side of a layer. Package compose runs its routers and steps on the rank's own tokens,
// around the experts that are spread.
type spreadLayer struct {
	*Group
	around           compose.Form
	routerInput      bool // its routers have an input of their own
	topK, fixedSlots int  // the slots that the routers choose, and those of weighted shared experts

	hidden    int       // of the rows that travel
	placement Placement // with an entry for the ids of weighted shared experts too
	local     []int32   // for each id, its number in its owner's share
	keepsIDs  bool      // that number is the id itself

	share compose.Form // the rank's experts, for the rows that it receives; nil if it has none
	home  compose.Form // the shared and identity experts, for its own tokens; nil if the layer has neither

	forms   int                                   // that are still open
	current interface{ run(experts.Batch) error } // the call in progress
}

// form is a layer under one bound or none, as a [moe.Form].
type form struct {
	*spreadLayer
	checksum    uint32
	fingerprint int32
	bounded     *boundedLayer // nil without a bound
}

// Load loads this rank's share of a layer. It reads no weights of other ranks' experts, and does not wait for the
// other ranks. All of them give the same description and placement; nil stands for [Even]. Layers that differ only
// in the weights of their experts must be loaded in the same order on every rank.
//
// Each call of the layer is collective: all ranks call their layers in the same order, with inputs of one type, even
// if they have no tokens. A call waits for its work, so it cannot be captured in a graph. A batch's Capacity counts
// only the tokens of that batch.
//
// A batch whose buffers one rank refuses is an error on all of them, after which they can go on. A call that is refused
// before it starts, for an ended context, a wrong stream or slices of the wrong length, does not count: the others wait for
// that rank's next one. Any other failure, such as a rank that dies or stalls, is [ErrBroken]. Output is written only once
// every partial result is back.
func (g *Group) Load(spec experts.Spec, p Placement) (*moe.Layer, error) {
	if g == nil || g.transport == nil {
		return nil, errors.New("no group was given")
	}
	layers, _, err := g.load(spec, p, []Bound{{}})
	if err != nil {
		return nil, err
	}
	return layers[0], nil
}

// load returns a layer and its form for each bound, or none of them.
func (g *Group) load(spec experts.Spec, p Placement, bounds []Bound) (layers []*moe.Layer, forms []*form, err error) {
	plan, err := spec.Lower()
	if err == nil && p == nil {
		p, err = Even(spec, g.ranks)
	}
	if err == nil {
		err = p.validate(plan, g.ranks)
	}
	bounds = slices.Clone(bounds)
	for i := 0; i < len(bounds) && err == nil; i++ {
		bounds[i], err = bounds[i].settle(plan, g.ranks)
	}
	if err != nil {
		return nil, nil, err
	}
	signature := plan.Signature()
	l := &spreadLayer{
		Group: g, routerInput: plan.RouterInput, topK: signature.TopK(), fixedSlots: plan.FixedSlots,
		placement: slices.Concat(p, slices.Repeat([]int{Everywhere}, plan.FixedSlots)),
	}
	// Under a bound that saves a launch, since a rank receives the ids as they were chosen.
	l.keepsIDs = slices.ContainsFunc(bounds, func(b Bound) bool { return b != Bound{} }) && p.inRuns(plan)
	if l.around, err = compose.Around(g.device, plan, l.temporaries, l.loadExperts); err != nil {
		return nil, nil, err
	}
	l.forms = 1 // for this function, so that closing the layers after a failure does not close the weights a second time
	defer func() { err = errors.Join(err, (&form{spreadLayer: l}).Close()) }()
	for _, bound := range bounds {
		f := &form{spreadLayer: l}
		layer, err := moe.Adopt(g.device, spec, f)
		if err != nil {
			for i, layer := range layers {
				g.forget(forms[i].checksum)
				err = errors.Join(err, layer.Close())
			}
			return nil, nil, err
		}
		if f.checksum, f.fingerprint = g.identify(plan, p, bound); bound != (Bound{}) {
			f.bounded = &boundedLayer{spreadLayer: l, bound: bound, fingerprint: f.fingerprint}
		}
		layers, forms, l.forms = append(layers, layer), append(forms, f), l.forms+1
	}
	return layers, forms, nil
}

func (l *spreadLayer) loadExperts(plan experts.Plan) (_ compose.Form, err error) {
	l.hidden, l.local = plan.Hidden, l.placement.localIDs(l.ranks, l.keepsIDs)
	share, home := l.placement.split(plan, l.rank, l.local, l.keepsIDs)
	if share.Groups != nil {
		l.share, err = compose.Load(l.device, share)
	}
	if home.Groups != nil && err == nil {
		l.home, err = compose.Load(l.device, home)
	}
	if err != nil {
		return nil, errors.Join(err, spreadExperts{l}.Close())
	}
	return spreadExperts{l}, nil
}

// Forward implements [moe.Form].
func (f *form) Forward(ctx context.Context, s *experts.Stream, batch experts.Batch) error {
	switch {
	case s.Device() != f.device:
		return errors.New("forward: it needs a stream of the layer's device")
	case s.Queue() == nil:
		return fmt.Errorf("the stream is %w", experts.ErrClosed)
	}
	f.mutex.Lock()
	defer f.mutex.Unlock()
	if err := f.failure(); err != nil {
		return err
	}
	defer func() { f.current = nil }()
	if !batch.Input.IsZero() && batch.Input.Dim(0) == 0 {
		if err := f.complete(&batch); err != nil {
			return f.breaks(err)
		}
	}
	if f.bounded != nil {
		f.current = f.bounded
		return f.bounded.forward(ctx, s, batch)
	}
	c := &collective{Call: sequence.Call{Stream: s}, spreadLayer: f.spreadLayer, ctx: ctx, fingerprint: f.fingerprint}
	f.current = c
	return c.forward(batch)
}

// complete gives a batch without tokens the empty buffers that its routers ask for, so that an idle rank need not know of them.
func (l *spreadLayer) complete(batch *experts.Batch) (err error) {
	if batch.RouterInput.IsZero() && l.routerInput {
		batch.RouterInput = batch.Input
	}
	if batch.TokenIDs.IsZero() {
		if batch.TokenIDs, err = l.matrix(noTokenIDs, experts.I32, 0, 1); err == nil {
			batch.TokenIDs, err = batch.TokenIDs.Reshape(0)
		}
	}
	return err
}

// temporaries returns memory for the routing and the steps of the call in progress.
func (l *spreadLayer) temporaries(bytes int) (experts.Memory, error) {
	if _, bounded := l.current.(*boundedLayer); bounded {
		return l.lastingTemporaries(bytes)
	}
	b, err := l.matrix(aroundExperts, experts.I32, (bytes+3)/4, 1)
	memory, _ := b.Memory()
	return memory, err
}

// Close implements [moe.Form]. The last form of a layer releases its weights.
func (f *form) Close() (err error) {
	f.mutex.Lock()
	defer f.mutex.Unlock()
	if f.bounded != nil {
		err = f.bounded.close()
	}
	if f.forms--; f.forms == 0 {
		err = errors.Join(err, f.around.Close())
	}
	return err
}

// spreadExperts is the form that compose calls in the middle of [form.Forward], with the routed tokens.
type spreadExperts struct{ *spreadLayer }

func (e spreadExperts) Forward(_ context.Context, _ *experts.Stream, batch experts.Batch) error {
	return e.current.run(batch)
}

// Finishes implements [compose.Finisher].
func (e spreadExperts) Finishes() bool {
	_, bounded := e.current.(*boundedLayer)
	_, sums := e.device.Backend().(relay.Backend)
	return bounded && sums
}

func (e spreadExperts) Close() (err error) {
	for _, f := range []compose.Form{e.share, e.home} {
		if f != nil {
			err = errors.Join(err, f.Close())
		}
	}
	return err
}
