package main

import (
	"bytes"
	"math"

	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// rowwise writes the functions that pass once over a row, as simd.span describes. Those that treat each value alone take
// whole vectors of so many lanes, and the others one lane at a time.
type rowwise struct {
	machine
	lanes int
}

func writeRowwise(arch string, declarations *bytes.Buffer) {
	type function struct {
		name  string
		write func(rowwise)
	}
	write := func(file string, lanes int, functions []function) {
		a := newAssembly(arch, lanes)
		r := rowwise{a.machine(true), lanes}
		for _, f := range functions {
			r.begin(f.name+"Vector", "span")
			f.write(r)
			r.end()
		}
		a.print(file, declarations)
	}
	write("rowwise", 1, []function{
		{"peak", rowwise.peak}, {"quantize", rowwise.quantize}, {"split", rowwise.split},
		{"widenF16", rowwise.widenF16}, {"widenBF16", rowwise.widenBF16}, {"zip", rowwise.zip}, {"touchPages", rowwise.touchPages},
	})
	if arch == "amd64" {
		write("tobytes", 1, []function{
			{"toBytes", func(r rowwise) { r.toBytes(false) }}, {"toZippedBytes", func(r rowwise) { r.toBytes(true) }},
		})
	}
	write("elementwise", map[string]int{"amd64": 2, "arm64": 1}[arch], []function{
		{"addScaled", rowwise.addScaled}, {"swiglu", rowwise.swiglu}, {"clamp", rowwise.clamp}, {"softCap", rowwise.softCap},
		{"sigmoid", rowwise.sigmoid}, {"normal", rowwise.normal}, {"step", rowwise.step}, {"product", rowwise.product},
	})
}

// loop runs a step that reads so many bytes of x, and covers so many of y.
func (r rowwise) loop(xBytes, yBytes int, step func(x, y reg.Register)) {
	x, y := r.integer(r.field("x", 0)), r.integer(r.field("y", 0))
	r.repeat(r.field("steps", 0), func() {
		step(x, y)
		r.advance(x, operand.U32(xBytes))
		r.advance(y, operand.U32(yBytes))
	})
}

func (r rowwise) parameter(i int) value  { return r.loadFloat(r.field("parameters", 4*i)) }
func (r rowwise) number(v float32) value { return r.constant(floats(v)...) }

// touchPages prefetches one line of y in each step of 4 KB.
func (r rowwise) touchPages() {
	y := r.integer(r.field("y", 0))
	r.repeat(r.field("steps", 0), func() {
		r.prefetch(at(y, 0))
		r.advance(y, operand.U32(4096))
	})
}

// split writes each value as the sum of two BF16s, to y and to other, eight in each step. The high one is cut short,
// so that it cannot round up to infinity.
func (r rowwise) split() {
	other := r.integer(r.field("other", 0))
	highWords := func(v []value) value {
		order := r.constant(2, 3, 6, 7, 10, 11, 14, 15)
		return r.apply(zipLowHalves, r.apply(lookup, v[0], order), r.apply(lookup, v[1], order))
	}
	r.loop(32, 16, func(x, y reg.Register) {
		var high, low []value
		for i := range 2 {
			v := r.apply(mul, r.load(at(x, 16*i)), r.number(1)) // sets a bit of a NaN's high half
			finite := r.apply(most, r.apply(least, v, r.number(math.MaxFloat32)), r.number(-math.MaxFloat32))
			rest := r.apply(sub, finite, r.apply(and, finite, r.constant(words(0, 0xffff)...)))
			high, low = append(high, v), append(low, r.apply(addInts, rest, r.constant(ints(0x8000)...)))
		}
		r.store(at(y, 0), highWords(high))
		r.store(at(other, 0), highWords(low))
		r.advance(other, operand.U32(16))
	})
}

// widenF16 and widenBF16 write the values of eight 16-bit floats in each step.
func (r rowwise) widenF16() {
	r.loop(16, 32, func(x, y reg.Register) {
		v := r.load(at(x, 0))
		r.store(at(y, 0), r.halves(v))
		r.store(at(y, 16), r.halves(r.apply(zipHighHalves, v, v)))
	})
}

func (r rowwise) widenBF16() {
	zero := r.zero()
	r.loop(16, 32, func(x, y reg.Register) {
		v := r.load(at(x, 0))
		r.store(at(y, 0), r.apply(zipLowWords, zero, v))
		r.store(at(y, 16), r.apply(zipHighWords, zero, v))
	})
}

// zip writes the floats of x and of other in turns, four of each in a step.
func (r rowwise) zip() {
	other := r.integer(r.field("other", 0))
	r.loop(16, 32, func(x, y reg.Register) {
		a, b := r.load(at(x, 0)), r.load(at(other, 0))
		r.store(at(y, 0), r.apply(zipLowInts, a, b))
		r.store(at(y, 16), r.apply(zipHighInts, a, b))
		r.advance(other, operand.U32(16))
	})
}

// peak compares magnitudes as ints, which puts NaN above all others.
func (r rowwise) peak() {
	magnitude, largest := r.constant(ints(math.MaxInt32)...), r.zero()
	r.loop(64, 0, func(x, _ reg.Register) {
		for i := 0; i < 64; i += 16 {
			r.update(maxInts, largest, r.apply(and, r.load(at(x, i)), magnitude))
		}
	})
	r.store(r.field("result", 0), largest)
}

// quantize rounds x times the first parameter to words, and writes to other the sum of each 16 as a float, with three more floats after
// the last. Its result adds up the words' magnitudes, each clipped to the second parameter.
func (r rowwise) quantize() {
	factor, clip, magnitude, total := r.parameter(0), r.parameter(1), r.constant(ints(math.MaxInt32)...), r.zero()
	sums := r.integer(r.field("other", 0))
	r.loop(64, 32, func(x, y reg.Register) {
		var q, clipped []value
		for i := range 4 {
			v := r.apply(mul, r.load(at(x, 16*i)), factor)
			q, clipped = append(q, r.apply(toInts, v)), append(clipped, r.apply(least, clip, r.apply(and, v, magnitude)))
		}
		r.update(add, total, r.sumOfFour(add, clipped))
		for i, w := range r.pack(q) {
			r.store(at(y, 16*i), w)
		}
		sum := r.sumOfFour(addInts, q)
		for range 2 {
			sum = r.apply(addInts, r.apply(evens, sum, sum), r.apply(odds, sum, sum))
		}
		r.store(at(sums, 0), r.apply(toFloats, sum))
		r.advance(sums, operand.U32(4))
	})
	r.store(r.field("result", 0), total)
}

func (r rowwise) sumOfFour(plus operation, v []value) value {
	return r.apply(plus, r.apply(plus, v[0], v[1]), r.apply(plus, v[2], v[3]))
}
