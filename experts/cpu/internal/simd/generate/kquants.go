package main

// The K types. A weight's word is its code times its group's small integer scale, so a whole block has one float scale.

// twoBits returns what gives the g-th 16 codes of two bits from 32 bytes. A code stays where it lies in its nibble, so those of
// every other 32 weights are four times too large. The callers multiply the other scales by four too.
func twoBits(d *decoder, offset int) func(g int) value {
	raw := d.read32(offset)
	return func(g int) value {
		if g/2 == 2 {
			raw[g%2] = d.shift(wordsRight, raw[g%2], 4)
		}
		return d.bits(raw[g%2], 0, 3<<(g/2%2*2))
	}
}

func q2_K(d *decoder) {
	d.scale = halfTimes(d, 80, 0.25)
	pairs := d.read(0)
	d.minima(d.nibble(pairs, 1), 0, d.half(82))
	scales := d.apply(mulWords, d.nibble(pairs, 0), d.constant(words(4, 1)...))
	for half := range 2 {
		codes := twoBits(d, 16+32*half)
		for g := range 8 {
			d.scaled(scales, 8*half+g, unsignedCodes)(codes(g))
		}
	}
}

func q3_K(d *decoder) {
	d.scale = halfTimes(d, 108, 0.25)
	var tops [4][16]int8 // by a nibble of third bits: what each of them adds to its code. One that is not set subtracts 4
	for i := range 64 {
		tops[i/16][i%16] = d.bias() - int8(^(i%16)>>(i/16)&1<<(2+i/16%2*2))
	}
	tail, thirds := d.read(94), d.read32(0)
	// The scales have six bits: a nibble of the first eight bytes, and two bits of the last four.
	nibbles := d.pick(tail, func(i int) int { return 2 + i%8 })
	low := d.apply(or, d.apply(and, nibbles, d.constant(byHalves([]byte{15}, []byte{0})...)),
		d.apply(and, d.shift(wordsRight, nibbles, 4), d.constant(byHalves([]byte{0}, []byte{15})...)))
	lifted := d.apply(mulWords, d.pick(tail, func(i int) int { return 10 + i%4 }), d.constant(words(64, 64, 16, 16, 4, 4, 1, 1)...))
	scales := d.apply(mulWords, d.apply(or, low, d.bits(lifted, 2, 0x30)), d.constant(words(4, 1)...))
	scales = d.apply(addBytes, scales, d.constant(256-4*32, 256-4*32, 256-32, 256-32))
	for half := range 2 {
		codes, nibbles := twoBits(d, 32+32*half), [2]value{d.nibble(thirds[0], half), d.nibble(thirds[1], half)}
		for g := range 8 {
			d.scaled(scales, 8*half+g, bothSigned)(d.apply(or, codes(g), d.level(nibbles[g%2], tops[g/2])))
		}
	}
}

// sixBitScales reads the first 16 bytes of Q4_K or Q5_K, yields the minima, and returns the scales as bytes.
func sixBitScales(d *decoder) value {
	d.scale = d.half(0)
	head := d.read(0)
	// Ints 0 and 1 are the scales, and 2 and 3 the minima. The first four of each have six bits of a byte.
	// The others have a nibble, and the two bits that the first four leave.
	own := d.pick(head, func(i int) int { return 4 + i/8*4 + i%4 })
	rest := d.pick(head, func(i int) int { return 12 + i%4 })
	masked := func(v value, by int, masks ...int32) value {
		if by > 0 {
			v = d.shift(wordsRight, v, by)
		}
		return d.apply(and, v, d.constant(ints(masks...)...))
	}
	const six, four, two = 0x3f3f3f3f, 0x0f0f0f0f, 0x30303030
	all := d.apply(or, d.apply(or, masked(own, 0, six, 0, six, 0), masked(own, 2, 0, two, 0, two)),
		d.apply(or, masked(rest, 0, 0, four, 0, 0), masked(rest, 4, 0, 0, 0, four)))
	d.minima(all, 8, d.half(2))
	return all
}

func q4_K(d *decoder) {
	scales := sixBitScales(d)
	for pair := range 4 {
		codes := d.read32(16 + 32*pair)
		for i := range 2 {
			yield := d.scaled(scales, 2*pair+i, unsignedCodes)
			yield(d.nibble(codes[0], i))
			yield(d.nibble(codes[1], i))
		}
	}
}

func q5_K(d *decoder) {
	scales, fifths := sixBitScales(d), d.read32(16)
	for pair := range 4 {
		codes := d.read32(48 + 32*pair)
		for g := 2 * pair; g < 2*pair+2; g++ {
			yield := d.scaled(scales, g, unsignedCodes)
			for i := range codes {
				yield(d.apply(or, d.nibble(codes[i], g%2), d.bits(fifths[i], g-4, 16)))
			}
		}
	}
}

func q6_K(d *decoder) {
	d.scale = d.half(208)
	scales := d.read(192)
	var tops [2][16]int8 // by a nibble: what its low and its high two bits add to a code
	for i := range 32 {
		tops[i/16][i%16] = d.bias() + int8(i%16>>(i/16*2)&3<<4-32)
	}
	for half := range 2 {
		high, first, second := d.read32(128+32*half), d.read32(64*half), d.read32(64*half+32)
		low := append(first[:], second[:]...)
		for i := range 2 {
			nibbles := [2]value{d.nibble(high[0], i), d.nibble(high[1], i)}
			for g := range 4 {
				d.scaled(scales, 8*half+4*i+g, bothSigned)(d.apply(or, d.nibble(low[g], i), d.level(nibbles[g%2], tops[g/2])))
			}
		}
	}
}
