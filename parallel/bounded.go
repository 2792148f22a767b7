package parallel

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/relay"
	"github.com/moe/moe/internal/sequence"
	"github.com/moe/moe/mask"
)

// boundedLayer runs the calls of a layer under one bound. Each call packs its routed tokens into buffers of a fixed size,
// has them make the round trip to every rank, and sums what comes back.
type boundedLayer struct {
	*spreadLayer
	bound       Bound
	fingerprint int32

	*fixedBuffers
	owned          []experts.Buffer
	numbers        experts.Buffer  // I32 [ids]: each id's number in this rank's share, or -1
	seal, verdicts experts.Buffer  // see sealOf
	recording      relay.Recording // of the round trip; nil if the group's calls wait

	// Of the call in progress, and here so that they are not allocated for each:
	ctx                context.Context
	call               sequence.Call
	travelled          bool // the round trip has been made
	idsSet, weightsSet bool // the routers write straight into the buffers that are sent
}

// allocate gets all the memory that the round trip needs.
func (l *boundedLayer) allocate(s *experts.Stream) (err error) {
	if err := l.startQueuing(s); err != nil {
		return err
	}
	if l.fixedBuffers, err = l.fixedBuffersFor(s, layout{l.bound, l.hidden}); err != nil {
		return err
	}
	numbers := slices.Repeat([]int32{mask.Skip}, len(l.placement))
	for id, rank := range l.placement {
		if rank == l.rank {
			numbers[id] = l.local[id]
		}
	}
	seal, verdicts := sealOf(l.fingerprint)
	c := &sequence.Call{Stream: s}
	l.numbers, l.seal, l.verdicts = upload(c, &l.owned, numbers, len(numbers)), upload(c, &l.owned, seal, 1, sealDigits), upload(c, &l.owned, verdicts, len(verdicts))
	return c.Err
}

// record keeps the round trip, so that a later call queues all of it at once and does not enter the transport.
func (l *boundedLayer) record(ctx context.Context) (err error) {
	if q := l.queuing; q != nil {
		l.recording, err = q.record(func(s *experts.Stream) error { return l.roundTrip(ctx, s) })
	}
	return err
}

// forward is called with the group's mutex held.
func (l *boundedLayer) forward(ctx context.Context, s *experts.Stream, batch experts.Batch) error {
	l.ctx, l.call, l.travelled, l.idsSet, l.weightsSet = ctx, sequence.Call{Stream: s}, false, false, false
	captured, err := l.queuing.captures(s)
	if err == nil && !captured {
		err = l.queuing.follow(s)
	}
	if err != nil {
		return err
	}
	if err = l.admit(&batch); err == nil {
		err = l.around.Forward(ctx, s, batch)
	}
	if !l.travelled { // the batch was refused, but the other ranks still need this one's experts
		l.call = sequence.Call{Stream: s}
		l.blank(0)
		l.travel()
	}
	switch {
	case l.err != nil:
		return l.err
	case captured:
		return err
	}
	return errors.Join(err, l.endCall(s))
}

// admit holds a batch to the bound, and marks the slots that it leaves empty.
func (l *boundedLayer) admit(batch *experts.Batch) error {
	c, tokens, slots := &l.call, batch.Input.Dim(0), l.topK
	if !batch.ReplayIDs.IsZero() {
		slots = batch.ReplayIDs.Dim(1)
	}
	switch {
	case tokens > l.bound.Tokens:
		return fmt.Errorf("forward: the batch has %d tokens, but the layer was loaded with a bound of %d", tokens, l.bound.Tokens)
	case slots+l.fixedSlots > l.bound.Slots:
		return fmt.Errorf("forward: the batch has %d slots for each token, but the layer was loaded with a bound of %d", slots, l.bound.Slots-l.fixedSlots)
	case slots+l.fixedSlots < l.bound.Slots:
		l.blank(0)
	default:
		l.blank(tokens)
	}
	if slots == l.bound.Slots && l.topK > 0 {
		if l.idsSet = batch.IDs.IsZero(); l.idsSet {
			batch.IDs = c.Slice(l.ids, 0, 0, tokens)
		}
		if l.weightsSet = batch.Weights.IsZero(); l.weightsSet {
			batch.Weights = c.Slice(l.weights, 0, 0, tokens)
		}
	}
	return c.Err
}

// blank sets the ids of the tokens from the given one on to -1.
func (l *boundedLayer) blank(first int) {
	c := &l.call
	ids, skips := c.Slice(l.ids, 0, first, l.bound.Tokens), c.Slice(l.skips, 0, first, l.bound.Tokens)
	c.Do(func() error { return c.Stream.Mask(ids, skips, experts.Mask{Experts: 1}) })
}

// run computes the experts of a routed batch, together with the other ranks.
func (l *boundedLayer) run(batch experts.Batch) error {
	c, tokens, slots := &l.call, batch.Input.Dim(0), batch.ReplayIDs.Dim(1)
	used := func(b experts.Buffer, cols int) experts.Buffer { return c.Slice(c.Slice(b, 0, 0, tokens), 1, 0, cols) }
	convert := func(dst, src experts.Buffer) {
		rows := c.Single(src)
		c.Do(func() error { return c.Stream.Combine(dst, experts.Sum{Rows: rows}) })
	}
	convert(used(l.rows, l.hidden), batch.Input)
	if !l.idsSet {
		c.Do(func() error {
			return c.Stream.Mask(used(l.ids, slots), batch.ReplayIDs, experts.Mask{Experts: len(l.placement)})
		})
	}
	if !l.weightsSet {
		convert(used(l.weights, slots), batch.ReplayWeights)
	}
	if c.Err != nil {
		return c.Err
	}
	l.travel()
	parts := l.terms.Dim(1) - 1
	if l.home != nil {
		home, first := batch, parts*l.bound.Tokens
		home.Output, home.Accumulate, home.Factors = c.Slice(l.returned, 0, first, first+tokens), false, experts.Buffer{}
		c.Do(func() error { return l.home.Forward(l.ctx, c.Stream, home) })
		parts++
	}
	l.sum(&batch, parts)
	return c.Finish()
}

// sum adds up the first so many parts of the results.
func (l *boundedLayer) sum(batch *experts.Batch, parts int) {
	c, tokens := &l.call, batch.Input.Dim(0)
	backend, sums := l.device.Backend().(relay.Backend)
	if !sums {
		gather(c, batch.Output, l.returned, c.Slice(c.Slice(l.terms, 0, 0, tokens), 1, 0, parts), batch.Accumulate)
		return
	}
	all := c.Buffer(func() (experts.Buffer, error) { return l.returned.Reshape(l.terms.Dim(1), l.bound.Tokens, l.hidden) })
	used := c.Slice(c.Slice(all, 0, 0, parts), 1, 0, tokens)
	c.Do(func() error {
		return c.Stream.Do(func(q experts.Queue) error {
			return backend.SumParts(q, batch.Output, used, batch.Factors, batch.Accumulate)
		})
	})
}

// travel makes the round trip. Any failure leaves the ranks out of step.
func (l *boundedLayer) travel() {
	c := &l.call
	l.travelled = true
	captured, err := l.queuing.captures(c.Stream)
	switch err = errors.Join(c.Err, err); {
	case err != nil:
	case l.recording == nil || captured:
		err = l.roundTrip(l.ctx, c.Stream)
	default:
		err = c.Stream.Do(l.recording.Play)
	}
	if err != nil {
		c.Err = l.breaks(err)
	}
}

// roundTrip sends the packed tokens to every rank, runs this rank's share on those of all, and returns the results.
// While it computes one piece of the tokens, the next piece arrives and the results of the one before leave.
func (l *boundedLayer) roundTrip(ctx context.Context, s *experts.Stream) error {
	c, q := &sequence.Call{Stream: s}, l.queuing
	if q != nil {
		c.Do(func() error { return q.watchdog.enter(s) })
	}
	for i := range l.steps {
		step, beside := &l.steps[i], s
		if q != nil && step.sends != nil && step.computes() {
			beside = q.link
			c.Do(func() error { return q.order(s, beside) })
		}
		if step.sends != nil {
			c.Do(func() error { return l.move(ctx, beside, step.transfer) })
		}
		if !step.piece.Input.IsZero() {
			l.compute(ctx, c, step.piece)
		}
		gather(c, step.sum.dst, step.sum.rows, step.sum.terms, false)
		if beside != s {
			c.Do(func() error { return q.order(beside, s) })
		}
	}
	l.confirm(ctx, c)
	return c.Finish()
}

// compute runs this rank's share on a piece, in which the ids of all other ranks count as -1.
func (l *boundedLayer) compute(ctx context.Context, c *sequence.Call, piece experts.Batch) {
	if l.share == nil { // a sum of no slots, which is zero
		none := c.Slice(c.Single(piece.Input), 1, 0, 0)
		c.Do(func() error { return c.Stream.Combine(piece.Output, experts.Sum{Rows: none}) })
		return
	}
	if !l.keepsIDs { // otherwise the share itself skips the ids that it does not own
		c.Do(func() error {
			return c.Stream.Mask(piece.ReplayIDs, piece.ReplayIDs, experts.Mask{Experts: len(l.placement), Table: l.numbers})
		})
	}
	c.Do(func() error { return l.share.Forward(ctx, c.Stream, piece) })
}

func (l *boundedLayer) close() (err error) {
	if l.recording != nil {
		err = l.recording.Close()
	}
	return errors.Join(err, free(l.owned))
}
