package parallel

import (
	"context"
	"errors"
	"fmt"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/steps"
)

// pass is one call of a layer on one rank.
type pass struct {
	steps.Call
	*layer
	ctx   context.Context
	batch experts.Batch

	// The batch's routing, [T, slots], and what follows from it:
	slots   int
	ids     []int32
	weights []float32
	sent    plan

	greetings, answers []Message
	received           []int // the rows from each rank
	widest             int   // the most slots that a rank's tokens have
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

func (l *layer) Forward(ctx context.Context, s *experts.Stream, batch experts.Batch) error {
	switch {
	case s.Device() != l.device:
		return errors.New("forward: it needs a stream of the layer's device")
	case s.Queue() == nil:
		return fmt.Errorf("the stream is %w", experts.ErrClosed)
	}
	l.mutex.Lock()
	defer l.mutex.Unlock()
	if l.err != nil {
		return l.err
	}
	p := &pass{Call: steps.Call{Stream: s}, layer: l, ctx: ctx, batch: batch}
	p.route()
	refusal := p.Err
	p.Err = nil
	headers := p.greet(refusal != nil)
	if p.Err == nil {
		if refusal == nil {
			refusal = p.agree(headers)
		}
		if refusal != nil {
			return refusal // on every rank, so they stay in step
		}
		p.run()
	}
	if p.Err != nil {
		l.err = fmt.Errorf("%w: %w", ErrBroken, errors.Join(refusal, p.Err))
		return l.err
	}
	return p.Finish()
}

// route checks the whole batch, chooses the experts and plans what to send.
func (p *pass) route() {
	b := &p.batch
	p.slots, p.Err = steps.Slots(b, p.hidden, p.topK)
	if b.IDs.IsZero() {
		b.IDs = p.take(routedIDs, experts.I32, b.Input.Dim(0), p.slots)
	}
	if b.Weights.IsZero() {
		b.Weights = p.take(routedWeights, experts.F32, b.Input.Dim(0), p.slots)
	}
	p.Do(func() error { return p.Stream.Route(p.routers, *b) })
	p.ids = steps.Fetch(&p.Call, b.IDs, experts.Buffer.Int32s)
	p.weights = steps.Fetch(&p.Call, b.Weights, experts.Buffer.Float32s)
	if p.sent.counts = make([]int, p.ranks); p.Err == nil {
		p.sent = p.plan(p.ids, p.slots)
	}
}

// greet tells every rank what to expect, and returns the headers of all.
func (p *pass) greet(refused bool) []int32 {
	header := [headerFields]int32{headerFingerprint: p.fingerprint, headerType: int32(p.batch.Input.Type()), headerSlots: int32(p.slots)}
	if refused {
		header[headerRefused] = 1
	}
	var headers []int32
	var ones []int
	for _, rows := range p.sent.counts {
		header[headerRows] = int32(rows)
		headers, ones = append(headers, header[:]...), append(ones, 1)
	}
	in := p.take(headersIn, experts.I32, p.ranks, headerFields)
	p.greetings, p.answers = p.messages(ones, put(p, headersOut, headers, headerFields)), p.messages(ones, in)
	p.exchange("counts", p.greetings, p.answers)
	return steps.Fetch(&p.Call, in, experts.Buffer.Int32s)
}

// agree reads the headers. If any rank finds an error in them, all do.
func (p *pass) agree(headers []int32) error {
	for rank := range p.ranks {
		switch h := headers[rank*headerFields:]; {
		case h[headerRefused] != 0:
			return fmt.Errorf("rank %d refused its batch", rank)
		case h[headerFingerprint] != p.fingerprint:
			return fmt.Errorf("rank %d runs another layer or placement than rank %d", rank, p.rank)
		case experts.Type(h[headerType]) != p.batch.Input.Type():
			return fmt.Errorf("the Input of rank %d is %v, but that of rank %d is %v", rank, experts.Type(h[headerType]), p.rank, p.batch.Input.Type())
		default:
			p.received, p.widest = append(p.received, int(h[headerRows])), max(p.widest, int(h[headerSlots]))
		}
	}
	return nil
}

// run sends the rows out, computes those that arrive, and sums what comes back. It writes Output last, since that may be Input.
func (p *pass) run() {
	b, sent, tokens := p.batch, len(p.sent.picks), p.batch.Input.Dim(0)
	arrived := p.dispatch()
	results := p.take(resultsIn, experts.F32, sent+tokens, p.hidden)
	if p.home != nil {
		home := experts.Batch{
			Input: b.Input, Output: p.Slice(results, 0, sent, sent+tokens), Keep: b.Keep,
			ReplayIDs: put(p, homeIDs, p.identitySlots(p.ids), p.slots), ReplayWeights: b.Weights,
		}
		p.Do(func() error { return p.home.Forward(p.ctx, p.Stream, home) })
	}
	if p.share != nil {
		p.Do(func() error { return p.share.Forward(p.ctx, p.Stream, arrived) })
	}
	p.exchange("results", p.messages(p.received, arrived.Output), p.messages(p.sent.counts, results))
	// A rank that gives up in the middle of a transfer can leave its peer with wrong bytes and no error, as NCCL's
	// kernels do when aborted. So results count only once every rank has been heard from again.
	p.exchange("confirmations", p.greetings, p.answers)
	p.gather(b.Output, results, put(p, terms, p.sent.terms, p.sent.width), b.Accumulate)
	// This waits for the sum, so that another stream may use the buffers next. Sync would take the caller's report.
	steps.Fetch(&p.Call, p.Slice(p.scratch[headersIn], 0, 0, 1), experts.Buffer.Int32s)
}

// dispatch exchanges the rows with their slots, and returns those that arrived as a batch for the rank's share.
func (p *pass) dispatch() experts.Batch {
	t, count := p.batch.Input.Type(), 0
	for _, n := range p.received {
		count += n
	}
	arrived := experts.Batch{
		Input: p.take(rowsIn, t, count, p.hidden), Output: p.take(resultsOut, experts.F32, count, p.hidden),
		ReplayIDs: p.take(idsIn, experts.I32, count, p.widest), ReplayWeights: p.take(weightsIn, experts.F32, count, p.widest),
	}
	rows := p.take(rowsOut, t, len(p.sent.picks), p.hidden)
	p.gather(rows, p.batch.Input, put(p, picks, p.sent.picks, 1), false)
	ids, weights := p.slotsOf(p.sent, p.ids, p.weights, p.slots, p.widest)
	p.exchange("rows",
		p.messages(p.sent.counts, rows, put(p, idsOut, ids, p.widest), put(p, weightsOut, weights, p.widest)),
		p.messages(p.received, arrived.Input, arrived.ReplayIDs, arrived.ReplayWeights))
	return arrived
}

// messages cuts each buffer into so many rows for each rank.
func (p *pass) messages(counts []int, buffers ...experts.Buffer) (all []Message) {
	first := 0
	for rank, count := range counts {
		for i := 0; i < len(buffers) && count > 0; i++ {
			all = append(all, Message{rank, p.Slice(buffers[i], 0, first, first+count)})
		}
		first += count
	}
	return all
}

func (p *pass) exchange(what string, sends, receives []Message) {
	p.Do(func() error {
		ctx, cancel := context.WithTimeoutCause(p.ctx, p.timeout, fmt.Errorf("no answer within %v: %w", p.timeout, context.DeadlineExceeded))
		defer cancel()
		if err := p.transport.Exchange(ctx, p.Stream, sends, receives); err != nil {
			return fmt.Errorf("exchanging %s: %w", what, err)
		}
		return nil
	})
}

// take returns one of the group's buffers.
func (p *pass) take(which part, t experts.Type, rows, cols int) experts.Buffer {
	return p.Buffer(func() (experts.Buffer, error) { return p.matrix(which, t, rows, cols) })
}

// put returns one of the group's buffers, filled with rows of values.
func put[T float32 | int32](p *pass, which part, values []T, cols int) experts.Buffer {
	host := p.Buffer(func() (experts.Buffer, error) { return experts.Wrap(values, len(values)/cols, cols) })
	b := p.take(which, host.Type(), host.Dim(0), cols)
	p.Do(func() error { return p.Stream.Copy(b, host) })
	return b
}
