package cuda

import "github.com/moe/moe/experts"

// fp8Path multiplies with E4M3 on both sides. It is a form of the Hopper path, and is reported as that.
var fp8Path = &path{hopperPath.name, groupedFP8, fp8TileSlots, hopperTileRows, 1, 1}

// takesPanels reports whether the scales of the rows of two packed tiles all change by one ratio from step to step.
func takesPanels(m experts.Matrix) bool {
	return m.Block[0]%(2*packedTileRows) == 0 || m.Block[1] == 0 || m.Block[1] >= m.Weights.Dim(1)
}

// packForFP8 gives the layer's MXFP4 weights the packing that the kernels for FP8 activations read.
func (f *fusedLayer) packForFP8() {
	for p := range f.projections() {
		p.format.nibbles = p.format.typ == experts.MXFP4
	}
}

// fitsE4M3 reports whether E4M3 has the range for an MXFP4 matrix, given its number of blocks for each exponent up to
// the largest. E4M3 holds the top 15 exponents exactly and rounds the blocks below them. That is harmless if those
// blocks are small beside most others, so half of all must lie in the top 12.
func fitsE4M3(counts []int) bool {
	balance := 0
	for exponent, count := range counts {
		if exponent < len(counts)-12 {
			count = -count
		}
		balance += count
	}
	return balance >= 0
}

// usesPanels reports whether one launch computes the whole segment with FP8 activations. Gate and up then round
// the hidden rows themselves, and leave them as panels.
func (r pathRule) usesPanels(s *segment) bool {
	a := s.activation
	swiGLU := s.gated && a.function == int32(experts.SiLU) && a.limitAfter == 0 && a.gateCap == 0 && a.upCap == 0
	return swiGLU && r.roundsToFP8(s.first()) && r.roundsToFP8(s.down()) && s.activatesInProduct() &&
		s.first().format == s.down().format && s.down().takesPanels
}

// addPanels makes room for a segment's panels. Each tile of slots has room for 8 more than it holds.
func (s *sizes) addPanels(segment *segment, slots int) {
	tiles := min(slots, slots/fp8TileSlots+segment.hi-segment.lo)
	rows, steps := slots+8*tiles, ceilDiv(segment.down().cols, fp8StepCols)
	s[regionHidden] = max(s[regionHidden], rows*steps*fp8StepCols)
	s[regionHiddenScale] = max(s[regionHiddenScale], rows*roundUp(steps, 4))
}

// multiplyFP8 schedules the products of g, which are on fp8Path. If there are two, the rows of the first have
// up to so many channels.
func (s *schedule) multiplyFP8(g *groupedParams, size grid, channels int) {
	add(s, groupedFP8, size, &fp8Params{
		grouped: *g,
		panels:  panels{data: s.scratch[regionHidden], exponents: s.scratch[regionHiddenScale], steps: int32(ceilDiv(channels, fp8StepCols))},
	})
}
