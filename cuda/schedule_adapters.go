package cuda

import "github.com/moe/moe/experts"

// addAdapters makes room for what comes in front of products with low-rank updates, or with orders of inputs.
func (c *layerCall) addAdapters(s *sizes, slots int) {
	s[regionLow] = slots * 2 * experts.BF16.Bytes(c.layer.rank)
	s[regionOrdered] = slots * paddedBytes(experts.BF16, c.layer.orderedCols)
}

// reorder gives each slot its own copy of a multiplication's input, in the order of its matrix's columns, and makes the
// multiplication read those copies.
func (s *schedule) reorder(of slots, m *multiplication) {
	p := reorderParams{
		slots: of, readers: m.first, in: m.in, rowsPerToken: m.rowsPerToken,
		out: paddedView(s.scratch[regionOrdered], experts.BF16, int(of.perToken), m.cols),
	}
	size := grid{blocks: int(of.tokens * m.rowsPerToken), threads: min(roundUp(ceilDiv(m.cols, 8), 32), reorderRows.threads)}
	if bytes := paddedBytes(experts.BF16, m.cols); bytes <= reorderRows.sharedBytes {
		p.throughShared, size.sharedBytes = 1, bytes
	}
	add(s, reorderRows, size, &p)
	m.in, m.rowsPerToken = p.out, of.perToken
}

// reduce schedules the first half of a multiplication's low-rank updates, for the work list of g. The multiplication's
// own kernel does the second.
func (s *schedule) reduce(g *groupedParams, m *multiplication) {
	m.low = s.scratch[regionLow]
	slots := g.slots.count()
	k, tile, runs := reduceThin, thinInputs, min(slots, int(g.slots.hi-g.slots.lo))
	if m.longRuns {
		k, tile = reduceTiles, reduceSlots
	}
	// A run of twice the average length gets a block for each tile. Few experts get more, to fill the GPU.
	shares := min(max(ceilDiv(2*slots, runs*tile), s.multiprocessors/runs), ceilDiv(slots, tile))
	add(s, k, grid{blocks: runs * shares, sharedBytes: k.sharedBytes}, &reduceParams{slots: g.slots, list: g.list, product: m.product, shares: int32(shares)})
}
