package parallel

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/moe/moe"
	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/sequence"
	"github.com/moe/moe/router"
)

// Bound is the largest batch that any rank gives a layer. The zero Bound stands for none.
type Bound struct {
	// Tokens is the most tokens of one rank. Every call sends so many rows to every rank, however few of them are in use.
	Tokens int
	// Slots is the most slots that a batch replays for a token. 0 means as many as the routers choose.
	Slots int
	// Type is that of the rows that travel, whatever the type of a batch. 0 means F32. BF16 halves their bytes: it rounds
	// the experts' input and each rank's part of a token's sum, and is refused for experts with F32 weights.
	Type experts.Type
	// PerMachine, unless 0, says that each run of so many ranks shares a machine. A token then crosses the network once for each
	// machine, not once for each rank: one rank there passes it on, and sums the machine's results. That takes two more exchanges.
	PerMachine int
	// Pieces is how many parts the tokens are cut into, so that one travels while another is computed. Each part reads the experts'
	// weights again. 0 means as many, up to 4, as leave an expert 256 rows in each; more may pay on slow links.
	Pieces int
}

const (
	pieceRows   = 256 // from about so many rows, an expert's arithmetic takes an H100 longer than reading its weights
	usualPieces = 4
	mostPieces  = 64
)

// settle checks a bound and fills in its defaults. The Slots of the result count those of weighted shared experts too.
func (b Bound) settle(plan experts.Plan, ranks int) (Bound, error) {
	if b == (Bound{}) {
		return b, nil
	}
	signature := plan.Signature()
	b.Slots, b.Type = cmp.Or(b.Slots, signature.TopK()), cmp.Or(b.Type, experts.F32)
	switch most := math.MaxInt32 / (ranks + 1); {
	case b.Tokens < 1 || b.Tokens > most:
		return b, fmt.Errorf("the bound is %d tokens, want 1 to %d", b.Tokens, most)
	case b.Slots < 1 || b.Slots > router.MaxTopK:
		return b, fmt.Errorf("the bound is %d slots, want 1 to %d", b.Slots, router.MaxTopK)
	case b.PerMachine < 0 || b.PerMachine > 0 && ranks%b.PerMachine != 0:
		return b, fmt.Errorf("the bound has %d ranks on each machine, which does not divide the %d ranks", b.PerMachine, ranks)
	case b.Pieces < 0 || b.Pieces > min(b.Tokens, mostPieces):
		return b, fmt.Errorf("the bound has %d pieces, want up to %d", b.Pieces, min(b.Tokens, mostPieces))
	case b.Type != experts.F32 && b.Type != experts.BF16:
		return b, fmt.Errorf("the bound's Type is %v, want f32 or bf16", b.Type)
	case b.Type == experts.BF16 && slices.ContainsFunc(plan.Groups, hasFloat32Weights):
		return b, errors.New("the bound's Type is bf16, which would lose the accuracy of the experts' f32 weights")
	}
	b.Slots += plan.FixedSlots
	rows := int64(ranks) * int64(b.Tokens) * int64(b.Slots) / int64(plan.IDs) // of an expert, on average
	b.Pieces = cmp.Or(b.Pieces, min(max(int(min(rows/pieceRows, usualPieces)), 1), b.Tokens))
	return b, nil
}

func hasFloat32Weights(g experts.Group) bool {
	all := g.Projections()
	return slices.ContainsFunc(slices.Concat(all[:]...), func(m experts.Matrix) bool { return m.Weights.Type() == experts.F32 })
}

// LoadBounded is [Group.Load] for ranks that declare how large their batches get. It returns a layer for each bound, and they
// share one copy of the weights, so a server can have a small bound for decoding and a large one, or none, for prompts.
// In each call, all ranks use the layer of the same bound. LoadBounded is itself collective: it waits for the other ranks,
// and fails on all of them unless they have loaded the same layer with the same bounds.
//
// Under a bound the sizes of all messages are fixed, so a call needs no plan. On a CUDA device whose transport is a [Queuer],
// Forward then never waits, can be captured in a graph, and allocates nothing once it has run its largest batch. The program must
// keep each replay in order with the group's other calls and replays, and destroy its graphs before it closes their layers.
//
// A batch that exceeds the bound, or is refused for its buffers, is an error on its own rank alone, which still serves the
// others. Ranks that call different layers, and a rank that dies or stalls, give [ErrBroken]. Where Forward does not wait,
// every [experts.Stream.Sync] of the device returns that error until the group is closed, and Output is undefined.
func (g *Group) LoadBounded(ctx context.Context, spec experts.Spec, p Placement, bounds ...Bound) (layers []*moe.Layer, err error) {
	if g == nil || g.transport == nil || ctx == nil || len(bounds) == 0 {
		return nil, errors.New("a group, a context and at least one bound are needed")
	}
	layers, forms, err := g.load(spec, p, bounds)
	if err = g.prepare(ctx, forms, err); err == nil {
		return layers, nil
	}
	for i, layer := range layers {
		g.forget(forms[i].checksum)
		err = errors.Join(err, layer.Close())
	}
	return nil, err
}

// prepare makes the forms ready to run, once all ranks have said that they loaded the same ones. It takes the error of loading them.
func (g *Group) prepare(ctx context.Context, forms []*form, loading error) (err error) {
	g.mutex.Lock()
	defer g.mutex.Unlock()
	if err := g.failure(); err != nil {
		return err
	}
	s, err := g.device.NewStream()
	if err != nil {
		return errors.Join(loading, err)
	}
	defer func() { err = errors.Join(err, s.Close()) }()
	var bounded []*boundedLayer
	for _, f := range forms {
		if f.bounded != nil && loading == nil {
			bounded, loading = append(bounded, f.bounded), f.bounded.allocate(s)
		}
	}
	c := &collective{Call: sequence.Call{Stream: s}, spreadLayer: &spreadLayer{Group: g}, ctx: ctx}
	for _, f := range forms {
		c.fingerprint = 31*c.fingerprint + f.fingerprint + 1
	}
	c.Do(func() error { return g.queuing.follow(s) })
	c.sent.counts = make([]int, g.ranks)
	headers := c.greet(loading != nil)
	if c.Err != nil {
		return g.breaks(errors.Join(loading, c.Err))
	}
	for rank := 0; rank < g.ranks && loading == nil; rank++ {
		if h := headers[rank*headerFields:]; h[headerRefused] != 0 {
			loading = fmt.Errorf("rank %d failed to load the layer", rank)
		} else if h[headerFingerprint] != c.fingerprint {
			loading = fmt.Errorf("rank %d loads another layer, placement or bound than rank %d", rank, g.rank)
		}
	}
	for i := 0; i < len(bounded) && loading == nil; i++ {
		if err := bounded[i].record(ctx); err != nil {
			return g.breaks(err)
		}
	}
	return loading
}
