package main

import (
	"math"
	"slices"

	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// AVX2 multiplies twice as many bytes as words in one instruction, and small codes are bytes already. So there they meet input in
// the layouts simd.bytes and simd.zippedBytes, 32 weights at a time. Each word of the sum of two such products holds four terms, and
// those four values of the input share a multiplier, which is applied together with the weights' own integer scale.
//
// The instruction takes unsigned codes. So signed ones get a bias, and the input brings along what that adds to each word.
//
// The four weights of a word must share their scale. Where only 16 weights in a row do, the 32 are zipped:
// the first vector has weights 0-7 and 16-23, and the second 8-15 and 24-31.

const codeBias = 64

// The bytes of 32 values of input: two vectors of their own, and one each of multipliers and of biases.
const multipliersAt, biasesAt, inputBytes = 32, 48, 64

// sixteen is a vector of codes, on its way to a byteSink.
type sixteen struct {
	codes  value
	signs  value // if set, the codes are magnitudes without a bias, and these are their signs as [machine.negate] takes them
	scales value // if set, one of its bytes is the integer scale
	scale  int
	kind   signs
}

// byteSink is a sink that takes codes in place of words.
type byteSink interface {
	sink
	// codes takes the next 32 weights. Their integer scales are a vector of words, or nil.
	codes(pair []sixteen, scales value)
}

// bias returns what a format must add to its signed codes.
func (d *decoder) bias() int8 {
	if d.bytes != nil && d.format.biased() {
		return codeBias
	}
	return 0
}

// biased reports whether the type's codes are signed, which those with offsets are not.
func (f blockFormat) biased() bool { return f.offsets == 0 }

func (d *decoder) zips() bool { return d.bytes != nil && d.format.zipped }

// eight returns which eight weights of the block are the first (0) or the last (1) half of its g-th vector.
func (d *decoder) eight(g, half int) int {
	if d.zips() {
		return g/2*4 + g%2 + 2*half
	}
	return 2*g + half
}

// scaleHalf names the first (0) or the last (1) eight bytes of a vector of scales.
type scaleHalf struct {
	scales value
	half   int
}

// yieldBytes passes on the codes two vectors at a time.
func (d *decoder) yieldBytes(next sixteen) {
	if d.pending = append(d.pending, next); len(d.pending) < 2 {
		return
	}
	scale := func(i int) int { return d.pending[i/8].scale }
	var scales value
	switch {
	case next.scales == nil:
	case next.kind == bothSigned:
		scales = d.pick(d.signedWords(scaleHalf{next.scales, next.scale / 8}), func(i int) int { return scale(i)%8*2 + i%2 })
	default:
		scales = d.pick(next.scales, func(i int) int { return only(i%2 == 0, scale(i)) })
	}
	d.bytes.codes(d.pending, scales)
	d.pending = nil
	d.yielded(4)
}

// signedWords widens eight scales, once for all their groups.
func (d *decoder) signedWords(h scaleHalf) value {
	if d.signedScales[h] == nil {
		doubled := d.apply([]operation{zipLowBytes, zipHighBytes}[h.half], h.scales, h.scales)
		d.signedScales = map[scaleHalf]value{h: d.shift(signedWordsRight, doubled, 8)}
	}
	return d.signedScales[h]
}

// byteProduct is singleProduct for codes in bytes.
type byteProduct struct{ singleProduct }

func (p *byteProduct) codes(pair []sixteen, scales value) {
	x := p.x.take(inputBytes)
	product := func(i int) value {
		input := p.load(x.Offset(16 * i))
		if pair[i].signs != nil { // gives the same words as a bias does
			input = p.negate(input, pair[i].signs)
		}
		return p.apply(byteProducts, pair[i].codes, input)
	}
	sum := p.apply(addWords, product(0), product(1))
	if p.format.biased() && pair[0].signs == nil {
		sum = p.apply(subWords, sum, p.load(x.Offset(biasesAt)))
	}
	multipliers := p.load(x.Offset(multipliersAt))
	if scales != nil {
		multipliers = p.apply(mulWords, multipliers, scales)
	}
	p.chains[0] = p.addWordProducts(p.chains[0], sum, multipliers)
}

// byteUnpacker is unpacker for codes in bytes. Each two vectors of them are followed by their integer scales, if they have any.
type byteUnpacker struct{ unpacker }

func (u *byteUnpacker) codes(pair []sixteen, scales value) {
	for _, s := range pair {
		if s.signs != nil {
			s.codes = u.apply(addBytes, u.negate(s.codes, s.signs), u.constant(codeBias))
		}
		u.weights(s.codes)
	}
	if scales != nil {
		u.weights(scales)
	}
}

// Groups of 32 weights have no integer scales, and longer ones have.
var byteKinds = []groupKind{
	{name: "Bytes32", weights: 32}, {name: "BiasedBytes32", weights: 32, biased: true},
	{name: "BiasedBytes64", weights: 64, biased: true},
	{name: "LongBytes", weights: 64, looped: true}, {name: "LongBiasedBytes", weights: 64, looped: true, biased: true},
}

func (f blockFormat) byteKind() groupKind {
	return byteKinds[slices.IndexFunc(byteKinds, func(k groupKind) bool { return (k.looped || k.weights == f.group) && k.biased == f.biased() })]
}

func (f blockFormat) byteLayout() string {
	if f.zipped {
		return "zippedBytes"
	}
	return "bytes"
}

// writeByteGroups is writeGroups for codes in bytes.
func (p *stripProduct) writeByteGroups(name string, kind groupKind) {
	p.begin(name, "strip")
	ahead := newPrefetcher(p, kind.weights*p.lanes*p.vectors/2)
	sums := make([]value, p.tokens*p.vectors)
	// multiply takes 32 weights, and the scales after them, which stay in memory for want of registers.
	multiply := func() {
		ahead.cover(ahead.bytes * 32 / kind.weights)
		first, second, scales := p.next(), p.next(), p.stream.take(16*p.lanes)
		for t := range p.inputs {
			x := p.inputs[t].take(inputBytes)
			fours := p.sumsOfFour(first, second, x, kind.biased)
			multipliers := p.load(x.Offset(multipliersAt))
			for v, four := range fours {
				if sum, scale := &sums[t*p.vectors+v], scales.Offset(v*streamPitch); kind.weights > 32 {
					*sum = p.addWordProducts(*sum, four, p.apply(mulWords, multipliers, scale))
				} else {
					addGroup(p, false, *sum, p.addWordProducts(nil, four, multipliers), scale)
				}
			}
		}
	}
	pass := func() {
		for range kind.weights / 32 {
			multiply()
		}
		ahead.next(1)
	}
	p.tiles(0, func() {
		if kind.weights > 32 {
			p.groups(kind, sums, pass)
			return
		}
		// Short groups leave enough registers to hold the totals.
		p.each(func(t, v int) { sums[t*p.vectors+v] = p.loadWide(sumAt(p.sums, p.lanes, t, v, 0)) })
		p.repeat(p.field("groups", 0), func() {
			pass()
			p.moveOn()
		})
		p.each(func(t, v int) { p.storeWide(sumAt(p.sums, p.lanes, t, v, 0), sums[t*p.vectors+v]) })
	})
	p.save(p.field("ahead", 0), ahead.pointer)
	p.end()
}

// sumsOfFour multiplies two vectors of codes from each stream by 32 bytes of input.
func (p *stripProduct) sumsOfFour(first, second []value, x operand.Mem, biased bool) (sums []value) {
	input := p.load(x)
	for _, codes := range first {
		sums = append(sums, p.apply(byteProducts, codes, input))
	}
	input = p.load(x.Offset(16))
	for v, codes := range second {
		p.update(addWords, sums[v], p.apply(byteProducts, codes, input))
	}
	if biased {
		biases := p.load(x.Offset(biasesAt))
		for _, sum := range sums {
			p.update(subWords, sum, biases)
		}
	}
	return sums
}

// toBytes is quantize for the layouts of bytes, 32 values in each step. It writes what rounding left of each value to rest, times
// the third parameter. Its second and third results add up the squares of those remainders, and the values' magnitudes.
func (r rowwise) toBytes(zipped bool) {
	sums, rest := r.integer(r.field("other", 0)), r.integer(r.field("rest", 0))
	clipped, noise, sizes := r.zero(), r.zero(), r.zero()
	r.loop(128, inputBytes, func(x, y reg.Register) {
		var halves [2]value // the sums of each 16 rounded values
		var codes [2][]value
		var multipliers []value
		// Each turn takes four values for either vector of bytes, which make two words.
		for turn := range 4 {
			places := [2]int{16 * turn, 16*turn + 64}
			if zipped {
				places = [2]int{turn/2*64 + turn%2*16, turn/2*64 + turn%2*16 + 32}
			}
			scaled := func(i int) value { return r.apply(mul, r.load(at(x, places[i])), r.parameter(0)) }
			size := func(i int) value {
				v := r.apply(and, scaled(i), r.constant(ints(math.MaxInt32)...))
				r.update(add, sizes, v)
				r.update(add, clipped, r.apply(least, v, r.parameter(1)))
				return v
			}
			largest := r.apply(most, size(0), size(1))
			largest = r.apply(most, largest, r.apply(lookup, largest, r.constant(4, 5, 6, 7, 0, 1, 2, 3, 12, 13, 14, 15, 8, 9, 10, 11)))
			// A little under a half rounds the quotient up, but leaves a whole one, as that of the row's peak is.
			multiplier := r.apply(toInts, r.apply(add, r.apply(mul, largest, r.number(1./127)), r.number(0.499)))
			multiplier = r.apply(maxInts, multiplier, r.constant(ints(1)...))
			for i, place := range places {
				step := r.apply(toFloats, multiplier)
				code := r.apply(toInts, r.apply(div, scaled(i), step))
				rounded := r.apply(mul, r.apply(toFloats, code), step)
				left := r.apply(sub, scaled(i), rounded)
				r.addProduct(noise, left, left)
				r.store(at(rest, place), r.apply(mul, left, r.parameter(2)))
				if half := &halves[place/64]; *half == nil {
					*half = rounded
				} else {
					r.update(add, *half, rounded)
				}
				codes[i] = r.joinTurns(codes[i], code, turn, narrow, narrowWords)
			}
			multipliers = r.joinTurns(multipliers, multiplier, turn, evens, narrow)
		}
		r.store(at(y, 0), codes[0][0])
		r.store(at(y, 16), codes[1][0])
		r.store(at(y, multipliersAt), multipliers[0])
		bias := func(i int) value { return r.apply(byteProducts, r.constant(codeBias), codes[i][0]) }
		r.store(at(y, biasesAt), r.apply(addWords, bias(0), bias(1)))
		pairs := r.apply(add, r.apply(evens, halves[0], halves[1]), r.apply(odds, halves[0], halves[1]))
		r.store(at(sums, 0), r.apply(add, r.apply(evens, pairs, pairs), r.apply(odds, pairs, pairs)))
		r.advance(sums, operand.U32(8))
		r.advance(rest, operand.U32(128))
	})
	for i, total := range []value{clipped, noise, sizes} {
		r.store(r.field("result", 16*i), total)
	}
}

// joinTurns joins the vectors of four turns as soon as it can: in twos by one operation, and those by another.
func (r rowwise) joinTurns(held []value, next value, turn int, twos, fours operation) []value {
	switch turn {
	case 1:
		return []value{r.apply(twos, held[0], next)}
	case 3:
		return []value{r.apply(fours, held[0], r.apply(twos, held[1], next))}
	}
	return append(held, next)
}
