package cuda

import "github.com/moe/moe/internal/kernels"

// multiplication is a product's arguments, with what the choice of its kernel and grid depends on.
type multiplication struct {
	product
	format            format
	path              *path
	rows, cols        int // of the largest matrix
	ordered, longRuns bool
}

func (r pathRule) multiplication(w *projection, in, out view, rowsPerToken int) multiplication {
	m := multiplication{
		product: product{first: w.table, codebook: w.codebook, in: in, out: out, rowsPerToken: int32(rowsPerToken), lowRank: int32(w.rank)},
		format:  w.format, path: r.path(w.format), rows: w.rows, cols: w.cols, ordered: w.ordered, longRuns: r.longRuns,
	}
	if m.format.fp8 = r.roundsToFP8(w); m.path == plainPath {
		m.format = format{}
	} else if m.format.fp8 {
		m.path = fp8Path
	}
	return m
}

// matrices returns how many matrices of an expert it reads: two if it is gated.
func (m *multiplication) matrices() int { return 1 + int(oneIf(m.second != 0)) }

// mostItems bounds its items in the work list of the slots.
func (m *multiplication) mostItems(of slots) int {
	tiles := min(of.count(), of.count()/m.path.leastTileSlots()+int(of.hi-of.lo))
	return tiles * ceilDiv(m.rows, m.path.tileRows/m.matrices()>>m.split)
}

// addWorkList makes room for the work of so many slots, and for their work list on any path.
func (s *sizes) addWorkList(slots, experts int) {
	runs := min(slots, experts)
	s[regionWork], s[regionOrder] = 4*slots, 4*slots
	s[regionHeader], s[regionRuns], s[regionFinished] = listHeaderBytes, runBytes*runs, 4*(slots/narrowPath.leastTileSlots()+runs)
	if experts > 0 && sortBlocks(slots, experts) > 1 {
		s[regionCounts] = 4 * min(mostSortBlocks*experts, mostSortCounts+experts)
	}
}

// addInput makes room for a copy of so many rows of a product's input, if the product needs one.
func (s *sizes) addInput(rule pathRule, w *projection, in view, rows int) {
	if rule.stages(w, in) {
		s[regionInput], s[regionInputScale] = rows*paddedBytes(w.format.operand(), w.cols), 4*rows
	}
}

// fromInput returns the multiplication of the caller's rows, after scheduling their copy if it needs one.
func (s *schedule) fromInput(rule pathRule, of slots, w *projection, in, out view, rowsPerToken int) multiplication {
	m := rule.multiplication(w, in, out, rowsPerToken)
	if rule.stages(w, in) {
		s.stage(of, &m, paddedView(s.scratch[regionInput], w.format.operand(), rowsPerToken, w.cols), s.scratch[regionInputScale])
	}
	return m
}

// stage copies a multiplication's input to out, in the form that its kernel reads, and makes it read that copy.
func (s *schedule) stage(of slots, m *multiplication, out view, scales pointer) {
	if m.ordered {
		s.reorder(of, m)
		return
	}
	out.typ = int32(m.format.operand())
	if !m.format.scalesInput() {
		scales = 0
	}
	k, size := stageRows, grid{blocks: ceilDiv(int(of.tokens*m.rowsPerToken), stageRows.threads/32)}
	if m.format.fp8 {
		k, size.weights = stageE4M3, m.format
	}
	add(s, k, size, &stageParams{slots: of, readers: m.first, in: m.in, out: out, rowScale: scales, rowsPerToken: m.rowsPerToken})
	m.in, m.rowScale = out, scales
}

// Each block that sorts slots reads the counts of all the blocks, so both numbers are bounded.
const mostSortBlocks, mostSortCounts = 32, 32768

// sortBlocks returns how many blocks sort the slots by expert. A single block needs no counting launch before it.
func sortBlocks(slots, experts int) int {
	if slots <= 1024 {
		return 1
	}
	return min(ceilDiv(slots, 512), mostSortBlocks, ceilDiv(mostSortCounts, experts))
}

// sort builds the work list for one multiplication, or for two on the same path, and returns their kernel's arguments.
// With lastLeads the items of the last expert come first, as suits a shared expert, whose items are the longest.
func (s *schedule) sort(of slots, lastLeads bool, products ...*multiplication) groupedParams {
	at, path := &s.scratch, products[0].path
	g := groupedParams{slots: of, end: int32(len(products))}
	if path == fewTokensPath {
		return g
	}
	g.list = workList{
		header: at[regionHeader], runs: at[regionRuns], order: at[regionOrder], finished: at[regionFinished],
		tileSlots: int32(path.tileSlots), tileRows: int32(path.tileRows),
	}
	for i, m := range products {
		g.products[i], g.list.tileSlots = m.product, min(g.list.tileSlots, int32(path.tileSlots)>>m.split)
	}
	experts := int(of.hi - of.lo)
	blocks := sortBlocks(of.count(), experts)
	p := sortParams{
		grouped: g, counts: at[regionCounts], experts: int32(experts),
		slotsPerBlock: int32(ceilDiv(of.count(), blocks)), lastLeads: oneIf(lastLeads),
	}
	if blocks > 1 {
		add(s, countSlots, grid{blocks: blocks, sharedBytes: 4 * experts}, &p)
	}
	threads := min(roundUp(max(experts, of.count()/2), 32), sortSlots.threads)
	add(s, sortSlots, grid{blocks: blocks, threads: threads, sharedBytes: 8 * experts}, &p)
	return g
}

// multiply schedules multiplications that sort returned g for, from its index first on. Only the Hopper path takes
// two in one launch.
func (s *schedule) multiply(g *groupedParams, first int, products ...*multiplication) {
	path := products[0].path
	if path == fewTokensPath {
		s.multiplyFew(g.slots, products[0], &selectParams{})
		return
	}
	items := 0
	for i, m := range products {
		s.reduce(g.slots, g.list, m)
		g.products[first+i] = m.product
		items += m.mostItems(g.slots)
	}
	g.begin, g.end = int32(first), int32(first+len(products))
	blocks := path.together * min(items, path.residents*s.multiprocessors/path.together)
	size := grid{blocks: blocks, sharedBytes: path.kernel.sharedBytes, weights: products[0].format}
	if path == fp8Path {
		s.multiplyFP8(g, size, products[0].rows)
		return
	}
	add(s, path.kernel, size, g)
}

// multiplyAlone schedules a multiplication with a work list of its own.
func (s *schedule) multiplyAlone(of slots, lastLeads bool, m *multiplication) {
	g := s.sort(of, lastLeads, m)
	s.multiply(&g, 0, m)
}

// multiplyFew schedules a multiplication on the few-token path. Unless the selection is zero, its kernel also chooses
// the experts.
func (s *schedule) multiplyFew(of slots, m *multiplication, selection *selectParams) {
	s.reduce(of, workList{}, m)
	p := fewParams{slots: of, product: m.product, selection: *selection}
	blocks := p.cutIntoJobs(s.multiprocessors, of.count()*ceilDiv(m.rows, packedTileRows), fewJobs, m.matrices(), m.cols)
	k := fewProduct
	if s.target == kernels.Hopper {
		k = fewProductHopper
	}
	add(s, k, grid{blocks: blocks, sharedBytes: k.sharedBytes, weights: m.format}, &p)
}

// sumFew schedules a layer's down product on the few-token path, together with the sum over its slots.
func (s *schedule) sumFew(of slots, m *multiplication, selection *selectParams, sum *combineParams) {
	s.reduce(of, workList{}, m)
	p := fewSumParams{few: fewParams{slots: of, product: m.product, selection: *selection}, sum: *sum}
	mostTiles := fewSum.threads / packedTileRows / int(of.tokens) // a block has a thread for each value that it writes
	blocks := p.few.cutIntoJobs(s.multiprocessors, ceilDiv(m.rows, packedTileRows), mostTiles, of.count(), m.cols)
	add(s, fewSum, grid{blocks: blocks, sharedBytes: fewSum.sharedBytes, weights: m.format}, &p)
}

// cutIntoJobs shares tiles of rows out among blocks, at most mostTiles to each, and returns the number of blocks.
// A tile reads cols columns from each of so many matrices. Those columns are cut as finely as a block's fewJobs allow.
func (p *fewParams) cutIntoJobs(multiprocessors, tiles, mostTiles, matrices, cols int) int {
	blocks := max(min(multiprocessors, tiles), ceilDiv(tiles, min(mostTiles, fewJobs/matrices)))
	cuts := fewJobs / (ceilDiv(tiles, blocks) * matrices)
	p.partCols = int32(roundUp(ceilDiv(cols, cuts), fewLeastCols))
	p.parts = int32(ceilDiv(cols, int(p.partCols)))
	return blocks
}

// mulMatCall is one call of MulMatID.
type mulMatCall struct {
	extent
	rule         pathRule
	weights      *projection
	experts      int
	out, in, ids view
	rowsPerToken int // of in
}

func (c *mulMatCall) need(tokens int) (s sizes) {
	s.addWorkList(tokens*c.slotsPerToken, c.experts)
	s.addInput(c.rule, c.weights, c.in, tokens*c.rowsPerToken)
	return s
}

func (c *mulMatCall) schedule(s *schedule, p part) {
	of := slots{work: s.scratch[regionWork], tokens: int32(p.tokens), perToken: int32(c.slotsPerToken), hi: int32(c.experts)}
	ids, out := c.ids.from(p), c.out.from(p)
	// Every kernel sees the slots through a mask, so bad ids do no harm, and dense ids need no copy.
	if p.tokens == 1 || ids.outer == 4*int64(of.perToken) {
		of.work = ids.data
	} else {
		s.mask(&maskParams{in: ids, out: wordsView(of.work, c.slotsPerToken), tokens: of.tokens, slots: of.perToken, experts: of.hi, hi: of.hi})
	}
	m := s.fromInput(c.rule, of, c.weights, c.in.from(p), out, c.rowsPerToken)
	g := s.sort(of, false, &m)
	add(s, zeroSkipped, grid{blocks: ceilDiv(of.count(), zeroSkipped.threads/32)}, &zeroParams{
		ids: ids, out: out, status: s.status, tokens: of.tokens, slots: of.perToken, experts: of.hi,
		width: int32(c.weights.rows), firstToken: int32(p.first), behindSort: oneIf(m.path != fewTokensPath),
	})
	s.multiply(&g, 0, &m)
}
