package main

import (
	"math"

	"github.com/mmcloughlin/avo/reg"
)

// The functions on a span that treat each value alone. simd/activate.go composes the activations from them.

// each replaces y by a function of x and y, 16 values in each step.
func (r rowwise) each(f func(x, y value) value) {
	r.loop(64, 64, func(x, y reg.Register) {
		for i := 0; i < 64; i += 16 * r.lanes {
			r.storeWide(at(y, i), f(r.loadWide(at(x, i)), r.loadWide(at(y, i))))
		}
	})
}

// addScaled is y + weight·x, with the product rounded.
func (r rowwise) addScaled() {
	weight := r.parameter(0)
	r.each(func(x, y value) value { return r.apply(add, y, r.apply(mul, x, weight)) })
}

// swiglu replaces the gate, y, by its SwiGLU with up, x.
func (r rowwise) swiglu() {
	scale, high, low, minusAlpha, offset := r.parameter(0), r.parameter(1), r.parameter(2), r.parameter(3), r.parameter(4)
	r.each(func(x, y value) value {
		gate := r.apply(least, high, r.apply(mul, y, scale))
		up := r.apply(most, low, r.apply(least, high, r.apply(mul, x, scale)))
		swish := r.apply(div, gate, r.apply(add, r.exp(r.apply(mul, gate, minusAlpha)), r.number(1)))
		return r.apply(mul, swish, r.apply(add, up, offset))
	})
}

// clamp is scale·x, brought between two bounds.
func (r rowwise) clamp() {
	scale, low, high := r.parameter(0), r.parameter(1), r.parameter(2)
	r.each(func(x, _ value) value { return r.apply(most, low, r.apply(least, high, r.apply(mul, x, scale))) })
}

// product is y·(x + offset).
func (r rowwise) product() {
	offset := r.parameter(0)
	r.each(func(x, y value) value { return r.apply(mul, y, r.apply(add, x, offset)) })
}

// step is 0 where x has its sign set, and 1 elsewhere.
func (r rowwise) step() {
	r.each(func(x, _ value) value { return r.unlessNegative(x, r.number(1)) })
}

func (r rowwise) unlessNegative(sign, v value) value {
	return r.apply(and, r.apply(xor, r.shift(signedIntsRight, sign, 31), r.constant(0xff)), v)
}

// sigmoid is that of -(a·x + b·x³).
func (r rowwise) sigmoid() {
	a, b := r.parameter(0), r.parameter(1)
	r.each(func(x, _ value) value {
		bounded := r.apply(least, r.apply(mul, x, x), r.number(math.MaxFloat32)) // b may be 0
		z := r.apply(mul, x, r.apply(add, r.apply(mul, bounded, b), a))
		return r.apply(div, r.number(1), r.apply(add, r.exp(z), r.number(1)))
	})
}

// normal is the normal distribution function. The tail beyond |x| is e^(-x²/2)·t·p(t), with t = 1/(1 + 0.3·|x|)
// and a polynomial p that was fitted to it.
func (r rowwise) normal() {
	r.each(func(x, _ value) value {
		size := r.apply(and, x, r.constant(ints(math.MaxInt32)...))
		t := r.apply(div, r.number(1), r.apply(add, r.apply(mul, size, r.number(0.3)), r.number(1)))
		p := r.polynomial(t, 0.0364358076, -0.160259668, 0.211416766, -0.0581524385, 0.13082368, 0.0992586697, 0.120854128, 0.119623057)
		tail := r.apply(div, r.apply(mul, p, t), r.exp(r.apply(mul, r.apply(mul, x, x), r.number(0.5))))
		sign := r.apply(xor, r.apply(xor, x, size), r.constant(ints(math.MinInt32)...))
		return r.apply(add, r.unlessNegative(x, r.number(1)), r.apply(xor, tail, sign))
	})
}

// softCap is c·tanh(x/c), and takes c and 2/c. With m = e^(2x/c) - 1, that is c·m/(m+2).
func (r rowwise) softCap() {
	c, factor := r.parameter(0), r.parameter(1)
	r.each(func(x, _ value) value {
		power, excess := r.exponential(r.apply(least, r.number(40), r.apply(mul, x, factor)))
		m := r.apply(add, r.apply(mul, power, excess), r.apply(sub, power, r.number(1))) // keeps its precision near 0
		return r.apply(mul, r.apply(div, m, r.apply(add, m, r.number(2))), c)
	})
}

// exp returns e^z, which is +Inf from about 88.4 on.
func (r rowwise) exp(z value) value {
	power, excess := r.exponential(z)
	return r.apply(mul, r.apply(add, excess, r.number(1)), power)
}

// exponential returns e^z as power·(1 + excess): a power of two, and the Taylor series of the rest.
func (r rowwise) exponential(z value) (power, excess value) {
	rest := r.apply(most, r.number(-80), r.apply(least, r.number(89), z))
	n := r.apply(toInts, r.apply(mul, rest, r.number(math.Log2E)))
	r.addProduct(rest, r.apply(toFloats, n), r.number(-math.Ln2))
	series := r.polynomial(rest, 1./720, 1./120, 1./24, 1./6, 1./2, 1)
	return r.shift(intsLeft, r.apply(addInts, n, r.constant(ints(127)...)), 23), r.apply(mul, rest, series)
}

// polynomial takes the coefficient of the highest power first.
func (r rowwise) polynomial(x value, coefficients ...float32) value {
	sum := r.number(coefficients[0])
	for _, c := range coefficients[1:] {
		sum = r.apply(add, r.apply(mul, x, sum), r.number(c))
	}
	return sum
}
