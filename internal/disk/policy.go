package disk

import "math"

// The store keeps the experts of the greatest demand, by the rules of the GPU's cache in package offload. An expert's demand
// is the count of its uses, of which later ones count for more. It is kept as a logarithm to base 2, and so never overflows.
const (
	halfLife    = 16   // tokens, after which a use counts half
	batchTokens = 4    // the most tokens that one batch counts as
	margin      = 0.32 // a large batch's newcomer needs a quarter more demand than the expert that it would replace
)

// clock counts the tokens that have passed through all the layers.
type clock struct {
	layers int
	now    float64
}

// advance passes a batch through one layer, and returns the logarithm of what each of its slots adds to a demand.
func (c *clock) advance(tokens int) float64 {
	counted := float64(min(tokens, batchTokens))
	c.now += counted / float64(c.layers)
	return c.now/halfLife + math.Log2(counted/float64(tokens))
}

// logSum returns the logarithm of the sum of two numbers, from their logarithms. The second is finite.
func logSum(a, b float64) float64 { return max(a, b) + math.Log2(1+math.Exp2(-math.Abs(a-b))) }

// stays reports whether an expert that was read in the place of another is worth keeping. before is its demand without this batch.
// A large batch says little about any one expert, and its newcomers would evict what the next layers are about to use.
func (s *Store) stays(before float64, tokens int) bool {
	return tokens > 0 && (tokens <= batchTokens || len(s.kept) == 0 || before > s.kept[0].demand+margin)
}

// idleHeap has the expert of least demand first.
type idleHeap []*Expert

func (h idleHeap) Len() int           { return len(h) }
func (h idleHeap) Less(i, j int) bool { return h[i].demand < h[j].demand }

func (h idleHeap) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].index, h[j].index = i, j
}

func (h *idleHeap) Push(e any) {
	e.(*Expert).index = len(*h)
	*h = append(*h, e.(*Expert))
}

func (h *idleHeap) Pop() any {
	last := len(*h) - 1
	e := (*h)[last]
	*h = (*h)[:last]
	return e
}
