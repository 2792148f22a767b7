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

// reduce schedules the first half of a multiplication's low-rank updates, if it has any. The multiplication's own kernel
// does the second, and must be the next. The few-token path has no work list.
func (s *schedule) reduce(of slots, list workList, m *multiplication) {
	if m.lowRank == 0 {
		return
	}
	m.low = s.scratch[regionLow]
	slots := of.count()
	if m.path == fewTokensPath {
		add(s, reduceThin, grid{blocks: slots}, &reduceParams{slots: of, product: m.product, shares: 1})
		return
	}
	k, tile, runs := reduceThin, thinInputs, min(slots, int(of.hi-of.lo))
	if m.longRuns {
		k, tile = reduceTiles, reduceSlots
	}
	// A run of twice the average length gets a block for each tile. Few experts get more, to fill the GPU.
	shares := min(max(ceilDiv(2*slots, runs*tile), s.multiprocessors/runs), ceilDiv(slots, tile))
	add(s, k, grid{blocks: runs * shares, sharedBytes: k.sharedBytes}, &reduceParams{slots: of, list: list, product: m.product, shares: int32(shares)})
}
