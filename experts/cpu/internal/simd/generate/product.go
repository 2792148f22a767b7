package main

import (
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// format is a type of weights, with the layout of the input that it is multiplied by.
type format struct {
	name, weightType, layout string
	// One step takes so many weights, in so many bytes, and so many bytes of input.
	weights, bytes, inputBytes int
	// prepare sets up constants, and returns what writes one step.
	prepare func(p *product) (step func())
}

// product writes the function that multiplies rows of weights by a fixed number of tokens, as simd.tile describes.
// Each lane has a row of its own, and all lanes see the same input. So rows need no repacking, and a sum's order
// depends on neither the number of lanes nor that of tokens.
type product struct {
	machine
	format                 format
	lanes, vectors, tokens int // a tile has lanes·vectors rows

	weights rows
	inputs  []reg.Register
	sums    [][]value // by token and vector
	// A step takes so many vectors together, from the first on.
	first, together    int
	ahead              reg.Register
	loaded, prefetched int // bytes so far in a step
}

func (p *product) write(name string) {
	p.begin(name, "tile")
	p.together = 1
	step := p.format.prepare(p)
	p.ahead = p.integer(p.field("ahead", 0))
	p.repeat(p.field("tiles", 0), func() {
		p.start()
		p.repeat(p.field("left", 0), func() {
			for p.first = 0; p.first < p.vectors; p.first += p.together {
				step()
			}
			p.next()
		})
		p.store()
	})
	p.end()
}

func (p *product) start() {
	p.save(p.field("left", 0), p.integer(p.field("steps", 0)))
	p.weights = p.rows(p.moved("weights", 0, p.field("passed", 0)), p.field("stride", 0), p.lanes*p.vectors)
	p.sums = make([][]value, p.tokens)
	for t := range p.tokens {
		p.inputs = append(p.inputs, p.integer(p.field("x", 8*t)))
		for range p.vectors {
			p.sums[t] = append(p.sums[t], p.zero())
		}
	}
}

func (p *product) next() {
	p.weights.advance(p.format.bytes)
	for _, input := range p.inputs {
		p.advance(input, operand.U32(p.format.inputBytes))
	}
	p.advance(p.ahead, p.field("pace", 0))
}

// moved returns a field plus an amount.
func (p *product) moved(name string, offset int, by operand.Op) reg.Register {
	r := p.integer(p.field(name, offset))
	p.advance(r, by)
	return r
}

func (p *product) store() {
	for t, sums := range p.sums {
		from, to := p.moved("from", 8*t, p.field("done", 0)), p.moved("to", 8*t, p.field("done", 0))
		scale := p.loadFloat(p.field("scale", 4*t))
		for v, sum := range sums {
			p.finish(at(to, 4*p.lanes*v), at(from, 4*p.lanes*v), sum, scale)
		}
	}
	p.save(p.field("done", 0), p.moved("done", 0, operand.U32(4*p.lanes*p.vectors)))
	p.save(p.field("passed", 0), p.moved("passed", 0, p.field("jump", 0)))
}

// read returns 16 bytes from each row of a vector. It prefetches as many bytes as it reads.
func (p *product) read(vector, offset int) value {
	p.loaded = min(p.loaded+16*p.lanes, p.format.bytes*p.lanes*p.vectors)
	for ; p.prefetched < p.loaded; p.prefetched += 64 {
		p.prefetch(at(p.ahead, p.prefetched))
	}
	return p.weights.load((p.first+vector)*p.lanes, offset)
}

// each multiplies one value for each vector of rows by the input at an offset.
func (p *product) each(offset int, multiply func(sum, a, b value), w ...value) {
	for t, input := range p.inputs {
		x := p.load(at(input, offset))
		for v := range w {
			multiply(p.sums[t][p.first+v], w[v], x)
		}
	}
}

// group multiplies words that share a scale by the input at an offset.
func (p *product) group(offset int, scale value, w ...value) {
	for t, input := range p.inputs {
		p.addProduct(p.sums[t][p.first], p.apply(toFloats, p.dot(w, at(input, offset))), scale)
	}
}
