package offload

import (
	"cmp"
	"container/heap"
	"math"
	"slices"

	"github.com/moe/moe/experts"
)

// The cache keeps the experts of the greatest demand: the count of their uses, of which older ones count for less.
// The constants come from replaying traces of three models.
const (
	// halfLife is the tokens after which a use counts half.
	halfLife = 16
	// batchTokens is the most tokens that one batch counts as. A long prompt would otherwise outweigh all that
	// went before, and its first layers would evict what its later ones are about to use.
	batchTokens = 4
	// A newcomer replaces an expert whose demand is less by this factor, so that near equals
	// do not keep swapping.
	margin = 1.25
	// One without a pinned copy holds up the call that uploads it, and must be ahead by so many uses too.
	unpinnedLead = 4
)

// expert is a routed expert with weights.
type expert struct {
	id      int32
	weights experts.Expert
	place   Place
	pool    *pool
	image   *image // nil if it has no pinned copy

	demand, before float64 // with and without the latest batch that used it
	passing        bool    // its slot is the first to be given away, whatever its demand
	slot           *slot   // nil while it is absent
	arriving       bool    // its upload may not be complete
	chosen         bool    // for the wave that is being queued
}

// slot is room for one expert on the device.
type slot struct {
	memory experts.Buffer
	holder *expert
	demand float64 // its holder's, when it last became idle; negative if that is passing
	index  int     // among the idle slots, or -1
}

// pool is the slots of one size, which all the layers share.
type pool struct {
	bytes      int
	candidates int // the experts that compete for its slots
	size       int
	idle       slotHeap // the slots that no queued work uses
}

// hold keeps an expert's slot from being given away until release.
func (e *expert) hold() {
	if e.slot.index >= 0 {
		heap.Remove(&e.pool.idle, e.slot.index)
	}
}

func (e *expert) release() {
	if s := e.slot; s != nil && s.index < 0 && e.place == Cached {
		if s.demand = e.demand; e.passing {
			s.demand = -1
		}
		heap.Push(&e.pool.idle, s)
	}
}

// claim evicts the expert of least demand among the idle slots, of which there must be one, and holds its slot for e.
func (e *expert) claim() {
	s := heap.Pop(&e.pool.idle).(*slot)
	if s.holder != nil {
		s.holder.slot = nil
	}
	s.holder, e.slot = e, s
}

// evict empties an expert's slot, if it has one.
func (e *expert) evict() {
	if s := e.slot; s != nil {
		e.hold()
		s.holder, s.demand, e.slot = nil, 0, nil
		heap.Push(&e.pool.idle, s)
	}
}

// deserves reports whether an absent expert is worth an upload that no call is waiting for. use is what one use adds.
func (e *expert) deserves(use float64) bool {
	if e.place != Cached || len(e.pool.idle) == 0 {
		return false
	}
	bar := margin * max(e.pool.idle[0].demand, 0)
	if e.image == nil {
		bar += unpinnedLead * use
	}
	return e.demand > bar
}

// choose decides which of a large batch's absent experts, given in rising demand, stay after their waves. Each that does
// takes the place of an expert that is then passing; the rest are passing themselves. Against another layer's expert
// a newcomer counts without this batch, which that layer may be about to get too.
func choose(absent, layer []*expert) {
	own := slices.DeleteFunc(slices.Clone(layer), func(e *expert) bool { return e == nil || e.place != Cached || e.slot == nil })
	slices.SortFunc(own, byDemand)
	var held []*expert
	coldest := func(p *pool) *expert {
		for len(p.idle) > 0 && p.idle[0].holder != nil {
			e := p.idle[0].holder
			if !e.passing {
				return e
			}
			e.hold()
			held = append(held, e)
		}
		return nil
	}
	for _, e := range slices.Backward(absent) {
		loser := coldest(e.pool)
		if loser != nil && e.before <= margin*loser.demand {
			loser = nil
		}
		if i := slices.IndexFunc(own, func(o *expert) bool { return o.pool == e.pool && !o.passing }); loser == nil && i >= 0 && e.demand > margin*own[i].demand {
			loser = own[i]
		}
		if e.passing = loser == nil; loser == nil {
			continue
		}
		if loser.passing = true; loser.slot.index >= 0 {
			loser.hold()
			held = append(held, loser)
		}
	}
	for _, e := range held {
		e.release()
	}
}

func byDemand(a, b *expert) int { return cmp.Compare(a.demand, b.demand) }

// demand weighs uses. Instead of shrinking the old ones, it lets new ones grow.
type demand struct {
	now    float64   // in tokens
	clocks []float64 // of each layer
	all    []*expert
}

// advance moves a layer on by a batch, and returns what each use by that batch adds to an expert's demand.
// Layers that see the same tokens keep the same time, and one that was left out catches up.
func (d *demand) advance(layer, tokens int) float64 {
	const epoch = 64 * halfLife
	if d.now > epoch {
		d.rewind(epoch)
	}
	counted := float64(min(tokens, batchTokens))
	d.now = max(d.now, d.clocks[layer]+counted)
	d.clocks[layer] = d.now
	return d.use() * counted / float64(tokens)
}

// use returns what one use by a single token adds at present.
func (d *demand) use() float64 { return math.Exp2(d.now / halfLife) }

// rewind keeps demands finite. It changes the order of none.
func (d *demand) rewind(tokens float64) {
	d.now -= tokens
	for i := range d.clocks {
		d.clocks[i] -= tokens
	}
	factor := math.Exp2(-tokens / halfLife)
	for _, e := range d.all {
		if e.demand *= factor; e.slot != nil {
			e.slot.demand *= factor
		}
	}
}

// slotHeap has the slot of least demand first.
type slotHeap []*slot

func (h slotHeap) Len() int           { return len(h) }
func (h slotHeap) Less(i, j int) bool { return h[i].demand < h[j].demand }

func (h slotHeap) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].index, h[j].index = i, j
}

func (h *slotHeap) Push(s any) {
	s.(*slot).index = len(*h)
	*h = append(*h, s.(*slot))
}

func (h *slotHeap) Pop() any {
	last := len(*h) - 1
	s := (*h)[last]
	*h, s.index = (*h)[:last], -1
	return s
}
