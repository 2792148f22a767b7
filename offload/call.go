package offload

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/sequence"
	"github.com/moe/moe/mask"
)

// pinnedSlots is the most slots that kernels read straight from pinned memory. More get a copy on the device.
const pinnedSlots = 256

// pagedCall is one call of an offloaded layer.
//
// The calls of a cache are ordered on the device, whatever their streams, and each waits for its own routing. From then on
// no earlier call uses a frame or the workspace.
type pagedCall struct {
	sequence.Call
	*pagedLayer
	ctx           context.Context
	batch         experts.Batch // once it is routed, its IDs and Weights hold the slots that every part replays
	tokens, slots int
	began         int       // the turn of the call's first part
	factors       []float32 // of each token, 1 or NaN, if the call did the routing
	// The parts add up in sum, which is Output itself unless widened.
	sum                 experts.Buffer
	accumulate, widened bool
}

func (c *pagedCall) queue(operation func(experts.Queue) error) { queue(&c.Call, operation) }

func (c *pagedCall) begin(q experts.Queue) error {
	switch capturing, err := c.backend.Capturing(q); {
	case err != nil:
		return err
	case capturing:
		return errors.New("an offloaded layer cannot be captured in a graph, as the host takes part in every call")
	}
	if c.began = c.turn; c.last != c.Stream {
		return c.done.Hold(q)
	}
	return nil
}

// run computes a batch. Around the steps of a plan, that is the batch of the experts alone, which is routed already.
func (c *pagedCall) run(batch experts.Batch, slots int) {
	c.batch, c.tokens, c.slots = batch, batch.Input.Dim(0), slots
	few := c.tokens <= c.cpuTokens
	if c.route(few || c.alwaysCPU); c.Err != nil || c.tokens == 0 {
		return
	}
	// Rounding a 16-bit Output once more, for the CPU's part, would show only beside float32 weights.
	// A layer with others reads Input twice in its first part, so that part must not overwrite it.
	if c.sum, c.accumulate = c.batch.Output, c.batch.Accumulate; c.precise && c.sum.Type() != experts.F32 || c.others != nil {
		c.widen()
	}
	if few {
		c.besideCPU()
	} else {
		c.inWaves()
	}
	if c.widened {
		c.add(c.batch.Output, c.sum, c.batch.Accumulate)
	}
	c.writeNaNs()
}

// writeNaNs gives NaN to each token whose factor is NaN. The host has the factors, so other batches pay no launch for them.
func (c *pagedCall) writeNaNs() {
	var nans experts.Buffer
	for t, factor := range c.factors {
		if factor == 1 || c.Err != nil {
			continue
		}
		if nans.IsZero() {
			nans = c.pinned(&c.nans, experts.F32, 1, c.hidden)
			copy(c.nans.float32s(), slices.Repeat([]float32{factor}, c.hidden))
		}
		c.add(c.Slice(c.batch.Output, 0, t, t+1), nans, false)
	}
}

// widen has the parts add up in float32, and Output written last.
func (c *pagedCall) widen() {
	c.sum, c.accumulate, c.widened = c.onDevice(&c.gpuTotal, experts.F32, c.tokens, c.hidden), false, true
}

// route queues the choice of slots, unless the batch is routed already, and brings the host its copy of them.
func (c *pagedCall) route(withInput bool) {
	b := &c.batch
	ids, weights := c.pinned(&c.ids, experts.I32, c.tokens, c.slots), c.pinned(&c.weights, experts.F32, c.tokens, c.slots)
	small := c.tokens*c.slots <= pinnedSlots
	destination := func(given *experts.Buffer, pinned experts.Buffer, a *deviceArea) (copied bool) {
		switch {
		case !given.IsZero():
		case small:
			*given = pinned
			return false
		default:
			*given = c.onDevice(a, pinned.Type(), c.tokens, c.slots)
		}
		return true
	}
	if c.routers == nil {
		b.IDs, b.Weights = b.ReplayIDs, b.ReplayWeights
	}
	copyIDs, copyWeights := destination(&b.IDs, ids, &c.gpuIDs), destination(&b.Weights, weights, &c.gpuWeights)
	if c.routers != nil {
		routing, factors := *b, c.pinned(&c.pinnedFactors, experts.F32, 1, c.tokens)
		routing.Factors = c.Buffer(func() (experts.Buffer, error) { return factors.Reshape(c.tokens) })
		if c.Do(func() error { return c.Stream.Route(c.routers, routing) }); c.Err == nil {
			c.factors = c.pinnedFactors.float32s()[:c.tokens]
		}
	}
	if copyIDs {
		c.copyIDs(ids, b.IDs)
	}
	if withInput && copyWeights {
		c.add(weights, b.Weights, false)
	}
	if withInput {
		c.add(c.pinned(&c.x, experts.F32, c.tokens, c.hidden), b.Input, false)
	}
	c.queue(c.routed.Set)
}

func (c *pagedCall) copyIDs(dst, src experts.Buffer) {
	c.Do(func() error { return c.Stream.Mask(dst, src, experts.Mask{Experts: len(c.members)}) })
}

// add adds src to dst, or copies it there.
func (c *pagedCall) add(dst, src experts.Buffer, accumulate bool) {
	rows := c.Single(src)
	c.Do(func() error { return c.Stream.Combine(dst, experts.Sum{Rows: rows, Accumulate: accumulate}) })
}

// tally waits for the slots and adds them to the demand. It lists the experts in use, each list in rising demand,
// and holds those that are present.
func (c *pagedCall) tally() {
	if c.queue(func(experts.Queue) error { return c.routed.Wait() }); c.Err != nil {
		return
	}
	uses := c.uses[:1+len(c.members)]
	clear(uses)
	for _, id := range c.ids.int32s()[:c.tokens*c.slots] {
		uses[1+id]++
	}
	use := c.demand.advance(c.index, c.tokens)
	for id, n := range uses[1:] {
		e := c.members[id]
		switch {
		case n == 0 || e == nil:
			continue
		case e.present():
			c.hits, c.stats.Hits = append(c.hits, e), c.stats.Hits+n
		default:
			c.misses, c.stats.Misses = append(c.misses, e), c.stats.Misses+n
		}
		e.before, e.demand, e.passing = e.demand, e.demand+use*float64(n), false
		if e.frame != nil {
			e.hold()
		}
	}
	slices.SortFunc(c.hits, byDemand)
	slices.SortFunc(c.misses, byDemand)
}

func (e *expert) present() bool { return e.frame != nil && !e.arriving }

// compute queues a part on the device: the chosen experts, and in a call's first part also the identity and the shared experts.
func (c *pagedCall) compute(chosen func(*expert) bool) {
	// Each part has a table that turns every other id into -1. It takes the next row of pinned memory, which is free,
	// since at most wavesInFlight earlier parts can still be running.
	const rows = wavesInFlight + 1
	first, ids, row := c.turn == c.began, len(c.members), c.turn%rows
	table := c.Slice(c.Slice(c.pinned(&c.tables, experts.I32, rows, c.widest), 0, row, row+1), 1, 0, ids)
	if c.Do(c.ctx.Err); c.Err != nil {
		return
	}
	c.turn++
	entries := c.tables.int32s()[row*c.widest:]
	for id, e := range c.members {
		if entries[id] = mask.Skip; e == nil && first || e != nil && chosen(e) {
			entries[id] = int32(id)
		}
	}
	if c.tokens*c.slots > pinnedSlots {
		near := c.onDevice(&c.gpuTable, experts.I32, 1, ids)
		c.copyIDs(near, table)
		table = near
	}
	b := &c.batch
	part := experts.Batch{
		Input: b.Input, Output: c.sum, Accumulate: c.accumulate || !first, ReplayIDs: b.IDs, ReplayWeights: b.Weights, Keep: b.Keep,
		Table: c.Buffer(func() (experts.Buffer, error) { return table.Reshape(ids) }),
	}
	if c.gpu != nil {
		c.queue(func(q experts.Queue) error { return c.gpu.Forward(c.ctx, q, part, first) })
		part.Accumulate = true
	}
	if part.Table = (experts.Buffer{}); first && c.others != nil {
		c.Do(func() error { return c.others.Forward(c.ctx, c.Stream, part) })
	}
}

// computeOnly is compute for a list.
func (c *pagedCall) computeOnly(list []*expert) {
	for _, e := range list {
		e.chosen = true
	}
	c.compute(func(e *expert) bool { return e.chosen })
	for _, e := range list {
		e.chosen = false
	}
}

// admit gives an expert a frame, for the next upload.
func (c *pagedCall) admit(e *expert) {
	e.claim()
	e.arriving, c.arriving = true, append(c.arriving, e)
}

// upload queues the experts that were admitted.
func (c *pagedCall) upload() {
	if len(c.arriving) == 0 {
		return
	}
	c.pace.sent(c.arriving)
	c.Do(func() error {
		return c.uploads.Do(func(q experts.Queue) error {
			for _, e := range c.arriving {
				if err := c.send(c.ctx, q, e); err != nil {
					return err
				}
				c.stats.Uploads++
				c.stats.UploadedBytes += e.class.bytes
			}
			return errors.Join(c.gpu.Publish(q), c.arrived.Set(q))
		})
	})
}

// awaitUploads holds the stream back until the layer's uploads are complete.
func (c *pagedCall) awaitUploads() {
	if len(c.arriving) > 0 {
		if c.queue(c.arrived.Hold); c.Err == nil {
			c.settle()
		}
	}
}

// end lets go of the frames, which the next call leaves alone until this one is complete. After a failure it trusts
// no upload that it has not seen arrive.
func (c *pagedCall) end() {
	err := c.Stream.Do(func(q experts.Queue) error {
		if err := c.done.Set(q); err != nil || c.Err == nil && c.tokens > 0 {
			return err
		}
		return c.done.Wait() // as the call may not have waited for its routing
	})
	c.last, c.Err = c.Stream, cmp.Or(c.Err, err)
	if c.Err != nil {
		for _, e := range c.arriving {
			e.evict()
		}
		c.settle()
	}
	for _, list := range [...]*[]*expert{&c.hits, &c.misses} {
		for _, e := range *list {
			e.release()
		}
		*list = (*list)[:0]
	}
}
