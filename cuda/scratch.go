package cuda

import (
	"fmt"
	"math/bits"
)

// The parts of an operation's scratch memory.
const (
	partLogits = iota
	partIDs
	partServed
	partWork
	partMix
	partSlotScale
	partInput
	partInputScale
	partHidden
	partUp
	partHiddenScale
	partRows
	partHeader
	partRuns
	partOrder
	partFinished
	partCounts
	partCount
)

type (
	sizes [partCount]int
	parts [partCount]pointer
)

const (
	scratchAlignment = 256
	leastScratch     = 1 << 20
	// maxSlots bounds a part of a batch, so that kernels can index its slots and items with 32 bits.
	maxSlots = 1 << 21
)

func (s *sizes) total() int {
	total := 0
	for _, size := range s {
		total += roundUp(size, scratchAlignment)
	}
	return total
}

// reserve cuts a batch into equal parts that fit the scratch limit. It returns the tokens of a part, and
// where its scratch memory is. Parts of no size have no address.
func (q *queue) reserve(tokens, slotsPerToken int, need func(tokens int) sizes) (step int, at parts, err error) {
	return q.reserveWithin(maxInt, tokens, slotsPerToken, need)
}

func blockFor(bytes int) int { return 1 << bits.Len(uint(max(bytes, leastScratch)-1)) }

func (q *queue) reserveWithin(bytes, tokens, slotsPerToken int, need func(tokens int) sizes) (step int, at parts, err error) {
	limit := min(bytes, q.backend.scratchLimit)
	var s sizes
	for count := ceilDiv(tokens, maxSlots/slotsPerToken); ; count += 1 + count/8 {
		step = ceilDiv(tokens, count)
		if s = need(step); s.total() <= limit {
			break
		}
		if step == 1 {
			return 0, at, fmt.Errorf("one token needs %d bytes of scratch memory, and Options.ScratchLimit is %d", s.total(), limit)
		}
	}
	if q.backend.exactScratch {
		at, err = q.reserveExactly(s)
		return step, at, err
	}
	if last := len(q.scratch) - 1; last < 0 || q.scratch[last].Size() < s.total() {
		size := min(blockFor(s.total()), limit)
		block, err := q.backend.alloc(size)
		if err != nil {
			return 0, at, fmt.Errorf("allocating %d bytes of scratch memory (Options.ScratchLimit can lower that): %w", size, err)
		}
		q.scratch = append(q.scratch, block)
	}
	next := q.scratch[len(q.scratch)-1].pointer
	for i, size := range s {
		if size > 0 {
			at[i] = next
			next += pointer(roundUp(size, scratchAlignment))
		}
	}
	return step, at, nil
}

func (q *queue) reserveExactly(s sizes) (at parts, err error) {
	if err := q.scratch.Close(); err != nil {
		return at, err
	}
	q.scratch = nil
	for i, size := range s {
		if size == 0 {
			continue
		}
		block, err := q.backend.alloc(size)
		if err != nil {
			return at, err
		}
		q.scratch, at[i] = append(q.scratch, block), block.pointer
		if err := q.backend.gpu.MemsetAsync(q.stream, block.pointer, 0xff, size); err != nil {
			return at, err
		}
	}
	return at, nil
}
