package cuda

import (
	"math"

	"github.com/moe/moe/experts"
)

// This file shapes the launches of a small batch, where each launch and each idle multiprocessor shows in the time.

// mostSplit bounds product.split.
const mostSplit = 2

// split gives a product on the narrow path smaller items, if it would have too few to keep the multiprocessors level.
// That changes the order of its sums, so it depends only on the layer and on the size of the whole batch.
func (c *layerCall) split(m *multiplication, t *tuning) {
	if m.path != narrowPath || !m.format.packed() {
		return
	}
	const pieceCols = 4 * stepCols
	slots, ids := c.spread()
	rows := float64(slots) / float64(ids) // of each expert, on average
	items := float64(ids) * -math.Expm1(-rows) * float64(ceilDiv(m.rows*m.matrices(), hopperTileRows))
	pieces := ceilDiv(m.cols, pieceCols)
	for ; m.split < mostSplit && items < float64(t.narrowItems); items *= 2 {
		parts := 2 << m.split
		slotsFit := c.tokens <= narrowTileSlots/parts || 3*rows <= float64(narrowTileSlots/parts)
		if !slotsFit || 3*roundUp(pieces, parts) > 4*pieces { // the last turn would leave too many warps idle
			return
		}
		m.split++
	}
}

// isSmallest reports whether it is the tile of 16 rows by 8 tokens, which small batches take.
func (t logitsTile) isSmallest() bool { return t.rows == 16 && t.tokens == 8 }

// canRound reports whether its kernel heeds logitsParams.rounded.
func (t logitsTile) canRound() bool { return t.splits || t.isSmallest() && !t.direct }

// logitsCanRound reports whether the kernel of the logits can also give the experts the BF16 copy of the input that they need.
func (c *layerCall) logitsCanRound() bool {
	f, in := c.layer, c.batch.routerInput
	if !c.route.tile.canRound() || in != c.input || c.rule.fp8 || f.invariant || !in.direct(experts.Type(in.typ), f.hidden) {
		return false
	}
	rounded := paddedView(0, experts.BF16, 1, f.hidden)
	for i := range f.segments {
		if s := &f.segments[i]; !s.activatesInProduct() || !c.rule.stages(s.first(), in) || c.rule.stages(s.first(), rounded) {
			return false
		}
	}
	return len(f.segments) > 0
}
