package parallel

import (
	"errors"
	"slices"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/sequence"
	"github.com/moe/moe/mask"
)

// The tokens of a bound are cut into pieces, so that one can travel while another is computed. Each piece reads the
// experts' weights again, so there are only as many as give an expert pieceRows rows on average.
const (
	pieceRows  = 128
	mostPieces = 4
)

func (l *boundedLayer) pieceCount() int {
	rows := int64(l.ranks) * int64(l.bound.Tokens) * int64(l.bound.Slots) / int64(len(l.placement))
	return min(max(int(min(rows/pieceRows, mostPieces)), 1), l.bound.Tokens)
}

// layout is all that decides the sizes of a layer's messages.
type layout struct {
	Bound
	hidden, pieces int
}

// fixedBuffers is the memory and the messages of a round trip. A group's layers of one layout share them.
// B is the bound on tokens, and N the number of ranks.
type fixedBuffers struct {
	rows, ids, weights experts.Buffer // [B, ...]: this rank's tokens, which every rank receives
	skips              experts.Buffer // like ids, and all -1
	// pieces has the rows of all ranks for each piece of the tokens, as a batch for this rank's share.
	pieces []experts.Batch
	// steps[i] sends piece i out, and the results of piece i-2 back, as far as those exist.
	steps []transfer
	// returned, [(N+1)·B, H], has each rank's results for this one's tokens, and then those of the shared and identity experts.
	returned experts.Buffer
	terms    experts.Buffer // I32 [B, N+1]: the rows of returned that make up each token's sum

	sealOut, sealsIn experts.Buffer // I32 [1, sealDigits] and [N, sealDigits]
	sealing          transfer
}

// transfer is one exchange, with the name that errors give it.
type transfer struct {
	what            string
	sends, receives []Message
}

func (t *transfer) add(peer int, sent, received experts.Buffer) {
	t.sends, t.receives = append(t.sends, Message{peer, sent}), append(t.receives, Message{peer, received})
}

// fixedBuffersFor returns the buffers of a layout, which stay until the group is closed.
func (g *Group) fixedBuffersFor(s *experts.Stream, of layout) (*fixedBuffers, error) {
	if f := g.layouts[of]; f != nil {
		return f, nil
	}
	var owned []experts.Buffer
	c, tokens, all := &sequence.Call{Stream: s}, of.Tokens, g.ranks*of.Tokens
	alloc := func(t experts.Type, rows, cols int) experts.Buffer {
		owned = append(owned, c.Buffer(func() (experts.Buffer, error) { return g.device.Alloc(t, rows, cols) }))
		return owned[len(owned)-1]
	}
	f := &fixedBuffers{
		rows: alloc(of.Type, tokens, of.hidden), ids: alloc(experts.I32, tokens, of.Slots), weights: alloc(experts.F32, tokens, of.Slots),
		returned: alloc(of.Type, all+tokens, of.hidden), sealOut: alloc(experts.I32, 1, sealDigits), sealsIn: alloc(experts.I32, g.ranks, sealDigits),
	}
	arrived := experts.Batch{
		Input: alloc(of.Type, all, of.hidden), Output: alloc(of.Type, all, of.hidden),
		ReplayIDs: alloc(experts.I32, all, of.Slots), ReplayWeights: alloc(experts.F32, all, of.Slots),
	}
	if c.Err == nil { // the device had room for far more than these take on the host
		terms := make([]int32, all+tokens)
		for i := range terms {
			terms[i] = int32(i%(g.ranks+1)*tokens + i/(g.ranks+1))
		}
		f.terms = upload(c, &owned, terms, tokens, g.ranks+1)
		f.skips = upload(c, &owned, slices.Repeat([]int32{mask.Skip}, tokens*of.Slots), tokens, of.Slots)
	}
	if f.cut(c, arrived, of.pieces, g.ranks); c.Err != nil {
		return nil, errors.Join(c.Err, free(owned))
	}
	g.layouts[of], g.lasting = f, append(g.lasting, owned...)
	return f, nil
}

// cut divides the rows that arrive into pieces, each with the tokens of one rank after another, and lists the messages.
func (f *fixedBuffers) cut(c *sequence.Call, arrived experts.Batch, pieces, ranks int) {
	tokens := f.rows.Dim(0)
	f.steps, f.sealing.what = make([]transfer, pieces+2), "confirmations"
	for i := range pieces {
		first := tokens / pieces * i
		count := tokens / pieces
		if i == pieces-1 {
			count = tokens - first
		}
		rows := func(b experts.Buffer, first, count int) experts.Buffer { return c.Slice(b, 0, first, first+count) }
		whole := func(b experts.Buffer) experts.Buffer { return rows(b, ranks*first, ranks*count) }
		piece := experts.Batch{
			Input: whole(arrived.Input), Output: whole(arrived.Output), ReplayIDs: whole(arrived.ReplayIDs), ReplayWeights: whole(arrived.ReplayWeights),
		}
		out, back := &f.steps[i], &f.steps[i+2]
		f.pieces, out.what, back.what = append(f.pieces, piece), "rows", "results"
		for rank := range ranks {
			out.add(rank, rows(f.rows, first, count), rows(piece.Input, rank*count, count))
			out.add(rank, rows(f.ids, first, count), rows(piece.ReplayIDs, rank*count, count))
			out.add(rank, rows(f.weights, first, count), rows(piece.ReplayWeights, rank*count, count))
			back.add(rank, rows(piece.Output, rank*count, count), rows(f.returned, rank*tokens+first, count))
		}
	}
	for rank := range ranks {
		f.sealing.add(rank, f.sealOut, c.Slice(f.sealsIn, 0, rank, rank+1))
	}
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
