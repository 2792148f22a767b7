package parallel

import (
	"errors"
	"slices"

	"github.com/moe/moe"
	"github.com/moe/moe/experts"
	"github.com/moe/moe/router"
)

// layer is one rank's part of a layer: a [moe.Form].
type layer struct {
	*Group
	hidden, topK int
	placement    Placement
	local        []int32 // each id in its owner's share
	fingerprint  int32

	routers *experts.Routers
	share   *moe.Layer // the rank's experts, for the rows that it receives; nil if it has none
	home    *moe.Layer // the shared expert and one identity expert, for its own tokens; nil if the layer has neither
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
func (g *Group) Load(spec experts.Spec, p Placement) (loaded *moe.Layer, err error) {
	if g == nil || g.transport == nil {
		return nil, errors.New("no group was given")
	}
	if p == nil {
		p, err = Even(spec, g.ranks)
	} else if err = spec.Validate(); err == nil {
		err = p.validate(spec, g.ranks)
	}
	if err != nil {
		return nil, err
	}
	l := &layer{
		Group: g, hidden: spec.Hidden, topK: spec.Routers[0].TopK,
		placement: slices.Clone(p), local: p.localIDs(g.ranks),
	}
	if err = l.load(spec); err == nil {
		loaded, err = moe.Adopt(g.device, spec, l)
	}
	if err != nil {
		return nil, errors.Join(err, l.Close())
	}
	l.fingerprint = g.identify(spec, p)
	return loaded, nil
}

func (l *layer) load(spec experts.Spec) (err error) {
	if l.routers, err = l.device.LoadRouters(spec.Routers...); err != nil {
		return err
	}
	if spec.Shared != nil || slices.Contains(l.placement, Everywhere) {
		if l.home, err = l.replaying(spec, experts.Bank{Name: "identity", Identity: 1}); err != nil {
			return err
		}
	}
	if banks := l.placement.share(spec.Banks, l.rank); banks != nil {
		spec.Shared, spec.SharedGate = nil, nil
		l.share, err = l.replaying(spec, banks...)
	}
	return err
}

// replaying loads a layer with other banks, whose ids always come from the caller.
func (l *layer) replaying(spec experts.Spec, banks ...experts.Bank) (*moe.Layer, error) {
	spec.Banks, spec.Routers = banks, []router.Router{{TopK: 1}}
	for _, bank := range banks {
		spec.Routers[0].Experts += bank.Len()
	}
	return moe.New(l.device, spec)
}

func (l *layer) Close() error { return errors.Join(l.share.Close(), l.home.Close(), l.routers.Close()) }
