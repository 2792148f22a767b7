package main

// The types whose weights are evenly spaced levels under one scale.

func q4_0(d *decoder) {
	d.scale = d.half(0)
	codes := d.read(2)
	for i := range 2 {
		d.signed(d.plus(d.nibble(codes, i), d.bias()-8))
	}
}

func q4_1(d *decoder) {
	d.scale = d.half(0)
	d.offset(d.half(2))
	codes := d.read(4)
	d.unsigned(d.nibble(codes, 0), d.nibble(codes, 1))
}

func q5_0(d *decoder) {
	d.scale = d.half(0)
	fiveBits(d, 2, 16-d.bias())
}

func q5_1(d *decoder) {
	d.scale = d.half(0)
	d.offset(d.half(2))
	fiveBits(d, 4, 0)
}

// fiveBits yields 32 codes, less a zero. A fifth bit adds 8 ± 8.
func fiveBits(d *decoder, offset int, zero int8) {
	fifths, codes := d.read(offset), d.read(offset+4)
	for i := range 2 {
		fifth := d.signedBy(d.constant(256-8), fifths, 2*i, 2*i+1)
		d.signed(d.apply(addBytes, d.plus(d.nibble(codes, i), 8-zero), fifth))
	}
}

func q8_0(d *decoder) {
	d.scale = d.half(0)
	d.signed(d.read(2), d.read(18))
}

func q1_0(d *decoder) {
	d.scale = d.half(0)
	signs := d.read(2)
	for i := range 8 {
		d.signed(d.signedBy(d.constant(256-1), signs, 2*i, 2*i+1))
	}
}

func tq1_0(d *decoder) {
	d.scale = d.half(52)
	triple := func(v value) value { return d.apply(addBytes, d.apply(addBytes, v, v), v) }
	digit := func(fraction value) { // 3·fraction/256, by averages that stay within a byte
		less := d.apply(lessBytes, fraction, d.constant(1))
		d.signed(d.plus(d.bits(d.apply(averageBytes, less, d.apply(averageBytes, less, d.constant(0))), 6, 3), -1))
	}
	for _, offsets := range [][]int{{0, 16}, {32}} {
		var run []value
		for _, offset := range offsets {
			run = append(run, d.read(offset))
		}
		for range 5 {
			for i := range run {
				digit(run[i])
				run[i] = triple(run[i])
			}
		}
	}
	// The last four bytes hold four digits each. A word's product keeps its low byte's in its own low byte.
	tail := d.read(38)
	lifted := func(first int, a, b uint16) value {
		fractions := d.fields(tail, 8, func(i int) int { return 8 * (10 + i%4) })
		v := d.apply(mulWords, fractions, d.constant(append(words(a, a, a, a), words(b, b, b, b)...)...))
		return d.pick(v, func(i int) int { return only(i/8 == first/8, 2*(i-first)) })
	}
	digit(d.apply(or, lifted(0, 1, 3), lifted(8, 9, 27)))
}

func tq2_0(d *decoder) {
	d.scale = d.half(64)
	for half := range 2 {
		codes := d.read32(32 * half)
		for g := range 8 {
			d.signed(d.plus(d.bits(codes[g%2], g/2*2, 3), -1))
		}
	}
}

func u4(d *decoder) {
	d.scale = d.beside(0)
	d.offset(d.beside(1))
	d.unsigned(adjacentNibbles(d)...)
}

func int4(d *decoder) {
	d.scale = d.beside(0)
	for _, codes := range adjacentNibbles(d) {
		d.signed(d.plus(codes, d.bias()-8))
	}
}

// adjacentNibbles returns 32 codes that lie two to a byte, the low nibble first.
func adjacentNibbles(d *decoder) []value {
	codes := d.read(0)
	low, high := d.nibble(codes, 0), d.nibble(codes, 1)
	return []value{d.apply(zipLowBytes, low, high), d.apply(zipHighBytes, low, high)}
}

func u8(d *decoder) {
	d.scale = d.beside(0)
	d.offset(d.beside(1))
	d.unsigned(d.read(0), d.read(16))
}
