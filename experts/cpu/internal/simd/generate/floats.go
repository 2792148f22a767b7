package main

import (
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// floatFormat is a floating-point type of weights, with the layout of the input that it is multiplied by.
type floatFormat struct {
	name, weightType, layout string
	// One step takes 32 bytes of a row, which hold so many weights, and so many bytes of input.
	weights, inputBytes int
	// prepare sets up constants, and returns what writes one step.
	prepare func(p *floatProduct) (step func())
}

const floatStepBytes = 32

var (
	floatFormats = []floatFormat{
		{"F32", "F32", "floats", 8, 32, f32},
		{"F16", "F16", "floats", 16, 64, f16},
		{"BF16", "BF16", "floats", 16, 64, bf16},
	}
	pairFormats = []floatFormat{{"BF16Pairs", "BF16", "pairs", 16, 32, bf16Pairs}}
)

func f32(p *floatProduct) func()       { return p.step(p.addProduct, p.asRead) }
func bf16Pairs(p *floatProduct) func() { return p.step(p.machine.(*x86).addPairs, p.asRead) }

func f16(p *floatProduct) func() {
	return p.step(p.addProduct, func(row, offset int) []value { return p.weights.loadHalves(row, offset) })
}

func bf16(p *floatProduct) func() {
	zero := p.zero()
	return p.step(p.addProduct, func(row, offset int) []value {
		raw := p.weights.load(row, offset)
		return []value{p.apply(zipLowWords, zero, raw), p.apply(zipHighWords, zero, raw)}
	})
}

func (p *floatProduct) asRead(row, offset int) []value { return []value{p.weights.load(row, offset)} }

// floatProduct writes the function that multiplies rows of floats by a fixed number of tokens, as simd.tile describes.
// Each lane has a row of its own, and all lanes see the same input. So rows need no repacking, and a sum's order
// depends on neither the number of lanes nor that of tokens.
type floatProduct struct {
	machine
	format                 floatFormat
	lanes, vectors, tokens int // a tile has lanes·vectors rows

	weights rows
	inputs  []reg.Register
	sums    [][]value // by token and vector
	ahead   prefetcher
}

func (p *floatProduct) write(name string) {
	p.begin(name, "tile")
	step := p.format.prepare(p)
	p.ahead = newPrefetcher(p, floatStepBytes*p.lanes*p.vectors)
	p.countDown(p.field("tiles", 0), func() {
		p.start()
		p.countDown(p.field("left", 0), func() {
			step()
			p.next()
		})
		p.finishTile()
	})
	p.end()
}

func (p *floatProduct) start() {
	p.save(p.field("left", 0), p.integer(p.field("steps", 0)))
	p.weights = p.rows(moved(p, p.field("weights", 0), p.field("passed", 0)), p.field("stride", 0), p.lanes*p.vectors)
	p.sums = make([][]value, p.tokens)
	for t := range p.tokens {
		p.inputs = append(p.inputs, p.integer(p.field("x", 8*t)))
		for range p.vectors {
			p.sums[t] = append(p.sums[t], p.zero())
		}
	}
}

// step returns what writes one step. load turns 16 bytes of each row of a vector into one or two vectors of weights.
func (p *floatProduct) step(multiply func(sum, a, b value), load func(row, offset int) []value) func() {
	return func() {
		for offset := 0; offset < floatStepBytes; offset += 16 {
			var w [][]value
			for v := range p.vectors {
				p.ahead.cover(16 * p.lanes)
				w = append(w, load(v*p.lanes, offset))
			}
			for part := range w[0] {
				for t, input := range p.inputs {
					x := p.load(at(input, offset*len(w[0])+16*part))
					for v := range w {
						multiply(p.sums[t][v], w[v][part], x)
					}
				}
			}
		}
	}
}

func (p *floatProduct) next() {
	p.weights.advance(operand.U32(floatStepBytes))
	for _, input := range p.inputs {
		p.advance(input, operand.U32(p.format.inputBytes))
	}
	p.ahead.next(1)
}

func (p *floatProduct) finishTile() {
	for t, sums := range p.sums {
		from, to := moved(p, p.field("from", 8*t), p.field("done", 0)), moved(p, p.field("to", 8*t), p.field("done", 0))
		scale := p.loadFloat(p.field("scale", 4*t))
		for v, sum := range sums {
			p.finish(at(to, 4*p.lanes*v), at(from, 4*p.lanes*v), sum, scale)
		}
	}
	increase(p, "done", operand.U32(4*p.lanes*p.vectors))
	increase(p, "passed", p.field("jump", 0))
}
