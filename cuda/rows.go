package cuda

import (
	"github.com/moe/moe/experts"
	"github.com/moe/moe/router"
)

// overRows returns the grid of a kernel whose threads each take eight values of a row.
func overRows(k *kernel, rows, width int) grid {
	return grid{blocks: ceilDiv(rows*ceilDiv(width, 8), k.threads)}
}

func (q *queue) Activate(dst experts.Buffer, g experts.Gated) error {
	tokens, slots, width := dst.Dim(0), dst.Dim(1), dst.Dim(2)
	launch(q, activateRows, overRows(activateRows, tokens*slots, width), &activateParams{
		out: viewOf(dst, 0), gate: viewOf(g.Gate, 0), up: viewOf(g.Up, 0), scale: viewOf(g.Scale, 0),
		tokens: int32(tokens), slots: int32(slots), width: int32(width), activation: activationOf(g.Activation),
	})
	return q.done()
}

func (q *queue) Combine(dst experts.Buffer, sum experts.Sum) error {
	tokens, slots, width, masked := dst.Dim(0), sum.Slots(), dst.Dim(1), sum.IDs.Len() > 0
	part, at := tokens, parts{}
	if masked {
		var err error
		if part, at, err = q.reserve(tokens, slots, func(tokens int) sizes { return sizes{partIDs: 4 * tokens * slots} }); err != nil {
			return err
		}
	}
	for first := 0; first < tokens; first += part {
		count := min(part, tokens-first)
		p := combineParams{
			out: viewOf(dst, first), rows: viewOf(sum.Rows, first), weights: viewOf(sum.Weights, first),
			tokens: int32(count), slots: int32(slots), rowsPerToken: int32(sum.Rows.Dim(1)), width: int32(width),
			accumulate: oneIf(sum.Accumulate),
		}
		if masked {
			p.ids = wordsView(at[partIDs], slots)
			launch(q, maskIDs, grid{blocks: ceilDiv(count*slots, maskIDs.threads)}, &maskParams{
				in: viewOf(sum.IDs, first), out: p.ids, status: q.status.pointer,
				tokens: p.tokens, slots: p.slots, experts: router.MaxExperts, hi: router.MaxExperts, firstToken: int32(first),
			})
		}
		launch(q, combineAnyRows, overRows(combineAnyRows, count, width), &p)
	}
	return q.done()
}

// Gather serves package parallel, which vouches for its arguments: dst[t] = Σ_s rows[index[t][s]], over the entries
// that are not negative.
func (q *queue) Gather(dst, rows, index experts.Buffer, accumulate bool) error {
	launch(q, gatherRows, overRows(gatherRows, dst.Dim(0), dst.Dim(1)), &combineParams{
		out: viewOf(dst, 0), rows: viewOf(rows, 0), ids: viewOf(index, 0),
		tokens: int32(dst.Dim(0)), slots: int32(index.Dim(1)), width: int32(dst.Dim(1)), accumulate: oneIf(accumulate),
	})
	return q.done()
}
