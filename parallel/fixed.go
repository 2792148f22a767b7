package parallel

import (
	"errors"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/sequence"
	"github.com/moe/moe/mask"
)

// layout is all that decides the sizes of a layer's messages.
type layout struct {
	Bound
	hidden int
}

// fixedBuffers is the memory and the messages of a round trip. A group's layers of one layout share them.
// B is the bound on tokens, and P the number of ranks that this one sends its tokens to.
type fixedBuffers struct {
	rows, ids, weights experts.Buffer // [B, ...]: this rank's tokens
	skips              experts.Buffer // like ids, and all -1
	steps              []step
	// returned, [(P+1)·B, H], has the results of each of those ranks, and then those of the shared and identity experts.
	returned experts.Buffer
	terms    experts.Buffer // I32 [B, P+1]: the rows of returned that make up each token's sum

	sealOut, sealsIn experts.Buffer // I32 [1, sealDigits] and [ranks, sealDigits]
	sealing          transfer
}

// step is the parts of a round trip that can run at the same time, since each works on another piece. Any may be absent.
type step struct {
	transfer
	piece experts.Batch // the rows of all ranks, for this rank's share
	// sum, with the arguments of gather, adds up the results of a machine's ranks.
	sum struct{ dst, rows, terms experts.Buffer }
}

func (s *step) computes() bool { return !s.piece.Input.IsZero() || !s.sum.dst.IsZero() }

// transfer is one exchange, with the name that errors give it.
type transfer struct {
	what            string
	sends, receives []Message
}

func (t *transfer) add(peer int, sent, received experts.Buffer) {
	t.sends, t.receives = append(t.sends, Message{peer, sent}), append(t.receives, Message{peer, received})
}

// hops returns the ranks that this one sends its tokens to, and then, if those are not all, the ranks that it passes theirs on to.
func (g *Group) hops(perMachine int) [][]int {
	if perMachine <= 1 || perMachine == g.ranks {
		return [][]int{series(0, 1, g.ranks)}
	}
	place := g.rank % perMachine
	return [][]int{series(place, perMachine, g.ranks/perMachine), series(g.rank-place, 1, perMachine)}
}

func series(first, stride, count int) (all []int) {
	for i := range count {
		all = append(all, first+i*stride)
	}
	return all
}

// fixedBuffersFor returns the buffers of a layout, which stay until the group is closed.
func (g *Group) fixedBuffersFor(s *experts.Stream, of layout) (*fixedBuffers, error) {
	if f := g.layouts[of]; f != nil {
		return f, nil
	}
	b, hops, tokens := &builder{Call: sequence.Call{Stream: s}, layout: of}, g.hops(of.PerMachine), of.Tokens
	own := b.batch(tokens)
	f := &fixedBuffers{
		rows: own.Input, ids: own.ReplayIDs, weights: own.ReplayWeights, returned: b.alloc(of.Type, (len(hops[0])+1)*tokens, of.hidden),
		sealOut: b.alloc(experts.I32, 1, sealDigits), sealsIn: b.alloc(experts.I32, g.ranks, sealDigits), sealing: transfer{what: "confirmations"},
	}
	f.terms = b.table(tokens, len(hops[0])+1, func(row, col int) int { return col*tokens + row })
	f.skips = b.table(tokens, of.Slots, func(int, int) int { return mask.Skip })
	for i := range of.Pieces {
		first, count := tokens/of.Pieces*i, tokens/of.Pieces
		if i == of.Pieces-1 {
			count = tokens - first
		}
		piece := experts.Batch{
			Input: b.rows(f.rows, first, count), ReplayIDs: b.rows(f.ids, first, count), ReplayWeights: b.rows(f.weights, first, count),
		}
		b.travel(i, piece, hops, func(peer int) experts.Buffer { return b.rows(f.returned, peer*tokens+first, count) })
	}
	for rank := range g.ranks {
		f.sealing.add(rank, f.sealOut, b.rows(f.sealsIn, rank, 1))
	}
	if b.Err != nil {
		return nil, errors.Join(b.Err, free(b.owned))
	}
	f.steps, g.layouts[of], g.lasting = b.steps, f, append(g.lasting, b.owned...)
	return f, nil
}

// builder allocates the buffers of a layout, and lists its steps.
type builder struct {
	sequence.Call
	layout
	owned []experts.Buffer
	steps []step
}

// travel sends some tokens over the hops and their results back, from a step on, and returns the step after its last.
// results gives the place for the results of each rank of the first hop.
func (b *builder) travel(at int, sent experts.Batch, hops [][]int, results func(peer int) experts.Buffer) int {
	peers, count := hops[0], sent.Input.Dim(0)
	all := len(peers) * count
	arrived, out := b.batch(all), b.step(at)
	arrived.Output, out.what = b.alloc(b.Type, all, b.hidden), "rows"
	for i, peer := range peers {
		out.add(peer, sent.Input, b.rows(arrived.Input, i*count, count))
		out.add(peer, sent.ReplayIDs, b.rows(arrived.ReplayIDs, i*count, count))
		out.add(peer, sent.ReplayWeights, b.rows(arrived.ReplayWeights, i*count, count))
	}
	if at++; len(hops) == 1 {
		b.step(at).piece = arrived
	} else {
		parts := b.alloc(b.Type, len(hops[1])*all, b.hidden)
		at = b.travel(at, arrived, hops[1:], func(peer int) experts.Buffer { return b.rows(parts, peer*all, all) })
		sum := &b.step(at).sum
		sum.dst, sum.rows, sum.terms = arrived.Output, parts, b.table(all, len(hops[1]), func(row, col int) int { return col*all + row })
	}
	back := b.step(at + 1)
	back.what = "results"
	for i, peer := range peers {
		back.add(peer, b.rows(arrived.Output, i*count, count), results(i))
	}
	return at + 2
}

// step returns a step, which stays in place until the next call.
func (b *builder) step(at int) *step {
	for len(b.steps) <= at {
		b.steps = append(b.steps, step{})
	}
	return &b.steps[at]
}

func (b *builder) alloc(t experts.Type, rows, cols int) experts.Buffer {
	made := b.Buffer(func() (experts.Buffer, error) { return b.Stream.Device().Alloc(t, rows, cols) })
	b.owned = append(b.owned, made)
	return made
}

// batch returns room for so many tokens with their slots.
func (b *builder) batch(tokens int) experts.Batch {
	return experts.Batch{
		Input: b.alloc(b.Type, tokens, b.hidden), ReplayIDs: b.alloc(experts.I32, tokens, b.Slots), ReplayWeights: b.alloc(experts.F32, tokens, b.Slots),
	}
}

func (b *builder) rows(of experts.Buffer, first, count int) experts.Buffer {
	return b.Slice(of, 0, first, first+count)
}

// table returns a constant I32 matrix.
func (b *builder) table(rows, cols int, entry func(row, col int) int) experts.Buffer {
	if b.Err != nil { // a bound that the device has no room for might exhaust the host too
		return experts.Buffer{}
	}
	values := make([]int32, rows*cols)
	for i := range values {
		values[i] = int32(entry(i/cols, i%cols))
	}
	return upload(&b.Call, &b.owned, values, rows, cols)
}

// upload copies values to a new buffer on the device, which it adds to a list.
func upload(c *sequence.Call, owned *[]experts.Buffer, values []int32, shape ...int) experts.Buffer {
	host := c.Buffer(func() (experts.Buffer, error) { return experts.Wrap(values, shape...) })
	b := c.Buffer(func() (experts.Buffer, error) { return c.Stream.Upload(host) })
	*owned = append(*owned, b)
	return b
}

func free(buffers []experts.Buffer) (err error) {
	for _, b := range buffers {
		err = errors.Join(err, b.Free())
	}
	return err
}
