package cuda

import (
	"io"

	"github.com/moe/moe/experts"
)

// job is the grouped products of one operation. Every part of its batch takes the same path.
type job struct {
	path    *path
	weights experts.Type // on tensor cores, else 0
	experts int
}

func (q *queue) newJob(weights experts.Type, count, tokens, slotsPerToken int) job {
	j := job{q.backend.tuning.choose(q.backend.target, weights, tokens, slotsPerToken), weights, count}
	if j.path == plainPath {
		j.weights = 0
	}
	q.path = j.path.name
	return j
}

// need adds the work list for so many slots.
func (j job) need(s *sizes, slots int) {
	s[partWork] = 4 * slots
	if j.path == fewTokensPath || j.experts == 0 {
		return
	}
	runs := min(slots, j.experts)
	s[partHeader], s[partRuns], s[partOrder] = listHeaderBytes, runBytes*runs, 4*slots
	s[partFinished] = 4 * (slots/j.path.tileSlots + runs)
	if blocks := planBlocks(slots, j.experts); blocks > 1 {
		s[partCounts] = 4 * blocks * j.experts
	}
}

// needInput adds a staged copy of the input, if the path cannot read it as it is.
func (j job) needInput(s *sizes, in view, rows, width int) {
	if j.weights == 0 || in.direct(j.weights, width) {
		return
	}
	s[partInput] = rows * paddedBytes(j.weights, width)
	if j.weights == experts.F16 {
		s[partInputScale] = 4 * rows
	}
}

// stage copies a product's input to out, if that has an address, and makes the product read the copy.
func (q *queue) stage(s slots, p *product, out view, scales pointer) {
	if out.data == 0 {
		return
	}
	launch(q, stageRows, grid{blocks: ceilDiv(int(s.tokens*p.rowsPerToken), stageRows.threads/32)},
		&stageParams{slots: s, readers: p.first, in: p.in, out: out, rowScale: scales, rowsPerToken: p.rowsPerToken})
	p.in, p.rowScale = out, scales
}

// plan builds the work list for the first count products of g.
func (q *queue) plan(j job, g *groupedParams, count int, at *parts) {
	if j.path == fewTokensPath {
		return
	}
	g.list = workList{at[partHeader], at[partRuns], at[partOrder], at[partFinished], int32(j.path.tileSlots), int32(j.path.tileRows)}
	g.begin, g.end = 0, int32(count)
	slots := int(g.slots.tokens * g.slots.perToken)
	blocks := planBlocks(slots, j.experts)
	p := planParams{grouped: *g, counts: at[partCounts], experts: int32(j.experts), slotsPerBlock: int32(ceilDiv(slots, blocks))}
	if blocks > 1 {
		launch(q, countSlots, grid{blocks: blocks, sharedBytes: 4 * j.experts}, &p)
	}
	launch(q, planSlots, grid{blocks: blocks, sharedBytes: 8 * j.experts}, &p)
}

// multiply launches products [begin, end) of g. Only the Hopper path takes two at once.
func (q *queue) multiply(j job, g *groupedParams, begin, end int) {
	multiprocessors := q.backend.properties.Multiprocessors
	if j.path == fewTokensPath {
		launch(q, fewProduct, grid{blocks: q.backend.tuning.fewResidents * multiprocessors, weights: j.weights}, &fewParams{g.slots, g.products[begin]})
		return
	}
	g.begin, g.end = int32(begin), int32(end)
	k := j.path.kernel
	launch(q, k, grid{blocks: j.path.residents * multiprocessors, sharedBytes: k.sharedBytes, weights: j.weights}, g)
}

func (q *queue) MulMatID(dst experts.Buffer, loaded io.Closer, b, ids experts.Buffer) error {
	w := loaded.(*weights)
	tokens, perToken, rows := ids.Dim(0), ids.Dim(1), b.Dim(1)
	j := q.newJob(w.tensorType, w.experts, tokens, perToken)
	step, at, err := q.reserve(tokens, perToken, func(tokens int) (s sizes) {
		j.need(&s, tokens*perToken)
		j.needInput(&s, viewOf(b, 0), tokens*rows, w.cols)
		return s
	})
	if err != nil {
		return err
	}
	for first := 0; first < tokens; first += step {
		count := min(step, tokens-first)
		g := groupedParams{slots: slots{at[partWork], int32(count), int32(perToken)}}
		p := &g.products[0]
		*p = product{first: w.table, in: viewOf(b, first), out: viewOf(dst, first), rowsPerToken: int32(rows)}
		launch(q, admitIDs, grid{blocks: ceilDiv(count*perToken, admitIDs.threads/32)}, &admitParams{
			ids: viewOf(ids, first), out: p.out, slots: g.slots, status: q.status.pointer,
			experts: int32(w.experts), width: int32(w.rows), firstToken: int32(first),
		})
		q.stage(g.slots, p, paddedView(at[partInput], j.weights, rows, w.cols), at[partInputScale])
		q.plan(j, &g, 1, &at)
		q.multiply(j, &g, 0, 1)
	}
	return q.done()
}
