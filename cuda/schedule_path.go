package cuda

import (
	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/kernels"
)

// path is a kernel for the experts' products, with the size of the items that its work list is cut into.
type path struct {
	name                string
	kernel              *kernel
	tileSlots, tileRows int
	residents           int // blocks on each multiprocessor
	together            int // blocks that share an item
}

const oneLaunchName = "cuda/one-launch"

var (
	fewTokensPath    = &path{name: "cuda/few-tokens", kernel: fewProduct} // it has no work list
	hopperPath       = &path{"cuda/grouped-hopper", groupedHopper, hopperTileSlots, hopperTileRows, 1, 1}
	pairedHopperPath = &path{hopperPath.name, groupedPairs, 2 * hopperTileSlots, hopperTileRows, 1, 2}
	packedHopperPath = &path{hopperPath.name, groupedHopper, hopperPackedTileSlots, hopperTileRows, 1, 1}
	narrowPath       = &path{"cuda/grouped-narrow", groupedNarrow, narrowTileSlots, hopperTileRows, 1, 1}
	portablePath     = &path{"cuda/grouped-portable", groupedPortable, portableTileSlots, portableTileRows, 1, 1}
	plainPath        = &path{"cuda/plain", plainProduct, plainTileSlots, plainTileRows, plainResidents, 1}
)

// takesBoth reports whether one launch can run both products of any layer.
func (p *path) takesBoth() bool {
	return p.kernel == groupedHopper || p == pairedHopperPath || p == narrowPath
}

// leastTileSlots returns its tileSlots for a product that is split as far as the path allows.
func (p *path) leastTileSlots() int {
	if p == narrowPath {
		return p.tileSlots >> mostSplit
	}
	return p.tileSlots
}

// tuning holds the thresholds that were settled by measurement. Tests change them to force a path.
type tuning struct {
	// The few-token path takes up to fewTokens tokens, but several only if together they multiply at most fewWeights
	// weights. It starts sooner than the grouped path, but streams more slowly and reads an expert once for each slot.
	fewTokens, fewWeights int
	// The same two limits for the one-launch path, whose blocks take fixed shares and so drift apart on long runs.
	oneLaunchTokens, oneLaunchWeights int
	// The narrow path takes what those two leave, below narrowRows slots for each expert on average.
	// It splits the items of a product that would have fewer than narrowItems.
	narrowRows, narrowItems int

	manyLogits int  // the fewest logits in a batch for which Hopper's own logits kernels are faster
	spentBytes int  // the most bytes of rows between kernels that are worth dropping from L2 once they are read
	thinTokens int  // the most tokens for which project_thin is faster than project_tiles
	fp8Rows    int  // the fewest slots for each expert, on average, at which FP8 activations are faster
	pairRows   int  // the same for pairs of blocks that share their dense weights
	plain      bool // keep floating-point weights off the tensor cores
}

var defaultTuning = tuning{
	fewTokens: 4, fewWeights: 96 << 20, oneLaunchTokens: oneLaunchTokens, oneLaunchWeights: 150 << 20,
	narrowRows: 10, narrowItems: 300,
	manyLogits: 1 << 15, spentBytes: 64 << 20, thinTokens: 160, fp8Rows: 8, pairRows: 240,
}

// pathRule gives each product of one call its path. It is settled for the whole batch, so a token's bits do not
// depend on how the batch is cut into parts.
type pathRule struct {
	few, narrow, hopper, plain bool
	pairs                      bool // two blocks share each item of dense weights
	fp8                        bool // round activations to FP8 where the weights allow
	longRuns                   bool // experts have enough slots for reduce_tiles
}

// pathRule returns the rule for a batch each of whose slots multiplies up to so many weights.
func (h *hardware) pathRule(tokens, slotsPerToken, weights int) pathRule {
	slots, t := tokens*slotsPerToken, &h.tuning
	few := tokens <= t.fewTokens && slots <= fewSlots && (tokens == 1 || weights <= t.fewWeights/slots)
	return pathRule{few: few, hopper: h.target == kernels.Hopper, plain: t.plain}
}

// takesPairs reports whether so many slots, spread over so many experts, are faster on pairs of blocks. That changes no bits.
func (h *hardware) takesPairs(slots, experts int) bool {
	return h.multiprocessors > 1 && slots >= h.tuning.pairRows*max(experts, 1)
}

func (r pathRule) path(f format) *path {
	switch {
	case f.plain() || r.plain && !f.packed():
		return plainPath
	case r.few:
		return fewTokensPath
	case !r.hopper:
		return portablePath
	case r.narrow && (!r.fp8 || !f.takesFP8()):
		return narrowPath
	case f.packed():
		return packedHopperPath
	case r.pairs:
		return pairedHopperPath
	}
	return hopperPath
}

func (r pathRule) roundsToFP8(w *projection) bool { return r.fp8 && w.format.takesFP8() }

// reads reports whether a product's kernel can read the input's type and layout. The narrow kernel converts BF16 itself.
func (r pathRule) reads(w *projection, in view) bool {
	return in.direct(w.format.operand(), w.cols) || r.path(w.format) == narrowPath && in.direct(experts.BF16, w.cols)
}

// stages reports whether a product's kernel cannot read the input as it is, and so needs a copy of it.
func (r pathRule) stages(w *projection, in view) bool {
	return r.path(w.format) != plainPath && (!r.reads(w, in) || w.ordered || r.roundsToFP8(w))
}
