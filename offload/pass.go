package offload

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/steps"
	"github.com/moe/moe/mask"
)

// pinnedSlots is the most slots that kernels read straight from pinned memory. More get a copy on the device.
const pinnedSlots = 256

// pass is one call of an offloaded layer.
//
// The calls of a cache are ordered on the device, whatever their streams, and each waits for its own routing. From then on
// no earlier call uses a slot or the workspace.
type pass struct {
	steps.Call
	*layer
	ctx           context.Context
	batch         experts.Batch // once routed, with the IDs and Weights that every wave replays
	tokens, slots int
	began         int // the turn of its first wave
	// The parts add up in sum, which is Output itself unless widened.
	sum                 experts.Buffer
	accumulate, widened bool
}

func (p *pass) queue(operation func(experts.Queue) error) { queue(&p.Call, operation) }

func (p *pass) begin(q experts.Queue) error {
	switch capturing, err := p.backend.Capturing(q); {
	case err != nil:
		return err
	case capturing:
		return errors.New("an offloaded layer cannot be captured in a graph, as the host takes part in every call")
	}
	if p.began = p.turn; p.last != p.Stream {
		return p.done.Hold(q)
	}
	return nil
}

func (p *pass) run() {
	few := p.tokens <= p.cpuTokens
	if p.route(few || p.alwaysCPU); p.Err != nil || p.tokens == 0 {
		return
	}
	// Rounding a 16-bit Output once more, for the CPU's part, would show only beside float32 weights.
	if p.sum, p.accumulate = p.batch.Output, p.batch.Accumulate; p.precise && p.sum.Type() != experts.F32 {
		p.widen()
	}
	if few {
		p.besideCPU()
	} else {
		p.inWaves()
	}
	if p.widened {
		p.add(p.batch.Output, p.sum, p.batch.Accumulate)
	}
}

// widen has the parts add up in float32, and Output written last.
func (p *pass) widen() {
	p.sum, p.accumulate, p.widened = p.onDevice(&p.gpuTotal, experts.F32, p.tokens, p.hidden), false, true
}

// route queues the choice of slots, which checks the whole batch, and brings the host its copy of them.
func (p *pass) route(withInput bool) {
	b := &p.batch
	ids, weights := p.pinned(&p.ids, experts.I32, p.tokens, p.slots), p.pinned(&p.weights, experts.F32, p.tokens, p.slots)
	small := p.tokens*p.slots <= pinnedSlots
	destination := func(given *experts.Buffer, pinned experts.Buffer, a *deviceArea) (copied bool) {
		switch {
		case !given.IsZero():
		case small:
			*given = pinned
			return false
		default:
			*given = p.onDevice(a, pinned.Type(), p.tokens, p.slots)
		}
		return true
	}
	copyIDs, copyWeights := destination(&b.IDs, ids, &p.gpuIDs), destination(&b.Weights, weights, &p.gpuWeights)
	p.Do(func() error { return p.Stream.Route(p.routers, *b) })
	if copyIDs {
		p.copyIDs(ids, b.IDs)
	}
	if withInput && copyWeights {
		p.add(weights, b.Weights, false)
	}
	if withInput {
		p.add(p.pinned(&p.x, experts.F32, p.tokens, p.hidden), b.Input, false)
	}
	p.queue(p.routed.Set)
}

func (p *pass) copyIDs(dst, src experts.Buffer) {
	p.Do(func() error { return p.Stream.Mask(dst, src, experts.Mask{Experts: len(p.members)}) })
}

// add adds src to dst, or copies it there.
func (p *pass) add(dst, src experts.Buffer, accumulate bool) {
	rows := p.Single(src)
	p.Do(func() error { return p.Stream.Combine(dst, experts.Sum{Rows: rows, Accumulate: accumulate}) })
}

// tally waits for the slots and adds them to the demand. It lists the experts in use, each list in rising demand,
// and holds those that are present.
func (p *pass) tally() {
	if p.queue(func(experts.Queue) error { return p.routed.Wait() }); p.Err != nil {
		return
	}
	uses := p.uses[:1+len(p.members)]
	clear(uses)
	for _, id := range p.ids.int32s()[:p.tokens*p.slots] {
		uses[1+id]++
	}
	use := p.demand.advance(p.index, p.tokens)
	for id, n := range uses[1:] {
		e := p.members[id]
		switch {
		case n == 0 || e == nil:
			continue
		case e.present():
			p.hits, p.stats.Hits = append(p.hits, e), p.stats.Hits+n
		default:
			p.misses, p.stats.Misses = append(p.misses, e), p.stats.Misses+n
		}
		e.before, e.demand, e.passing = e.demand, e.demand+use*float64(n), false
		if e.slot != nil {
			e.hold()
		}
	}
	slices.SortFunc(p.hits, byDemand)
	slices.SortFunc(p.misses, byDemand)
}

func (e *expert) present() bool { return e.slot != nil && !e.arriving }

// compute queues the device's part for the chosen experts. The first of a call also has the identity experts and the shared one.
func (p *pass) compute(chosen func(*expert) bool) {
	// Each turn takes the next row, which is free, as no more than wavesInFlight turns before it can still be running.
	const rows = wavesInFlight + 1
	first, ids, row := p.turn == p.began, len(p.members), p.turn%rows
	table := p.Slice(p.Slice(p.pinned(&p.tables, experts.I32, rows, p.widest), 0, row, row+1), 1, 0, ids)
	if p.Do(p.ctx.Err); p.Err != nil {
		return
	}
	p.turn++
	entries := p.tables.int32s()[row*p.widest:]
	for id, e := range p.members {
		if entries[id] = mask.Skip; e == nil && first || e != nil && chosen(e) {
			entries[id] = int32(id)
		}
	}
	if p.tokens*p.slots > pinnedSlots {
		near := p.onDevice(&p.gpuTable, experts.I32, 1, ids)
		p.copyIDs(near, table)
		table = near
	}
	b := &p.batch
	part := experts.Batch{
		Input: b.Input, Output: p.sum, Accumulate: p.accumulate || !first, ReplayIDs: b.IDs, ReplayWeights: b.Weights, Keep: b.Keep,
		Table: p.Buffer(func() (experts.Buffer, error) { return table.Reshape(ids) }),
	}
	p.queue(func(q experts.Queue) error { return p.gpu.Forward(p.ctx, q, part, first) })
}

// computeOnly is compute for a list.
func (p *pass) computeOnly(list []*expert) {
	for _, e := range list {
		e.chosen = true
	}
	p.compute(func(e *expert) bool { return e.chosen })
	for _, e := range list {
		e.chosen = false
	}
}

// admit gives an expert a slot, for the next upload.
func (p *pass) admit(e *expert) {
	e.claim()
	e.arriving, p.arriving = true, append(p.arriving, e)
}

// upload queues the experts that were admitted.
func (p *pass) upload() {
	if len(p.arriving) == 0 {
		return
	}
	p.pace.sent(p.arriving)
	p.Do(func() error {
		return p.uploads.Do(func(q experts.Queue) error {
			for _, e := range p.arriving {
				if err := p.send(q, e); err != nil {
					return err
				}
				p.stats.Uploads++
				p.stats.UploadedBytes += e.pool.bytes
			}
			return errors.Join(p.gpu.Publish(q), p.arrived.Set(q))
		})
	})
}

// awaitUploads holds the stream back until the layer's uploads are complete.
func (p *pass) awaitUploads() {
	if len(p.arriving) > 0 {
		if p.queue(p.arrived.Hold); p.Err == nil {
			p.settle()
		}
	}
}

// end lets go of the slots, which the next call leaves alone until this one is complete. After a failure it trusts
// no upload that it has not seen arrive.
func (p *pass) end() {
	err := p.Stream.Do(func(q experts.Queue) error {
		if err := p.done.Set(q); err != nil || p.Err == nil && p.tokens > 0 {
			return err
		}
		return p.done.Wait() // as the call may not have waited for its routing
	})
	p.last, p.Err = p.Stream, cmp.Or(p.Err, err)
	if p.Err != nil {
		for _, e := range p.arriving {
			e.evict()
		}
		p.settle()
	}
	for _, list := range [...]*[]*expert{&p.hits, &p.misses} {
		for _, e := range *list {
			e.release()
		}
		*list = (*list)[:0]
	}
}
