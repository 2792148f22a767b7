package disk

import (
	"cmp"
	"container/heap"
	"context"
	"errors"
	"math"
	"slices"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/mapped"
)

// LeastAhead is how many experts are read ahead even if they outgrow the window: one to compute, one arriving and one requested.
const LeastAhead = 3

// Use is an expert that a batch has chosen.
type Use struct {
	*Expert
	Slots int
}

// Reading is a list of experts that are used one after the other. It keeps the disk busy with those that come next.
//
// The list has four stretches: experts that were released, those that the caller has taken, those that have a frame and may still
// be arriving, and the rest. Those of the rest that are in memory are held too, unless the reading needs their frames to go on.
type Reading struct {
	store                  *Store
	tokens                 int
	list                   []entry
	released, taken, ready int // the ends of the first three stretches
	ahead, aheadBytes      int // the newcomers in the second and third
	err                    error
	weights                []experts.Expert
}

type entry struct {
	*Expert
	before    float64  // its demand without this batch
	filling   *filling // nil unless it is a newcomer, which this reading reads
	displaced bool     // another expert lost its frame to it
}

// InMemory reports whether an expert needs no read.
func (e *Expert) InMemory() bool { return e.loaded != nil }

// Begin starts to read. No expert is listed twice.
// The uses are those of a batch of so many tokens. With 0 tokens they add no demand, and the experts do not stay at the cost of others.
func (s *Store) Begin(uses []Use, tokens int) *Reading {
	r, weight := &Reading{store: s, tokens: tokens, list: make([]entry, len(uses))}, 0.0
	s.room = s.most
	if tokens > 0 {
		weight = s.clock.advance(tokens)
	}
	for i, use := range uses {
		e := use.Expert
		if r.list[i] = (entry{Expert: e, before: e.demand}); e.frame != nil {
			heap.Remove(s.heapOf(e), e.index)
		}
		if tokens > 0 {
			e.demand = logSum(e.demand, weight+math.Log2(float64(use.Slots)))
		}
	}
	r.readAhead()
	return r
}

// readAhead starts the reads for which there is room.
func (r *Reading) readAhead() {
	s := r.store
	for ; r.ready < len(r.list) && r.err == nil; r.ready++ {
		e := &r.list[r.ready]
		if e.frame != nil {
			continue
		}
		if r.ahead >= LeastAhead && r.aheadBytes+e.bytes > s.window {
			return
		}
		if e.frame, e.displaced, r.err = s.allocate(e.frameBytes, r.victim); e.frame == nil {
			return
		}
		e.filling = s.filler.start(&e.layout, e.frame)
		r.ahead, r.aheadBytes = r.ahead+1, r.aheadBytes+e.bytes
	}
}

// victim returns the expert that is to lose its frame, or nil. Where the list's own experts fill the store and the disk would
// fall idle, that is the one which is needed last.
func (r *Reading) victim() *Expert {
	if e := r.store.popVictim(); e != nil || r.ready-r.released >= LeastAhead {
		return e
	}
	for _, e := range slices.Backward(r.list[r.ready:]) {
		if e.frame != nil {
			return e.Expert
		}
	}
	return nil
}

// Take releases the experts that it returned before, and waits for the next one. It returns that one and those after it that have
// arrived, up to most in all. Their weights may be read until the next Take or End.
func (r *Reading) Take(ctx context.Context, most int) ([]experts.Expert, error) {
	r.release(r.taken)
	if r.readAhead(); r.err != nil {
		return nil, r.err
	}
	if r.taken == r.ready {
		return nil, errors.New("the process has no room left for an expert")
	}
	if f := r.list[r.taken].filling; f != nil {
		if err := r.store.filler.wait(ctx, f); err != nil {
			return nil, err
		}
	}
	r.store.filler.queue.Poll(false)
	r.weights = r.weights[:0]
	for bytes := 0; r.taken < r.ready && len(r.weights) < most; r.taken++ {
		e := &r.list[r.taken]
		if e.filling != nil && !e.filling.complete() {
			break
		}
		// While reads wait for room, half of the frames are left for the disk to fill meanwhile.
		if bytes += e.bytes; len(r.weights) > 0 && r.ready < len(r.list) && bytes > r.aheadBytes/2 {
			break
		}
		if r.err = r.settle(e); r.err != nil {
			return nil, r.err
		}
		r.weights = append(r.weights, *e.loaded)
	}
	return r.weights, nil
}

// settle waits for a newcomer, and makes its frame count as filled unless a read failed.
func (r *Reading) settle(e *entry) error {
	if e.loaded != nil {
		return nil
	}
	if err := r.store.filler.wait(context.Background(), e.filling); err != nil {
		return err
	}
	loaded := e.stored
	if err := e.point(buffersOf(&loaded), e.frame); err != nil {
		return err
	}
	e.loaded = &loaded
	r.store.stats.Reads++
	r.store.stats.Bytes += e.bytes
	return nil
}

// release makes the experts before a place in the list idle.
func (r *Reading) release(end int) {
	s := r.store
	for ; r.released < end; r.released++ {
		e := &r.list[r.released]
		if e.filling != nil {
			r.ahead, r.aheadBytes = r.ahead-1, r.aheadBytes-e.bytes
		}
		switch {
		case e.frame == nil:
		case r.settle(e) != nil: // Take has reported that, or nobody has used the expert
			r.err = cmp.Or(r.err, s.free(e.evict()))
		default:
			e.passing = r.tokens == 0 || e.displaced && !s.stays(e.before, r.tokens)
			heap.Push(s.heapOf(e.Expert), e.Expert)
		}
	}
}

// End waits for the reads under way, and releases every expert. If one of their files has been changed or closed, that is an
// error even for experts that were in memory, as it is when weights are used where they lie.
func (r *Reading) End() error {
	r.release(len(r.list))
	var files mapped.Files
	for _, e := range r.list {
		for _, f := range e.files {
			files = files.With(f)
		}
	}
	return cmp.Or(r.err, explain(files.Read(func() error { return nil })))
}
