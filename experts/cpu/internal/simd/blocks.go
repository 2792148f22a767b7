package simd

import (
	"math"
	"unsafe"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/experts/internal/host"
	"github.com/moe/moe/internal/quant"
)

// blocks is what the kernel of a quantized type has beside its routine for one token. For more tokens, a strip of rows
// is unpacked once, a chunk of columns at a time, and then multiplied by routines that all the types share.
type blocks struct {
	unpack func(*tile)
	strips *strips
	groups []func(*strip) // by the number of terms, from 2 on
	// group is how many weights share a scale, and pass how many of them one pass through the loop of groups takes.
	group, pass int
	offsets     int  // how many weights share an offset, or 0
	beside      bool // its scales stand beside the weights
	book        []byte
}

// strips is the routines of a level that every quantized type uses.
type strips struct {
	lanes, tiles int
	offsets      []func(*strip) // by the number of terms, from 2 on
	totals       func(*strip)
}

// strip is the argument of the routines that multiply unpacked weights. A strip is stripVectors vectors of rows, and lane l of
// vector v has row stripVectors·l + v. Each term has two vectors of sums for each: those of the weights, and of the offsets.
type strip struct {
	unpacked, sums *byte
	terms          *term
	column         int // bytes into each term's x, or for totals into its from and to
	tiles          int
	groups         int // or vectors of offsets, or for totals the terms
	passes         int // for each group
	sumPace        int // bytes of the input's sums for each vector of offsets

	ahead, pace uintptr // as in a tile, but ahead is left where it ends
}

// stripMemory holds an unpacked chunk, and then the sums of every term, with room to align them to the cache's lines.
type stripMemory [64 + stripVectors*streamPitch + maxTerms*2*stripVectors*64]byte

// codebook returns a type's codebook, times a factor.
func codebook(t experts.Type, factor byte) []byte {
	book := quant.Codebook(t.String())
	for i := range book {
		book[i] *= factor
	}
	return book
}

// exponentScales returns the float32 scale of MXFP4's doubled values, for each exponent.
func exponentScales() []byte {
	scales := make([]float32, 256)
	for exponent := range scales {
		scales[exponent] = float32(math.Ldexp(1, exponent-128))
	}
	return bytesOf(scales)
}

// sweepBlocks is [Panel.sweep] for a quantized type. The terms are rows of in.
func (p Panel) sweepBlocks(s *Scratch, terms []term, in *Input, ahead []byte) {
	b := p.kernel.blocks
	s.tile.book, s.sumsAt = unsafe.SliceData(b.book), in.sumsAt(b.offsets)
	if b.beside {
		s.beside.fill(p)
	}
	if len(terms) == 1 {
		p.sweep(s, terms, ahead)
		return
	}
	data, rows := p.bytes(), stripVectors*b.strips.lanes
	whole := p.Count - p.Count%rows
	if whole > 0 {
		p.multiplyStrips(s, terms, whole, ahead)
	}
	s.tile.ahead, s.tile.pace = uintptr(unsafe.Pointer(&data[0])), 0
	for i := range terms {
		r := pass{p.kernel.byTokens[0], s, p.Matrix, data, p.stride, p.Cols, terms[i : i+1]}
		r.apart(whole, (p.Count-whole)/r.rows, (p.Count-whole)/r.rows)
		r.apart(p.Count-p.Count%r.rows, p.Count%r.rows, 0)
	}
}

// unpackCost is about how many terms can be multiplied by a strip in the time that unpacking it takes.
const unpackCost = 3

// multiplyStrips multiplies the terms by so many rows, which are whole strips. Each strip prefetches the next, and the last one ahead.
func (p Panel) multiplyStrips(s *Scratch, terms []term, count int, ahead []byte) {
	k, b, t, st := p.kernel, p.kernel.blocks, &s.tile, &s.strip
	data, rows := p.bytes(), stripVectors*b.strips.lanes
	memory, termBytes := s.memory[-uintptr(unsafe.Pointer(&s.memory))%64:], 2*16*rows
	unpacked, sums := memory[:stripVectors*streamPitch], memory[stripVectors*streamPitch:][:len(terms)*termBytes]
	clear(sums) // each strip leaves them at zero, unless a fault in the weights has stopped it

	// The terms are shared evenly among as few tiles of tokens as the registers allow.
	most := len(b.groups) - 1
	ends := s.tileEnds[:(len(terms)+most-1)/most]
	for i := range ends {
		ends[i] = (i + 1) * len(terms) / len(ends)
	}
	eachTile := func(routines []func(*strip)) {
		lo := 0
		for _, hi := range ends {
			st.terms, st.sums = &terms[lo], &sums[lo*termBytes]
			routines[hi-lo](st)
			lo = hi
		}
	}

	// The products prefetch their share by time, but at most half a byte for each weight. Unpacking does the rest.
	size := rows * p.typ.Bytes(p.Cols)
	share := min(size*len(terms)/(len(terms)+unpackCost), len(ends)*rows*p.Cols/2)
	steps, loops := stripVectors*p.Cols/k.step, len(ends)*b.strips.tiles*p.Cols/b.pass
	t.pace, st.pace = uintptr((size-share+steps-1)/steps), uintptr((share+loops-1)/loops)

	t.stride, t.jump, t.unpacked = stripVectors*p.stride, p.stride, &unpacked[0]
	st.unpacked, st.tiles, st.passes = t.unpacked, b.strips.tiles, b.group/b.pass
	chunks := s.chunksOf(p.Matrix, len(terms))
	for first := 0; first < count; first += rows {
		st.ahead = following(data, first*p.stride, rows*p.stride, ahead)
		for i := range chunks {
			c := &chunks[i]
			t.weights, t.steps = &data[first*p.stride+c.weightsAt], c.steps
			t.tiles, t.passed, t.done, t.ahead = stripVectors, 0, 0, st.ahead
			if b.beside {
				s.beside.point(t, first, c.col, stripVectors, 1)
			}
			b.unpack(t)
			st.ahead += t.pace * uintptr(stripVectors*c.steps)
			st.column, st.groups = c.inputAt, c.groups
			if eachTile(b.groups); c.offsetVectors > 0 {
				st.column, st.groups = c.sumsAt, c.offsetVectors
				eachTile(b.strips.offsets)
			}
		}
		st.sums, st.terms, st.column, st.groups = &sums[0], &terms[0], 4*first, len(terms)
		b.strips.totals(st)
	}
}

// chunk is the columns of a strip that are unpacked together.
type chunk struct {
	col                          int
	weightsAt, inputAt, sumsAt   int // bytes into a row of weights, and into a term's x
	steps, groups, offsetVectors int
}

// A chunk with cachedWeights bytes for each vector of rows stays in the first-level cache. From manyTerms on, AVX2 takes longer
// chunks, since the calls that they save cost more than the misses: 3 to 9% of the time for 32 to 48 terms on Zen 3.
const cachedWeights, manyTerms = 4096, 4

// chunksOf divides the columns of a matrix for so many terms, and sets the strip's sumPace.
func (s *Scratch) chunksOf(m *Matrix, terms int) []chunk {
	k, b, room := m.kernel, m.kernel.blocks, cachedWeights
	if avx2 := b.strips.lanes == 2; avx2 && terms >= manyTerms {
		room = streamWeights
	}
	size := room / b.strips.lanes / k.layout.bytes(1)
	s.chunks = host.Resized(s.chunks, (m.Cols+size-1)/size)
	for i := range s.chunks {
		col, cols := i*size, min(size, m.Cols-i*size)
		c := chunk{col: col, weightsAt: m.typ.Bytes(col), inputAt: k.layout.bytes(col), steps: cols / k.step, groups: cols / b.group}
		if b.offsets > 0 {
			each := min(k.step/b.offsets, 4) // offsets in a vector
			s.strip.sumPace, c.sumsAt, c.offsetVectors = 4*each, s.sumsAt+4*col/b.offsets, cols/b.offsets/each
		}
		s.chunks[i] = c
	}
	return s.chunks
}
