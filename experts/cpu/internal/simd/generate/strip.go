package main

import (
	"fmt"

	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// The functions that all quantized types share, as simd.strip describes. A strip is four vectors of rows, and each vector
// is unpacked into a stream of its own: every group's weights and then its scale. The stream's offsets follow at a fixed place.
const (
	stripVectors  = 4
	streamWeights = 10240                                // bytes
	streamOffsets = streamWeights * 3 / 2                // a group of 16 words has half as many bytes of scale
	streamPitch   = streamOffsets + streamWeights/4 + 64 // the odd line spreads the streams over the cache's sets
)

// groupKind is a form of the unpacked groups.
type groupKind struct {
	name    string
	weights int  // that one pass through the loop takes
	looped  bool // a group takes several passes
	floats  bool
	biased  bool // for codes in bytes
}

var (
	groupsOf16  = groupKind{name: "Groups16", weights: 16}
	groupsOf32  = groupKind{name: "Groups32", weights: 32}
	longGroups  = groupKind{name: "LongGroups", weights: 64, looped: true}
	floatGroups = groupKind{name: "FloatGroups", weights: 32, floats: true}
	groupKinds  = []groupKind{groupsOf16, groupsOf32, longGroups, floatGroups}
)

// layout names the form of input that the type's floats or words meet.
func (f blockFormat) layout() string {
	if f.floats {
		return "floats"
	}
	return "words"
}

func (f blockFormat) kind() groupKind {
	switch {
	case f.floats:
		return floatGroups
	case f.group == 16:
		return groupsOf16
	case f.group == 32:
		return groupsOf32
	}
	return longGroups
}

// stripProduct writes a function that adds the products of a strip and a fixed number of tokens to the sums in memory.
// It takes so many of the strip's vectors at a time.
type stripProduct struct {
	machine
	lanes, vectors, tokens int

	stream cursor
	inputs []cursor
	sums   reg.Register
}

// member addresses a field of the i-th simd.term from a pointer on.
func member(terms reg.Register, i int, name string) operand.Mem {
	return operand.Mem{Symbol: operand.Symbol{Name: fmt.Sprintf("term_%s+%d*term__size", name, i)}, Base: terms}
}

// sumAt addresses a vector's sum for a token: that of the weights (0) or of the offsets (1).
func sumAt(sums reg.Register, lanes, token, vector, part int) operand.Mem {
	return at(sums, 16*lanes*(2*(token*stripVectors+vector)+part))
}

// tiles writes the loop over the tiles, whose streams are read from a given byte on.
func (p *stripProduct) tiles(start int, tile func()) {
	p.sums = p.integer(p.field("sums", 0))
	streams := p.integer(p.field("unpacked", 0))
	body := func() {
		p.stream.pointer = p.copyOf(streams)
		p.advance(p.stream.pointer, operand.U32(start))
		terms := p.integer(p.field("terms", 0))
		for t := range p.tokens {
			p.inputs = append(p.inputs, cursor{pointer: moved(p, member(terms, t, "x"), p.field("column", 0))})
		}
		tile()
	}
	if p.vectors == stripVectors {
		body()
		return
	}
	p.repeat(p.field("tiles", 0), func() {
		body()
		p.advance(streams, operand.U32(p.vectors*streamPitch))
		p.advance(p.sums, operand.U32(2*16*p.lanes*p.vectors))
	})
}

// next returns the next vector of each stream.
func (p *stripProduct) next() (w []value) {
	from := p.stream.take(16 * p.lanes)
	for v := range p.vectors {
		w = append(w, p.loadWide(from.Offset(v*streamPitch)))
	}
	return w
}

// each calls f for every sum of the tile.
func (p *stripProduct) each(f func(token, vector int)) {
	for i := range p.tokens * p.vectors {
		f(i/p.vectors, i%p.vectors)
	}
}

func (p *stripProduct) moveOn() {
	p.stream.next(p)
	for t := range p.inputs {
		p.inputs[t].next(p)
	}
}

func (p *stripProduct) writeGroups(name string, kind groupKind) {
	p.begin(name, "strip")
	ahead := newPrefetcher(p, kind.weights*p.lanes*p.vectors/2) // half a byte for each weight
	sums := make([]value, p.tokens*p.vectors)
	multiply := func() {
		vectors := vectorsOf(kind.weights, kind.floats)
		for range vectors {
			ahead.cover(ahead.bytes / vectors)
			w := p.next()
			for t := range p.inputs {
				x := p.load(p.inputs[t].take(16))
				for v := range w {
					sums[t*p.vectors+v] = addTerm(p, kind.floats, sums[t*p.vectors+v], w[v], x)
				}
			}
		}
		ahead.next(1)
	}
	p.tiles(0, func() { p.groups(kind, sums, multiply) })
	p.save(p.field("ahead", 0), ahead.pointer)
	p.end()
}

// groups writes the loop over the groups. A pass adds its products to the sums, or starts those that are nil.
func (p *stripProduct) groups(kind groupKind, sums []value, pass func()) {
	p.repeat(p.field("groups", 0), func() {
		if kind.looped {
			p.each(func(t, v int) { sums[t*p.vectors+v] = p.zero() })
			p.repeat(p.field("passes", 0), func() {
				pass()
				p.moveOn()
			})
		} else {
			pass()
		}
		p.endGroup(sums, kind.floats)
	})
}

// endGroup adds a group's sums, times the scales that come next, to the sums in memory.
func (p *stripProduct) endGroup(sums []value, floats bool) {
	scales := p.next()
	p.each(func(t, v int) {
		sum := sums[t*p.vectors+v]
		if !floats {
			sum = p.apply(toFloats, sum)
		}
		p.addProductTo(sumAt(p.sums, p.lanes, t, v, 0), sum, scales[v])
	})
	p.moveOn()
}

// writeOffsets multiplies the offsets by the input's sums.
func (p *stripProduct) writeOffsets(name string) {
	p.begin(name, "strip")
	p.tiles(streamOffsets, func() {
		var sums []value
		p.each(func(t, v int) { sums = append(sums, p.loadWide(sumAt(p.sums, p.lanes, t, v, 1))) })
		pace := p.integer(p.field("sumPace", 0))
		p.repeat(p.field("groups", 0), func() {
			w := p.next()
			for t, input := range p.inputs {
				x := p.load(at(input.pointer, 0))
				for v := range w {
					p.addProduct(sums[t*p.vectors+v], w[v], x)
				}
				p.advance(input.pointer, pace)
			}
			p.moveOn()
		})
		p.each(func(t, v int) { p.storeWide(sumAt(p.sums, p.lanes, t, v, 1), sums[t*p.vectors+v]) })
	})
	p.end()
}

// writeTotals writes the function that turns every term's sums into results, and leaves them at zero. Lane l of vector v has
// row 4l+v, so the totals come out in the order of the rows. They are added in the same order as [machine.finish] adds.
func writeTotals(m machine, name string, lanes int) {
	m.begin(name, "strip")
	sums, terms, zero := m.integer(m.field("sums", 0)), m.integer(m.field("terms", 0)), m.zero()
	pairSums := func(a, b value) value { return m.apply(add, m.apply(evens, a, b), m.apply(odds, a, b)) }
	m.repeat(m.field("groups", 0), func() {
		var v [stripVectors]value
		for i := range v {
			weights, offsets := sumAt(sums, lanes, 0, i, 0), sumAt(sums, lanes, 0, i, 1)
			v[i] = m.apply(add, m.loadWide(weights), m.loadWide(offsets))
			m.storeWide(weights, zero)
			m.storeWide(offsets, zero)
		}
		result := m.loadWide(at(moved(m, member(terms, 0, "from"), m.field("column", 0)), 0))
		m.addProduct(result, pairSums(pairSums(v[0], v[1]), pairSums(v[2], v[3])), m.loadFloat(member(terms, 0, "scale")))
		m.storeWide(at(moved(m, member(terms, 0, "to"), m.field("column", 0)), 0), result)
		m.advance(sums, operand.U32(2*16*lanes*stripVectors))
		m.advance(terms, symbol("$term__size"))
	})
	m.end()
}
