package parallel

import (
	"context"
	"errors"
	"fmt"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/sequence"
)

// collective is one rank's side of one call of a layer without a bound. If its Err is set, the ranks are out of step.
type collective struct {
	sequence.Call
	*spreadLayer
	ctx         context.Context
	fingerprint int32
	batch       experts.Batch // routed: its ReplayIDs are valid and masked

	// The batch's routing on the host, [T, slots], and the rows that it sends:
	slots   int
	ids     []int32
	weights []float32
	sent    manifest

	greeted            bool
	greetings, answers []Message
	received           []int // how many rows each rank sends to this one
	widest             int   // the most slots that any rank's tokens have
}

// The fields of the header that each rank sends to each.
const (
	headerRefused = iota
	headerFingerprint
	headerType
	headerSlots
	headerRows
	headerFields
)

// forward is called with the group's mutex held.
func (c *collective) forward(batch experts.Batch) error {
	if err := c.queuing.follow(c.Stream); err != nil {
		return err
	}
	err := c.around.Forward(c.ctx, c.Stream, batch)
	if !c.greeted { // the batch was refused, and the other ranks wait to hear of it
		c.greet(true)
	}
	c.Do(func() error { return awaitWork(c.Stream, c.kept[headersIn]) })
	switch {
	case c.Err == nil:
		return err
	case errors.Is(err, c.Err):
		return c.breaks(c.Err)
	}
	return c.breaks(errors.Join(err, c.Err))
}

// awaitWork waits for a call's work, so that another stream may use the group's buffers next. It reads the first row of
// one of them, since Sync would take the caller's report.
func awaitWork(s *experts.Stream, b experts.Buffer) error {
	c := &sequence.Call{Stream: s}
	sequence.Fetch(c, c.Slice(b, 0, 0, 1), experts.Buffer.Int32s)
	return c.Err
}

// run computes the experts of a routed batch, together with the other ranks.
func (c *collective) run(batch experts.Batch) error {
	c.batch, c.slots = batch, batch.ReplayIDs.Dim(1)
	c.ids = sequence.Fetch(&c.Call, batch.ReplayIDs, experts.Buffer.Int32s)
	c.weights = sequence.Fetch(&c.Call, batch.ReplayWeights, experts.Buffer.Float32s)
	if refusal := c.Err; refusal != nil { // nothing has been sent yet, so the ranks can still stay in step
		c.Err = nil
		return refusal
	}
	c.sent = c.manifestOf(c.ids, c.slots)
	if headers := c.greet(false); c.Err == nil {
		if err := c.agree(headers); err != nil {
			return err // on every rank, so they stay in step
		}
		c.compute()
	}
	return c.Finish()
}

// greet tells every rank what to expect, and returns the headers of all.
func (c *collective) greet(refused bool) []int32 {
	header := [headerFields]int32{headerFingerprint: c.fingerprint, headerType: int32(c.batch.Input.Type()), headerSlots: int32(c.slots)}
	if c.greeted = true; refused {
		header[headerRefused] = 1
	}
	var headers []int32
	var ones []int
	for rank := range c.ranks {
		if !refused {
			header[headerRows] = int32(c.sent.counts[rank])
		}
		headers, ones = append(headers, header[:]...), append(ones, 1)
	}
	in := c.take(headersIn, experts.I32, c.ranks, headerFields)
	c.greetings, c.answers = c.messages(ones, put(c, headersOut, headers, headerFields)), c.messages(ones, in)
	c.exchange("counts", c.greetings, c.answers)
	return sequence.Fetch(&c.Call, in, experts.Buffer.Int32s)
}

// agree reads the headers. Every rank has the same facts, so if one finds an error in them, all do.
func (c *collective) agree(headers []int32) error {
	for rank := range c.ranks {
		switch h := headers[rank*headerFields:]; {
		case h[headerRefused] != 0:
			return fmt.Errorf("rank %d refused its batch", rank)
		case h[headerFingerprint] != c.fingerprint:
			return fmt.Errorf("rank %d runs another layer or placement than rank %d", rank, c.rank)
		case experts.Type(h[headerType]) != c.batch.Input.Type():
			return fmt.Errorf("the Input of rank %d is %v, but that of rank %d is %v", rank, experts.Type(h[headerType]), c.rank, c.batch.Input.Type())
		default:
			c.received, c.widest = append(c.received, int(h[headerRows])), max(c.widest, int(h[headerSlots]))
		}
	}
	return nil
}

// compute sends the rows out, computes those that arrive, and sums what comes back.
func (c *collective) compute() {
	b, sent, tokens := c.batch, len(c.sent.picks), c.batch.Input.Dim(0)
	arrived := c.dispatch()
	results := c.take(resultsIn, experts.F32, sent+tokens, c.hidden)
	if c.home != nil {
		home := b
		home.Output, home.Accumulate = c.Slice(results, 0, sent, sent+tokens), false
		c.Do(func() error { return c.home.Forward(c.ctx, c.Stream, home) })
	}
	if c.share != nil {
		c.Do(func() error { return c.share.Forward(c.ctx, c.Stream, arrived) })
	}
	c.exchange("results", c.messages(c.received, arrived.Output), c.messages(c.sent.counts, results))
	// A rank that gives up in the middle of a transfer can leave its peer with wrong bytes and no error, as NCCL's
	// kernels do when aborted. So results count only once every rank has been heard from again.
	c.exchange("confirmations", c.greetings, c.answers)
	gather(&c.Call, b.Output, results, put(c, terms, c.sent.terms, c.sent.width), b.Accumulate)
}

// dispatch exchanges the rows with their slots, and returns those that arrived as a batch for the rank's share.
func (c *collective) dispatch() experts.Batch {
	t, count := c.batch.Input.Type(), 0
	for _, n := range c.received {
		count += n
	}
	arrived := experts.Batch{
		Input: c.take(rowsIn, t, count, c.hidden), Output: c.take(resultsOut, experts.F32, count, c.hidden),
		ReplayIDs: c.take(idsIn, experts.I32, count, c.widest), ReplayWeights: c.take(weightsIn, experts.F32, count, c.widest),
	}
	rows := c.take(rowsOut, t, len(c.sent.picks), c.hidden)
	gather(&c.Call, rows, c.batch.Input, put(c, picks, c.sent.picks, 1), false)
	ids, weights := c.slotsOf(c.sent, c.ids, c.weights, c.slots, c.widest)
	c.exchange("rows",
		c.messages(c.sent.counts, rows, put(c, idsOut, ids, c.widest), put(c, weightsOut, weights, c.widest)),
		c.messages(c.received, arrived.Input, arrived.ReplayIDs, arrived.ReplayWeights))
	return arrived
}

// messages cuts each buffer into consecutive rows for each rank: counts[r] of them for rank r.
func (c *collective) messages(counts []int, buffers ...experts.Buffer) (all []Message) {
	first := 0
	for rank, count := range counts {
		for i := 0; i < len(buffers) && count > 0; i++ {
			all = append(all, Message{rank, c.Slice(buffers[i], 0, first, first+count)})
		}
		first += count
	}
	return all
}

func (c *collective) exchange(what string, sends, receives []Message) {
	c.Do(func() error { return c.await(c.ctx, c.Stream, transfer{what, sends, receives}) })
}

// take returns one of the group's buffers.
func (c *collective) take(which purpose, t experts.Type, rows, cols int) experts.Buffer {
	return c.Buffer(func() (experts.Buffer, error) { return c.matrix(which, t, rows, cols) })
}

// put returns one of the group's buffers, filled with rows of values.
func put[T float32 | int32](c *collective, which purpose, values []T, cols int) experts.Buffer {
	host := c.Buffer(func() (experts.Buffer, error) { return experts.Wrap(values, len(values)/cols, cols) })
	b := c.take(which, host.Type(), host.Dim(0), cols)
	c.Do(func() error { return c.Stream.Copy(b, host) })
	return b
}
