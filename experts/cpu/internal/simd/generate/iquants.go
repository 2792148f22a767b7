package main

// The IQ types, whose codes name entries of a codebook. As in the K types, a word includes its group's integer scale.

// halfTimes returns an F16 of the block, times a power of two.
func halfTimes(d *decoder, offset int, factor float32) value {
	return d.apply(mul, d.half(offset), d.constant(floats(factor)...))
}

// lowBytes returns as words the i-th eight of the bytes that start at an offset of the block.
func lowBytes(d *decoder, offset, i int) value {
	return d.fields(d.read(offset+i/2*16), 8, every(i%2*64, 8))
}

// nudges returns -1 for each word that is 1, and 1 for each that is 0, with the bias.
func nudges(d *decoder, down value) value { return d.level(down, [16]int8{d.bias() + 1, d.bias() - 1}) }

// The codebook of IQ1 is multiplied by 8, so that the nudge of an eighth is 1.
func iq1_s(d *decoder) {
	groups := d.read(34)
	entries := d.entries(func(i int) value {
		return d.joined(lowBytes(d, 2, i), 8, d.fields(groups, 3, func(j int) int { return 32*i + j/4*16 + j%4*3 }))
	})
	d.scale = halfTimes(d, 0, 0.125)
	scales, nudge := d.odd(d.fields(groups, 3, every(12, 16))), nudges(d, d.shift(wordsRight, groups, 15))
	for g := range 8 {
		yield, by := d.scaled(scales, 2*g, unsignedScale), d.pick(nudge, every(2*g, 0))
		yield(d.apply(addBytes, entries(2*g), by))
		yield(d.apply(addBytes, entries(2*g+1), by))
	}
}

func iq1_m(d *decoder) {
	highs, tail := d.read(32), d.read(40)
	entries := d.entries(func(i int) value { return d.joined(lowBytes(d, 0, i), 8, d.fields(highs, 3, every(32*i, 4))) })
	low, high := d.pick(tail, func(i int) int { return 9 + i%2*4 }), d.pick(tail, func(i int) int { return 11 + i%2*4 })
	d.scale = d.apply(mul, d.halves(d.apply(or, d.nibble(low, 1), d.bits(high, 0, 0xf0))), d.constant(floats(0.125)...))
	for half := range 2 {
		scales := d.odd(d.fields(tail, 3, func(g int) int { return 64 + 32*half + g/4*16 + g%4*3 }))
		for quarter := 2 * half; quarter < 2*half+2; quarter++ {
			nudge := nudges(d, d.fields(highs, 1, every(32*quarter+3, 4)))
			for g := 4 * quarter; g < 4*quarter+4; g++ {
				by := d.pick(nudge, func(i int) int { return d.eight(g, i/8) % 8 * 2 })
				d.scaled(scales, g%8*2, unsignedScale)(d.apply(addBytes, entries(g), by))
			}
		}
	}
}

// The signs of eight weights are a byte, or the low byte of a word.
func inBytes(eight int) int { return eight % 16 }
func inWords(eight int) int { return eight % 8 * 2 }

// evenSigns completes the seven bits of each word so that an even number are set.
func evenSigns(d *decoder, seven value) value {
	const x = -128
	parity := d.level(d.nibble(d.apply(xor, seven, d.shift(wordsRight, seven, 4)), 0), [16]int8{0, x, x, 0, x, 0, 0, x, x, 0, 0, x, 0, x, x, 0})
	return d.apply(or, seven, parity)
}

func iq2_xxs(d *decoder) {
	entries := d.entries(func(i int) value { return d.fields(d.read(2+16*i), 8, func(j int) int { return j/4*64 + j%4*8 }) })
	d.scale = halfTimes(d, 0, 0.125)
	for quarter := range 4 {
		raw := d.read(2 + 16*quarter)
		signs := evenSigns(d, d.fields(raw, 7, func(i int) int { return i/4*64 + 32 + i%4*7 }))
		scales := d.odd(d.shift(wordsRight, raw, 12))
		for g := range 2 {
			yield := d.scaledWithSigns(scales, 8*g+6)
			for i := 4*quarter + 2*g; i < 4*quarter+2*g+2; i++ {
				yield(entries(i), i, signs, inWords)
			}
		}
	}
}

func iq2_xs(d *decoder) {
	entries := d.entries(func(i int) value { return d.apply(and, d.read(2+16*i), d.constant(words(511)...)) })
	d.scale = halfTimes(d, 0, 0.125)
	for half := range 2 {
		scales := d.odd(d.fields(d.read(58), 4, every(64+32*half, 4)))
		for quarter := 2 * half; quarter < 2*half+2; quarter++ {
			signs := evenSigns(d, d.shift(wordsRight, d.read(2+16*quarter), 9))
			for g := 4 * quarter; g < 4*quarter+4; g++ {
				d.scaledWithSigns(scales, g%8*2)(entries(g), g, signs, inWords)
			}
		}
	}
}

func iq2_s(d *decoder) {
	tail := d.read(66)
	entries := d.entries(func(i int) value { return d.joined(lowBytes(d, 2, i), 8, d.fields(tail, 2, every(16*i, 2))) })
	d.scale = halfTimes(d, 0, 0.125)
	for half := range 2 {
		scales, signs := d.odd(d.fields(tail, 4, every(64+32*half, 4))), d.read(34+16*half)
		for g := range 8 {
			d.scaledWithSigns(scales, 2*g)(entries(8*half+g), g, signs, inBytes)
		}
	}
}

func iq3_xxs(d *decoder) {
	entries := d.entriesOfBytes(2)
	d.scale = halfTimes(d, 0, 0.25)
	for half := range 2 {
		groups := d.read(66 + 16*half)
		scales := d.odd(d.shift(wordsRight, groups, 12))
		for quarter := range 2 {
			signs := evenSigns(d, d.fields(groups, 7, func(i int) int { return 64*quarter + i/4*32 + i%4*7 }))
			for g := range 2 {
				yield := d.scaledWithSigns(scales, 8*quarter+4*g+2)
				for i := 2 * g; i < 2*g+2; i++ {
					yield(entries(8*half+4*quarter+i), i, signs, inWords)
				}
			}
		}
	}
}

func iq3_s(d *decoder) {
	highs := d.read(66)
	entries := d.entries(func(i int) value { return d.joined(lowBytes(d, 2, i), 8, d.fields(highs, 1, every(8*i, 1))) })
	d.scale = d.half(0)
	scales := d.odd(d.fields(d.read(94), 4, every(96, 4)))
	for half := range 2 {
		signs := d.read(74 + 16*half)
		for g := range 4 {
			yield := d.scaledWithSigns(scales, 8*half+2*g)
			for i := 2 * g; i < 2*g+2; i++ {
				yield(entries(8*half+i), i, signs, inBytes)
			}
		}
	}
}

var levelsIQ4 = [16]int8{-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}

func iq4_nl(d *decoder) {
	d.scale = d.half(0)
	levels(d, 2, levelsIQ4)
}

// levels yields the 32 entries of a table that the low and then the high nibbles of 16 bytes name.
func levels(d *decoder, offset int, table [16]int8) {
	codes := d.read(offset)
	for i := range table {
		table[i] += d.bias()
	}
	for i := range 2 {
		d.signed(d.level(d.nibble(codes, i), table))
	}
}

// Both a level and a group's scale are signed, which makes their product slow on x86. So each group has a float scale.
func iq4_xs(d *decoder) {
	whole, head := d.half(0), d.read(0)
	codes := d.joined(d.fields(head, 4, every(32, 4)), 4, d.fields(head, 2, every(16, 2)))
	for half, zip := range []operation{zipLowWords, zipHighWords} {
		scales := d.apply(addInts, d.apply(zip, codes, d.constant(0)), d.constant(ints(-32)...))
		scales = d.apply(mul, d.apply(toFloats, scales), whole)
		for g := range 4 {
			d.scale = d.spread(scales, g)
			levels(d, 8+64*half+16*g, levelsIQ4)
		}
	}
}
