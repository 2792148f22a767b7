package cuda

import (
	"github.com/moe/moe/experts"
	"github.com/moe/moe/kernels"
)

// path is a kernel for grouped products, with the tiles that its work list is cut into.
type path struct {
	name                string
	kernel              *kernel
	tileSlots, tileRows int
	residents           int // blocks on each multiprocessor
}

var (
	fewTokensPath = &path{name: "cuda/few-tokens", kernel: fewProduct}
	hopperPath    = &path{"cuda/grouped-hopper", groupedHopper, 160, 2 * hopperBoxRows, 1}
	portablePath  = &path{"cuda/grouped-portable", groupedPortable, 128, 256, 1}
	plainPath     = &path{"cuda/plain", plainProduct, 32, 64, 3}
)

// Limits that the kernels set.
const (
	hopperBoxRows, hopperBoxCols = 128, 64

	fewSlots, fewRound    = 128, 128
	fewSumWarps, fewParts = 16, 512
)

// tuning holds the choices that measurement settles. Tests change them to force a path.
type tuning struct {
	fewTokens    int // the most tokens of the few-token path
	fewResidents int // its blocks on each multiprocessor
	fewPrefetch  int // rounds of down weights that each warp asks for while gate and up finish
	plain        bool
}

var defaultTuning = tuning{fewTokens: 8, fewResidents: 6, fewPrefetch: 2}

// choose picks the path for weights of the given tensor-core type, which is 0 if they have none.
func (t tuning) choose(target kernels.Target, weights experts.Type, tokens, slotsPerToken int) *path {
	switch {
	case weights == 0 || t.plain:
		return plainPath
	case tokens <= t.fewTokens && tokens*slotsPerToken <= fewSlots:
		return fewTokensPath
	case target == kernels.Hopper:
		return hopperPath
	}
	return portablePath
}

// planBlocks returns how many blocks sort the slots. One needs no counting launch ahead of it, and
// each of several reads the counts of all.
func planBlocks(slots, experts int) int {
	if slots <= 8192 {
		return 1
	}
	return min(ceilDiv(slots, 2048), 32, ceilDiv(32768, experts))
}

// sumParts returns how many warps share the columns of one matrix in the few-token sum.
func sumParts(slots, cols int) int { return min(fewSumWarps, fewParts/slots, ceilDiv(cols, fewRound)) }
