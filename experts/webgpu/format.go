package webgpu

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/moe/moe/experts"
)

// Packed weights keep the bytes of their type. Each block is padded to whole words, and each row ends with its bias.
// Rows are then interleaved word by word, in stripes: one 16-byte load gives a lane the same word of four rows,
// and neighbouring lanes read a whole cache line.
const stripeRows = 32

// stepColumns is how many weights of a row a decoder takes at a time.
const stepColumns = 8

// leads has an entry for each type that has a decoder in formats.wgsl: the bytes of padding before a block, which
// put its codes at the start of a word.
var leads = map[experts.Type]int{
	experts.F32: 0, experts.F16: 0, experts.BF16: 0,
	experts.Q8_0: 2, experts.Q4_0: 2, experts.Q4_K: 0, experts.Q6_K: 0, experts.MXFP4: 3,
}

// Types returns the types that weights may have.
func Types() []experts.Type { return slices.Sorted(maps.Keys(leads)) }

func checkType(t experts.Type) error {
	if _, ok := leads[t]; !ok {
		return fmt.Errorf("webgpu has no shader for %v weights, only for %v: %w", t, Types(), errors.ErrUnsupported)
	}
	return nil
}

// format is the packed form of one projection's rows.
type format struct {
	typ                    experts.Type
	blockBytes, blockWords int
	words                  int // of a row
}

func formatOf(t experts.Type, cols int) format {
	block := max(t.Block(), stepColumns)
	f := format{typ: t, blockBytes: t.Bytes(block), blockWords: divideUp(leads[t]+t.Bytes(block), 4)}
	f.words = divideUp(cols, block)*f.blockWords + 1
	return f
}

// inputColumns returns the length of a product's row of input, which is filled up with zeros.
func inputColumns(cols int) int { return roundUp(max(cols, 1), stepColumns) }

// outputColumns returns the length of a product's row of output.
func outputColumns(rows int) int { return roundUp(rows, stripeRows) }
