package webgpu

import (
	"github.com/moe/moe/experts"
	"github.com/moe/moe/router"
)

func shapeOf(b experts.Buffer) [3]int { return [3]int{b.Dim(0), b.Dim(1), b.Dim(2)} }

// convert fills dst, [T, U, N], from src, [T, R, any]. With ids, it clears the rows of skipped slots instead.
func (q *queue) convert(dst, src, ids experts.Buffer) {
	q.forEach("convert", shapeOf(dst), []int{src.Dim(1), src.Dim(2)}, dst, src, ids)
}

// widen returns tokens, [T, H], as the input of a product.
func (q *queue) widen(tokens experts.Buffer) experts.Buffer {
	x := q.temporary(inputRole, experts.F32, tokens.Dim(0), 1, inputColumns(tokens.Dim(1)))
	q.forEach("convert", shapeOf(x), []int{1, tokens.Dim(1)}, x, tokens, experts.Buffer{})
	return x
}

func (q *queue) Activate(dst experts.Buffer, g experts.Gated) error {
	for p := range q.parts(dst.Dim(0), 1, 0, dst, g.Gate, g.Up, g.Scale) {
		q.forEach("activate", shapeOf(p.of(dst)), append([]int{0}, activationWords(g.Activation)...), p.of(dst), p.of(g.Gate), p.of(g.Up), p.of(g.Scale))
	}
	return q.done()
}

func (q *queue) Combine(dst experts.Buffer, sum experts.Sum) error {
	for p := range q.parts(dst.Dim(0), sum.IDs.Dim(1), sum.IDs.Dim(1), dst, sum.Rows, sum.IDs, sum.Weights) {
		part := experts.Sum{Rows: p.of(sum.Rows), IDs: p.of(sum.IDs), Weights: p.of(sum.Weights), Accumulate: sum.Accumulate}
		if part.IDs.Len() > 0 {
			part.IDs = q.temporary(idsRole, experts.I32, part.IDs.Shape()...)
			q.mask(part.IDs, p.of(sum.IDs), experts.Mask{Experts: router.MaxExperts})
		}
		q.combine(p.of(dst), part, experts.Buffer{}, experts.Buffer{})
	}
	return q.done()
}

// The ways in which a layer's slot adds to its token's result.
const (
	weightedTerm int32 = iota
	identityTerm
	unweightedTerm
)

// combine may also take the term of each id, and the tokens that identity experts return.
func (q *queue) combine(dst experts.Buffer, sum experts.Sum, terms, x experts.Buffer) {
	q.forEach("combine", [3]int{dst.Dim(0), 1, dst.Dim(1)}, []int{sum.Slots(), sum.Rows.Dim(1), boolWord(sum.Accumulate)},
		dst, sum.Rows, sum.IDs, sum.Weights, terms, x)
}
