package parity

import (
	"context"
	"errors"
	"math"
	"slices"

	"gonum.org/v1/gonum/blas/blas32"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/experts/reference"
	"github.com/moe/moe/internal/accuracy"
	"github.com/moe/moe/mask"
)

// witnesses is the most tokens on which a mistake in the output is tried.
const witnesses = 4

// explainOutput returns the mistake that comes closest to the first faulty rows, if it is within the limit.
func (c *comparison) explainOutput(ctx context.Context, o outcome, faulty []int) (cause string, err error) {
	if c.tokens[faulty[0]].spoiled() {
		return "", nil
	}
	device := reference.Open() // it borrows weights, so a changed layer costs nothing to load
	defer func() { err = errors.Join(err, device.Close()) }()
	tokens, own := faulty[:min(len(faulty), witnesses)], 0.0
	lengths, _ := accuracy.Yardsticks(o.got, o.hidden)
	wanted, _ := accuracy.Yardsticks(o.want, o.hidden)
	for _, t := range tokens {
		// A row of zeros is measured by the port's other rows. If those are massive, any mistake would seem to fit it.
		if isZero(row(o.got, t, o.hidden)) {
			lengths[t] = wanted[t]
		}
		own = math.Hypot(own, accuracy.Distance(row(o.got, t, o.hidden), row(o.want, t, o.hidden))/lengths[t])
	}
	// A mistake must be clearly closer than no mistake, and than any earlier one.
	limit := min(c.Output, own/math.Sqrt(float64(len(tokens)))/2)
	for _, m := range c.miscomputations() {
		off, err := c.tryMistake(ctx, device, m, tokens, lengths, limit)
		if err != nil {
			return "", err
		}
		if off <= limit {
			cause, limit = m.cause, math.Nextafter(off/2, -1)
		}
	}
	return cause, nil
}

// tryMistake returns the root-mean-square of how far the port's rows for some tokens are from those that a mistake gives,
// as shares of the rows' lengths. It stops once that is past limit.
func (c *comparison) tryMistake(ctx context.Context, device *experts.Device, m miscomputation, tokens []int, lengths []float64, limit float64) (off float64, err error) {
	plan, slots := c.plan, m.slots
	if m.layer != nil {
		m.layer(&plan)
	}
	if slots == nil {
		slots = only(func(t int) (Slots, error) { return c.ours[t], nil })
	}
	layer, err := NewReplayer(device, plan)
	if err != nil {
		return 0, err
	}
	defer func() { err = errors.Join(err, layer.Close()) }()
	for _, t := range tokens {
		candidates, err := slots(t)
		if err != nil {
			return 0, err
		}
		closest := math.Inf(1)
		for _, s := range candidates {
			y, err := c.miscompute(ctx, layer, m, t, s)
			if err != nil {
				return 0, err
			}
			closest = min(closest, accuracy.Distance(row(c.port.Output, t, c.port.Hidden), y)/lengths[t])
		}
		if off = math.Hypot(off, closest/math.Sqrt(float64(len(tokens)))); !(off <= limit) {
			break
		}
	}
	return off, nil
}

// miscompute returns a token's row under a mistake.
func (c *comparison) miscompute(ctx context.Context, layer *Replayer, m miscomputation, t int, s Slots) ([]float32, error) {
	y, err := layer.Output(ctx, c.x(t), []Slots{s})
	if err != nil {
		return nil, err
	}
	addScaled(y, m.input, c.x(t))
	if m.shared != 0 {
		shared, err := layer.Output(ctx, c.x(t), []Slots{{IDs: []int32{mask.Skip}, Weights: []float32{0}}})
		if err != nil {
			return nil, err
		}
		addScaled(y, m.shared, shared)
	}
	return y, nil
}

func addScaled(y []float32, factor float32, x []float32) {
	blas32.Implementation().Saxpy(len(y), factor, x, 1, y, 1)
}

// only returns the choices of a mistake that gives each token just one.
func only(slots func(t int) (Slots, error)) choices {
	return func(t int) ([]Slots, error) {
		s, err := slots(t)
		return []Slots{s}, err
	}
}

// choices returns the slots that a token may have under a wrong choice: with its near-ties broken either way, and
// if the port rounds its logits, with the weights of those too.
func (m misroute) choices(t int) (all []Slots, err error) {
	token, err := m.scorer.token(m.input(t))
	if err != nil {
		return nil, err
	}
	plain, err := token.choose()
	if err != nil {
		return nil, err
	}
	rivals, err := token.rivals(plain.IDs, Tie)
	if err != nil {
		return nil, err
	}
	weighers := []Token{token}
	if m.scorer.precision != experts.F32 {
		imitation, err := m.scorer.imitation(m.input(t))
		if err != nil {
			return nil, err
		}
		weighers = append(weighers, imitation)
	}
	for _, ids := range slices.Insert(rivals, 0, plain.IDs) {
		for _, weigher := range weighers {
			slots, err := weigher.weigh(ids)
			if err != nil {
				return nil, err
			}
			all = append(all, slots)
		}
	}
	return all, nil
}
