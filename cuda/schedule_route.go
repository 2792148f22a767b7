package cuda

import (
	"math"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/kernels"
	"github.com/moe/moe/mask"
)

// batchViews is an [experts.Batch] as the scheduler sees it.
type batchViews struct {
	tokens, capacity int
	topK             int // the slots of a token that are chosen or replayed
	accumulate       bool

	input, output            view
	routerInput              view // the input, unless the routers have their own
	types, tokenIDs, keep    view
	logits                   view
	replayIDs, replayWeights view
	table                    pointer
	ids, weights, factors    view
}

// routeCall is one call of Route, or the routing of a fused layer.
type routeCall struct {
	routing *routing
	batch   *batchViews
	tile    logitsTile // the kernel for the logits, if the call computes them
	rounds  bool       // that kernel also rounds the input to BF16, for the experts
}

// routeCall settles the logits' kernel for the whole batch. Hopper's own kernels differ in their order of sums, so
// a choice for each part would make a token's bits depend on how much memory is free.
func (h *hardware) routeCall(r *routing, b *batchViews, invariant bool) routeCall {
	c := routeCall{routing: r, batch: b}
	if !c.computesLogits() {
		return c
	}
	tiles := logitsTiles
	if !invariant && h.target == kernels.Hopper && b.tokens*r.rows >= h.tuning.manyLogits {
		tiles = hopperLogitsTiles
	}
	// The best tile leaves the busiest multiprocessor the least to read.
	least, direct := maxInt, b.routerInput.direct(experts.BF16, r.hidden)
	aligned := b.routerInput.direct(experts.Type(b.routerInput.typ), r.hidden)
	for _, tile := range tiles {
		blocks := tile.blocks(r.rows, b.tokens)
		if tile.splits && (!aligned || 2*blocks < h.multiprocessors) { // its blocks are slow, and pay only in numbers
			continue
		}
		if reads := ceilDiv(blocks, h.multiprocessors) * (tile.rows + tile.tokens); tile.direct == direct && reads < least {
			c.tile, least = tile, reads
		}
	}
	return c
}

func (t logitsTile) blocks(rows, tokens int) int {
	return ceilDiv(rows, t.rows) * ceilDiv(tokens, t.tokens)
}

// computesLogits reports whether the call needs the router's product.
func (c *routeCall) computesLogits() bool {
	r, b := c.routing, c.batch
	return r.sharedGated || r.routers > 0 && !b.logits.present() && !b.replayWeights.present()
}

// inRegisters reports whether a warp can fill a token's slots without tables of the candidates.
func (c *routeCall) inRegisters() bool {
	return c.routing.inRegisters && c.batch.replayIDs.present() == c.batch.replayWeights.present()
}

// tableWords returns the words of shared memory in which a warp fills a token's slots.
func (c *routeCall) tableWords() int {
	words := finalistWords + 2*c.batch.topK
	if !c.inRegisters() {
		words += 2*c.routing.widest + c.routing.groups
	}
	return roundUp(words, 4)
}

func (c *routeCall) need(tokens int) (s sizes) {
	if c.computesLogits() {
		s[regionLogits] = 4 * tokens * c.routing.rows
	}
	if c.rounds {
		s[regionRounded] = 2 * tokens * c.routing.hidden
	}
	if c.batch.capacity > 0 {
		s[regionServed] = 4 * c.routing.ids
		if !c.batch.ids.present() {
			s[regionIDs] = 4 * tokens * c.batch.topK
		}
	}
	return s
}

func (c *routeCall) schedule(s *schedule, p part) {
	var selection selectParams
	c.describe(s, p, &selection)
	c.scheduleLogits(s, p)
	c.scheduleSelection(s, &selection)
}

// describe overwrites selection with the arguments that fill a part's slots. A fused layer then adds its own.
func (c *routeCall) describe(s *schedule, p part, selection *selectParams) {
	r, b := c.routing, c.batch
	*selection = selectParams{
		pools: r.pools, bias: r.bias, expertScales: r.expertScales, table: b.table, status: s.status,
		ownLogits: wordsView(s.scratch[regionLogits], r.rows), givenLogits: b.logits.from(p),
		replayIDs: b.replayIDs.from(p), replayWeights: b.replayWeights.from(p),
		types: b.types.from(p), keep: b.keep.from(p), tokenIDs: b.tokenIDs.from(p),
		ids: b.ids.from(p), weights: b.weights.from(p), factors: b.factors.from(p),
		slots:     slots{tokens: int32(p.tokens), perToken: int32(b.topK)},
		poolCount: int32(max(r.routers, 1)), idCount: int32(r.ids), topK: int32(b.topK), widest: int32(r.widest),
		wordsPerWarp: int32(c.tableWords()), firstToken: int32(p.first), inRegisters: oneIf(c.inRegisters()),
	}
	if ids := s.scratch[regionIDs]; ids != 0 {
		selection.ids = wordsView(ids, b.topK)
	}
}

func (c *routeCall) scheduleLogits(s *schedule, p part) {
	if !c.computesLogits() {
		return
	}
	r, k := c.routing, c.tile.kernel
	args := r.logitsParams(c.batch.routerInput.from(p), p.tokens, s.scratch[regionLogits])
	args.rounded = s.scratch[regionRounded]
	if args.scales = s.scratch[regionLogitScale]; c.tile.interleaved {
		args.weights = r.interleaved
	}
	add(s, k, grid{blocks: c.tile.blocks(r.rows, p.tokens), sharedBytes: k.sharedBytes}, &args)
}

// scheduleSelection schedules the kernel that fills the slots, and then the capacity.
func (c *routeCall) scheduleSelection(s *schedule, selection *selectParams) {
	// A warp takes one token. Blocks get more warps only once every multiprocessor has a block, and only as many
	// as have their tables in 32 KB.
	tokens, words := int(selection.slots.tokens), int(selection.wordsPerWarp)
	warps := max(min(selectExperts.threads/32, tokens/s.multiprocessors, 32<<10/(4*words)), 1)
	add(s, selectExperts, grid{blocks: ceilDiv(tokens, warps), threads: 32 * warps, sharedBytes: 4 * words * warps}, selection)
	if c.batch.capacity > 0 && c.batch.topK > 0 {
		s.capacity(c.routing.ids, c.batch.capacity, &capacityParams{
			ids: selection.ids, mirror: selection.slots, slots: selection.topK, firstToken: selection.firstToken,
		})
	}
}

func (r *routing) logitsParams(in view, tokens int, out pointer) logitsParams {
	return logitsParams{
		weights: r.weights, bias: r.logitBias, logits: out, in: in,
		tokens: int32(tokens), rows: int32(r.rows), hidden: int32(r.hidden), terms: int32(r.terms),
	}
}

// capacity schedules the kernel that drops each id's slots after the first limit of them, and completes its arguments.
func (s *schedule) capacity(ids, limit int, p *capacityParams) {
	p.served, p.capacity = s.scratch[regionServed], int32(min(limit, math.MaxInt32))
	add(s, maskCapacity, grid{blocks: ids}, p)
}

func (s *schedule) mask(p *maskParams) {
	add(s, maskIDs, grid{blocks: ceilDiv(int(p.tokens)*int(p.slots), maskIDs.threads)}, p)
}

// maskCall is one call of Mask.
type maskCall struct {
	extent
	out, in, keep     view
	table             pointer
	experts, capacity int
	kept              mask.Range
}

func (c *maskCall) need(int) (s sizes) {
	if c.capacity > 0 {
		s[regionServed] = 4 * c.experts
	}
	return s
}

// schedule takes one launch, unless a capacity has to come between the table and the range.
func (c *maskCall) schedule(s *schedule, p part) {
	out, all := c.out.from(p), mask.Range{Hi: int32(c.experts)}
	apply := func(in, keep view, table pointer, kept mask.Range) {
		s.mask(&maskParams{
			in: in, out: out, keep: keep, table: table, status: s.status, tokens: int32(p.tokens), slots: int32(c.slotsPerToken),
			experts: all.Hi, lo: kept.Lo, hi: kept.Hi, firstToken: int32(p.first),
		})
	}
	if c.capacity == 0 {
		apply(c.in.from(p), c.keep.from(p), c.table, c.kept)
		return
	}
	apply(c.in.from(p), c.keep.from(p), c.table, all)
	s.capacity(c.experts, c.capacity, &capacityParams{
		ids: out, mirror: slots{tokens: int32(p.tokens)}, slots: int32(c.slotsPerToken), firstToken: int32(p.first),
	})
	if c.kept != all {
		apply(out, view{}, 0, c.kept)
	}
}
