package main

// Floats are multiplied as floats. Quantized weights become words, in the order of the input's: of each 16, those at
// even places and then those at odd ones. So the low and the high bytes of 16 codes are two vectors of weights.
var (
	floatFormats = []format{
		{"F32", "F32", "floats", 8, 32, 32, f32},
		{"F16", "F16", "floats", 16, 32, 64, f16},
		{"BF16", "BF16", "floats", 16, 32, 64, bf16},
	}
	pairFormats = []format{{"BF16Pairs", "BF16", "pairs", 16, 32, 32, bf16Pairs}}
	wordFormats = []format{
		{"Q8_0", "Q8_0", "words", 32, 34, 64, q8_0},
		{"Q4_0", "Q4_0", "words", 32, 18, 64, q4_0},
		{"MXFP4", "MXFP4", "words", 32, 17, 64, mxfp4},
		{"Q4_K", "Q4_K", "summedWords", 256, 144, 2 * summedBytes, q4_K},
		{"Q5_K", "Q5_K", "summedWords", 256, 176, 2 * summedBytes, q5_K},
		{"Q6_K", "Q6_K", "words", 256, 210, 512, q6_K},
	}
)

// summedBytes is the size of 128 words of input, followed by the sum of each 32 as a float.
const summedBytes = 256 + 16

// floatStep takes 32 bytes of each row, of which each 16 give so many vectors.
func (p *product) floatStep(parts int, multiply func(sum, a, b value), widen func(raw value, part int) value) func() {
	p.together = p.vectors
	return func() {
		raw, w := make([]value, p.vectors), make([]value, p.vectors)
		for i := range 2 * parts {
			for v := range raw {
				if i%parts == 0 {
					raw[v] = p.read(v, 16*i/parts)
				}
				w[v] = widen(raw[v], i%parts)
			}
			p.each(16*i, multiply, w...)
		}
	}
}

func asRead(raw value, _ int) value { return raw }

func f32(p *product) func()       { return p.floatStep(1, p.addProduct, asRead) }
func f16(p *product) func()       { return p.floatStep(2, p.addProduct, p.halves) }
func bf16Pairs(p *product) func() { return p.floatStep(1, p.machine.(*x86).addPairs, asRead) }

func bf16(p *product) func() {
	var orders [2][]byte
	for i := range byte(8) {
		orders[i/4] = append(orders[i/4], none, none, 2*i, 2*i+1)
	}
	parts := []value{p.constant(orders[0]...), p.constant(orders[1]...)}
	return p.floatStep(2, p.addProduct, func(raw value, part int) value { return p.apply(lookup, raw, parts[part]) })
}

// signed returns the signed bytes of each vector as two vectors of words.
func (p *product) signed(codes ...value) (w []value) {
	for _, v := range codes {
		w = append(w, p.shift(signedWordsRight, p.shift(wordsLeft, v, 8), 8), p.shift(signedWordsRight, v, 8))
	}
	return w
}

// unsigned is signed for unsigned bytes. low has the low byte of each word set.
func (p *product) unsigned(codes, low value) []value {
	return []value{p.apply(and, codes, low), p.shift(wordsRight, codes, 8)}
}

// bits moves each byte right, or left if by is negative, and keeps those of its bits that are in a mask.
func (p *product) bits(v value, by int, mask value) value {
	if by > 0 {
		v = p.shift(wordsRight, v, by)
	} else if by < 0 {
		v = p.shift(wordsLeft, v, -by)
	}
	return p.apply(and, v, mask)
}

// picker returns the constant that looks up four bytes, each as the given byte of an int.
func (p *product) picker(first, place byte) value {
	var order []byte
	for i := range byte(4) {
		order = append(order, none, none, none, none)
		order[4*i+place] = first + i
	}
	return p.constant(order...)
}

func q8_0(p *product) func() {
	return func() { p.group(0, p.spreadHalf(p.read(0, 0), 0), p.signed(p.read(0, 2), p.read(0, 18))...) }
}

func q4_0(p *product) func() {
	nibble, eight := p.constant(words(15)...), p.constant(words(8)...)
	return func() {
		codes := p.read(0, 2)
		w := []value{p.bits(codes, 0, nibble), p.bits(codes, 8, nibble), p.bits(codes, 4, nibble), p.shift(wordsRight, codes, 12)}
		for _, v := range w {
			p.update(subWords, v, eight)
		}
		p.group(0, p.spreadHalf(p.read(0, 0), 0), w...)
	}
}

func mxfp4(p *product) func() {
	doubled := p.constant(0, 1, 2, 3, 4, 6, 8, 12, 0, 256-1, 256-2, 256-3, 256-4, 256-6, 256-8, 256-12)
	nibbles, first := p.constant(15), p.constant(0, none, none, none)
	one, minusOne := p.constant(ints(1)...), p.constant(ints(-1)...)
	return func() {
		// Half of 2^(exponent-127) is subnormal for the exponents 0 and 1, where the second form is the larger.
		exponent := p.apply(lookup, p.read(0, 0), first)
		scale := p.apply(maxInts, p.shift(intsLeft, p.apply(addInts, exponent, minusOne), 23), p.shift(intsLeft, p.apply(addInts, exponent, one), 21))
		codes := p.read(0, 1)
		p.group(0, scale, p.signed(p.apply(lookup, doubled, p.bits(codes, 0, nibbles)), p.apply(lookup, doubled, p.bits(codes, 4, nibbles)))...)
	}
}

// groupScales is for the first 16 bytes of Q4_K and Q5_K. Its result subtracts the minima from the sums, and returns
// the scales of the first four groups and of the last four, times a factor for each.
func (p *product) groupScales(factors ...float32) func() [2]value {
	a, b, c := p.picker(4, 0), p.picker(8, 0), p.picker(12, 0)
	six, four, two := p.constant(ints(63)...), p.constant(ints(15)...), p.constant(ints(0x30)...)
	factor, negative := p.constant(floats(factors...)...), p.constant(floats(-1)...)
	return func() (scales [2]value) {
		head := p.read(0, 0)
		rest := p.apply(lookup, head, c)
		unpack := func(picker value, word int, factor value, use func(half int, v value)) {
			d, own := p.apply(mul, p.spreadHalf(head, word), factor), p.apply(lookup, head, picker)
			use(0, p.apply(mul, p.apply(toFloats, p.bits(own, 0, six)), d))
			use(1, p.apply(mul, p.apply(toFloats, p.apply(or, p.bits(rest, 4*word, four), p.bits(own, 2, two))), d))
		}
		unpack(b, 1, negative, func(half int, minima value) { p.each(half*summedBytes+256, p.addProduct, minima) })
		unpack(a, 0, factor, func(half int, v value) { scales[half] = p.keep(v) })
		return scales
	}
}

// summedGroup multiplies the g-th 32 weights of a block of Q4_K or Q5_K.
func (p *product) summedGroup(g int, scales [2]value, w []value) {
	p.group(g/4*summedBytes+g%4*64, p.spread(scales[g/4], g%4), w...)
}

// q4_K leaves the high nibbles where they are, at 16 times their value.
func q4_K(p *product) func() {
	readScales := p.groupScales(1, 1.0/16)
	nibbles := []value{p.constant(words(0x0f)...), p.constant(words(0xf0)...)}
	return func() {
		scales := readScales()
		for pair := range 4 {
			a, b := p.read(0, 16+32*pair), p.read(0, 32+32*pair)
			for i, mask := range nibbles {
				p.summedGroup(2*pair+i, scales, []value{p.bits(a, 0, mask), p.bits(a, 8, mask), p.bits(b, 0, mask), p.bits(b, 8, mask)})
			}
		}
	}
}

func q5_K(p *product) func() {
	readScales := p.groupScales(1)
	nibbles, fifth, low := p.constant(15), p.constant(16), p.constant(words(0xff)...)
	return func() {
		scales, fifths := readScales(), []value{p.keep(p.read(0, 16)), p.keep(p.read(0, 32))}
		for pair := range 4 {
			codes := []value{p.read(0, 48+32*pair), p.read(0, 64+32*pair)}
			for g := 2 * pair; g < 2*pair+2; g++ {
				var w []value
				for i := range codes {
					w = append(w, p.unsigned(p.apply(or, p.bits(codes[i], g%2*4, nibbles), p.bits(fifths[i], g-4, fifth)), low)...)
				}
				p.summedGroup(g, scales, w)
			}
		}
	}
}

// q6_K reads each signed scale as the top byte of an int, at 2^24 times its value.
func q6_K(p *product) func() {
	pickers := []value{p.picker(0, 3), p.picker(4, 3), p.picker(8, 3), p.picker(12, 3)}
	nibbles, top, low := p.constant(15), p.constant(0x30), p.constant(words(0xff)...)
	middle, factor := p.constant(words(32)...), p.constant(floats(0x1p-24)...)
	return func() {
		var scales []value
		d, packed := p.apply(mul, p.spreadHalf(p.read(0, 194), 7), factor), p.read(0, 192)
		for _, picker := range pickers {
			scales = append(scales, p.keep(p.apply(mul, p.apply(toFloats, p.apply(lookup, packed, picker)), d)))
		}
		for run := range 4 { // 16 bytes of high bits serve four groups
			high := p.read(0, 128+16*run)
			for quarter := range 2 {
				codes := p.read(0, run/2*64+quarter*32+run%2*16)
				for ; quarter < 4; quarter += 2 {
					w := p.unsigned(p.apply(or, p.bits(codes, quarter/2*4, nibbles), p.bits(high, 2*quarter-4, top)), low)
					g := run/2*8 + 2*quarter + run%2
					p.group(32*g, p.spread(scales[g/4], g%4), p.apply(subWords, w[0], middle), p.apply(subWords, w[1], middle))
				}
			}
		}
	}
}
