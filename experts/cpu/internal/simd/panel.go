package simd

import (
	"unsafe"

	"github.com/moe/moe/experts/internal/host"
)

// Panel is some rows of a matrix.
type Panel struct {
	*Matrix
	First, Count int
}

func (p Panel) bytes() []byte {
	if p.Matrix == nil || p.Cols == 0 {
		return nil
	}
	return p.data[p.First*p.stride : min((p.First+p.Count)*p.stride, len(p.data))]
}

// following returns what to prefetch beside so many bytes of data from a given one on: the bytes after them, or at the end ahead.
// If that is empty too, it returns those bytes themselves, since a prefetch of no memory would walk the page tables each time.
func following(data []byte, at, bytes int, ahead []byte) uintptr {
	switch {
	case at+bytes < len(data):
		ahead = data[at+bytes:]
	case len(ahead) == 0:
		ahead = data[at:]
	}
	return uintptr(unsafe.Pointer(&ahead[0]))
}

// touchPages makes the processor look up the addresses of all the pages of data, which it does for several at a time.
// Otherwise each page's look-up stalls a kernel's prefetches in turn, which takes long in a virtual machine.
func touchPages(data []byte) {
	const page = 4096
	if len(data) > 0 {
		touchPagesVector(&span{y: &data[0], steps: (len(data) + page - 1) / page})
	}
}

// maxTerms allows for all the parts of every row of input.
const maxTerms = maxParts * MaxGroup

// Scratch is the memory of one thread.
type Scratch struct {
	tile   tile
	floats []float32
	rests  [2][]float32 // what rounding has left of a row, and of that
	terms  [maxTerms]term
	spare  [maxTokens][MaxPanel]float32

	// For quantized types:
	strip    strip
	memory   stripMemory
	chunks   []chunk
	tileEnds [maxTerms / 2]int
	beside   besideTable
	sumsAt   int // the byte of a term's x at which the sums that the offsets meet start

	// For a matrix unit:
	matrixTile    matrixTile
	columns       columns
	transposed    []uint32
	transposition transposition
}

// term is one row of input. Its products, times its scale, are added to from and written to to.
type term struct {
	x        []byte
	scale    float32
	from, to []float32
}

var zeros [MaxPanel]float32

// Multiply writes the products of the panel with the given rows of input, plus its bias, at every stride of out.
// Meanwhile it prefetches next, which may be the zero Panel.
func (p Panel) Multiply(s *Scratch, out []float32, stride int, in *Input, rows []int32, next Panel) {
	if p.decode == nil { // so the level has vector functions
		touchPages(next.bytes())
	}
	if p.kernel.unit != nil && len(rows) > 0 {
		p.multiplyOnUnit(s, out, stride, in, rows, next.bytes())
		return
	}
	start, x := zeros[:p.Count], in.coded[p.kernel.layout]
	if p.bias != nil {
		start = p.bias[p.First:][:p.Count]
	}
	terms := s.terms[:0]
	for i, row := range rows {
		switch to := out[i*stride:][:p.Count]; {
		case p.Cols == 0:
			copy(to, start)
		case p.kernel.layout < words:
			terms = append(terms, term{x.row(int(row)), 1, start, to})
		default:
			terms = append(terms, term{x.row(int(row)), x.scales[row][0], start, to})
			for part := 1; part < maxParts && x.scales[row][part] != 0; part++ {
				terms = append(terms, term{x.row(part*in.rows + int(row)), x.scales[row][part], to, to})
			}
		}
	}
	if len(terms) == 0 {
		return
	}
	if p.kernel.blocks != nil {
		p.sweepBlocks(s, terms, in, next.bytes())
	} else {
		p.sweep(s, terms, next.bytes())
	}
	s.tile = tile{} // lets go of the weights
}

// weights returns the panel as its kernel reads it, with the bytes from row to row, and its columns in whole steps.
func (p Panel) weights(s *Scratch) (data []byte, stride, cols int) {
	if p.decode == nil {
		return p.bytes(), p.stride, p.Cols
	}
	cols = Padded(p.Cols)
	s.floats = host.Resized(s.floats, p.Count*cols)
	for r := range p.Count {
		row := s.floats[r*cols:][:cols]
		_ = p.decode(row[:p.Cols], p.First+r) // the row and its length are right
		clear(row[p.Cols:])
	}
	return bytesOf(s.floats), 4 * cols, cols
}

// prefetchLead is how far a pass that prefetches its own panel stays ahead of its reading. On Zen 3, that is up to a sixth faster
// than streams, and 5% faster than a lead of 16 KB.
const prefetchLead = 6 << 10

// sweep multiplies the panel by the terms, which it shares evenly among as few passes over the panel as it can.
func (p Panel) sweep(s *Scratch, all []term, ahead []byte) {
	k, t := p.kernel, &s.tile
	data, stride, cols := p.weights(s)
	passes := (len(all) + len(k.byTokens) - 1) / len(k.byTokens)
	steps := passes * p.Count * (cols / k.step) // of single rows
	streaming, lead := p.streams && passes == 1, uintptr(0)
	if streaming && k.blocks != nil { // its tiles have too few rows to make enough streams
		streaming, ahead, lead = false, data, prefetchLead
	}
	if streaming || len(ahead) == 0 {
		ahead = data[:0] // a prefetch of no memory would walk the page tables each time
	}
	t.ahead = uintptr(unsafe.Pointer(unsafe.SliceData(ahead))) + lead
	for i := range passes {
		terms := all[i*len(all)/passes : (i+1)*len(all)/passes]
		r := pass{k.byTokens[len(terms)-1], s, p.Matrix, data, stride, cols, terms}
		t.pace = uintptr((len(ahead)*r.rows + steps - 1) / steps)
		if tiles := p.Count / r.rows; streaming {
			r.apart(0, tiles, tiles)
		} else if tiles > 0 {
			r.adjacent(tiles)
		}
		r.apart(p.Count-p.Count%r.rows, p.Count%r.rows, 0)
	}
}

// pass is one routine's way over a panel.
type pass struct {
	routine
	*Scratch
	matrix       *Matrix
	data         []byte
	stride, cols int
	terms        []term
}

// run multiplies tiles whose rows are a gap apart, and whose first rows are a jump apart, a run of columns at a time.
func (p *pass) run(first, tiles, gap, jump int) {
	t, m := &p.tile, p.matrix
	t.stride, t.jump = gap*p.stride, jump*p.stride
	if b := m.kernel.blocks; b != nil && b.beside {
		p.beside.point(t, first, 0, gap, jump)
	}
	if b := m.kernel.blocks; b != nil && b.offsets > 0 {
		t.xSums = &p.terms[0].x[p.sumsAt]
	}
	for col := 0; col < p.cols; col += m.run {
		for i := range p.terms {
			t.x[i], t.scale[i] = &p.terms[i].x[m.kernel.layout.bytes(col)], p.terms[i].scale
		}
		t.weights, t.steps = &p.data[first*p.stride+m.typ.Bytes(col)], min(m.run, p.cols-col)/m.kernel.step
		t.tiles, t.passed, t.done = tiles, 0, 0
		p.multiply(t)
		t.ahead += t.pace * uintptr(tiles*t.steps)
		t.from = t.to
	}
}

// adjacent runs tiles of consecutive rows, from the first on.
func (p *pass) adjacent(tiles int) {
	for i := range p.terms {
		p.tile.from[i], p.tile.to[i] = &p.terms[i].from[0], &p.terms[i].to[0]
	}
	p.run(0, tiles, 1, p.rows)
}

// apart runs tiles that start at consecutive rows, and take a row at every gap. A gap of 0 serves single rows.
func (p *pass) apart(first, tiles, gap int) {
	if tiles == 0 {
		return
	}
	for i := range p.terms {
		spare, from := p.spare[i][:], p.terms[i].from[first:]
		for r := range p.rows {
			for tile, v := range from[r*gap:][:tiles] {
				spare[tile*p.rows+r] = v
			}
		}
	}
	together := tiles
	if p.cols > p.matrix.run {
		together = 1 // each row is still read from end to end
	}
	for tile := 0; tile < tiles; tile += together {
		for i := range p.terms {
			p.tile.from[i], p.tile.to[i] = &p.spare[i][tile*p.rows], &p.spare[i][tile*p.rows]
		}
		p.run(first+tile, together, gap, 1)
	}
	for i := range p.terms {
		for r := range p.rows {
			spare, to := p.spare[i][r:], p.terms[i].to[first+r*gap:][:tiles]
			for tile := range to {
				to[tile] = spare[tile*p.rows]
			}
		}
	}
}
