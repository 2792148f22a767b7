package offload

import (
	"cmp"
	"container/heap"
	"math"
	"slices"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/disk"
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
	// An expert without a pinned copy holds up the call that uploads it, so it must also be ahead by this many uses.
	unpinnedLead = 4
)

// expert is a routed expert with weights.
type expert struct {
	id      int32
	weights experts.Expert
	onDisk  *disk.Expert // nil unless it is streamed; its weights are then read only through the store
	place   Place
	class   *sizeClass
	pages   bool   // the device can run it from a frame, and not only in a layer that it holds whole
	image   *image // nil if it has no pinned copy

	demand, before float64 // with and without the latest batch that used it
	passing        bool    // its frame is the first to be given away, whatever its demand
	frame          *frame  // nil while it is absent
	arriving       bool    // its upload may not be complete
	chosen         bool    // for the wave that is being queued
}

// frame is room for one expert on the device. (A slot is one of a token's choices of expert.)
type frame struct {
	memory experts.Buffer
	holder *expert
	demand float64 // that of its holder when the frame last became idle, or negative if the holder is passing
	index  int     // in the heap of idle frames, or -1 while the frame is held
}

// sizeClass is the frames of one size, which all the layers share.
type sizeClass struct {
	bytes      int
	candidates int // the experts that compete for its frames
	size       int
	idle       frameHeap // the frames that no queued work uses
}

// hold keeps an expert's frame from being given away until release.
func (e *expert) hold() {
	if e.frame.index >= 0 {
		heap.Remove(&e.class.idle, e.frame.index)
	}
}

func (e *expert) release() {
	if s := e.frame; s != nil && s.index < 0 && e.place == Cached {
		if s.demand = e.demand; e.passing {
			s.demand = -1
		}
		heap.Push(&e.class.idle, s)
	}
}

// claim evicts the expert of least demand among the idle frames, of which there must be one, and holds its frame for e.
func (e *expert) claim() {
	s := heap.Pop(&e.class.idle).(*frame)
	if s.holder != nil {
		s.holder.frame = nil
	}
	s.holder, e.frame = e, s
}

// evict empties an expert's frame, if it has one.
func (e *expert) evict() {
	if s := e.frame; s != nil {
		e.hold()
		s.holder, s.demand, e.frame = nil, 0, nil
		heap.Push(&e.class.idle, s)
	}
}

// deserves reports whether an absent expert is worth an upload that no call is waiting for. use is what one use adds.
func (e *expert) deserves(use float64) bool {
	if e.place != Cached || len(e.class.idle) == 0 {
		return false
	}
	bar := margin * max(e.class.idle[0].demand, 0)
	if e.image == nil {
		bar += unpinnedLead * use
	}
	return e.demand > bar
}

// choose decides which of a large batch's absent experts, given in rising demand, stay in the cache after their waves.
// For each that stays it marks a present expert as passing, and it marks the other absent ones as passing themselves.
// Against another layer's expert, a newcomer's demand leaves out this batch, since that layer may be about to get the batch too.
func choose(absent, layer []*expert) {
	own := slices.DeleteFunc(slices.Clone(layer), func(e *expert) bool { return e == nil || e.place != Cached || e.frame == nil })
	slices.SortFunc(own, byDemand)
	var held []*expert
	coldest := func(p *sizeClass) *expert {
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
		loser := coldest(e.class)
		if loser != nil && e.before <= margin*loser.demand {
			loser = nil
		}
		if i := slices.IndexFunc(own, func(o *expert) bool { return o.class == e.class && !o.passing }); loser == nil && i >= 0 && e.demand > margin*own[i].demand {
			loser = own[i]
		}
		if e.passing = loser == nil; loser == nil {
			continue
		}
		if loser.passing = true; loser.frame.index >= 0 {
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
	clocks []float64 // how many tokens each layer has seen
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
		if e.demand *= factor; e.frame != nil {
			e.frame.demand *= factor
		}
	}
}

// frameHeap has the frame of least demand first.
type frameHeap []*frame

func (h frameHeap) Len() int           { return len(h) }
func (h frameHeap) Less(i, j int) bool { return h[i].demand < h[j].demand }

func (h frameHeap) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].index, h[j].index = i, j
}

func (h *frameHeap) Push(s any) {
	s.(*frame).index = len(*h)
	*h = append(*h, s.(*frame))
}

func (h *frameHeap) Pop() any {
	last := len(*h) - 1
	s := (*h)[last]
	*h, s.index = (*h)[:last], -1
	return s
}
