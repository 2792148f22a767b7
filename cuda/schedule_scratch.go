package cuda

import "math/bits"

// The regions of an operation's scratch memory.
const (
	regionLogits      = iota
	regionLogitScale  // for each token, what the routers' norm leaves to be applied to its logits
	regionNormed      // the input after its norm
	regionRounded     // the input in BF16, if the kernel of the logits rounds it
	regionIDs         // the chosen ids, if a capacity needs them and the caller takes none
	regionServed      // for each id, its slots in earlier parts of the batch
	regionWork        // what each slot does
	regionMix         // each slot's weight on its expert's output
	regionSlotScale   // each slot's weight on its expert's input
	regionFactors     // for each token 1, or NaN
	regionInput       // the input, in the type that a product reads
	regionInputScale  // and the scale of each of its rows
	regionHidden      // each slot's row after the activation
	regionUp          // each slot's up product, if that has a launch of its own
	regionHiddenScale // the scale of each row of regionHidden
	regionRows        // each slot's output
	regionOrdered     // each slot's input in the order of its matrix's columns
	regionLow         // each slot's input times the A of its low-rank updates
	regionLatentIn    // what the routed experts of a latent layer take
	regionLatentOut   // and their sum
	regionOuter       // a latent layer's input as BF16, and then its shared expert's output
	regionHeader      // from here on, the work list
	regionRuns
	regionOrder
	regionFinished
	regionCounts
	regionCount
)

type (
	sizes     [regionCount]int
	addresses [regionCount]pointer
)

const (
	// alignment is that of every region, and of every matrix that we store.
	alignment = 256
	// leastScratch is the scratch memory that a stream or a graph has from the start.
	leastScratch = 1 << 20
	// maxPartSlots bounds a part of a batch, so that kernels can index its slots and items with 32 bits.
	maxPartSlots = 1 << 21
)

func (s *sizes) total() int {
	total := 0
	for _, size := range s {
		total += roundUp(size, alignment)
	}
	return total
}

// place lays the regions out from an address on. An empty region gets the address 0.
func (s *sizes) place(next pointer) (at addresses) {
	for i, size := range s {
		if size > 0 {
			at[i] = next
			next += pointer(roundUp(size, alignment))
		}
	}
	return at
}

// blockFor returns the size of the block that holds so many bytes of scratch memory: a power of two.
func blockFor(bytes int) int { return 1 << bits.Len(uint(max(bytes, leastScratch)-1)) }

// extent is the size of an operation's batch.
type extent struct {
	tokens, slotsPerToken int
	mostScratch           int // more bytes than this would not make it faster; 0 for no such bound
}

// cut returns the tokens in each of a few equal parts that fit so many bytes of scratch memory, and what such a part
// needs. If nothing fits, that is one token and more than the bytes.
func (e extent) cut(bytes int, need func(tokens int) sizes) (tokens int, needed sizes) {
	for parts := ceilDiv(e.tokens, maxPartSlots/max(e.slotsPerToken, 1)); ; parts += 1 + parts/8 {
		tokens = ceilDiv(e.tokens, parts)
		if needed = need(tokens); tokens == 1 || needed.total() <= bytes {
			return tokens, needed
		}
	}
}

func noScratch(int) sizes { return sizes{} }
