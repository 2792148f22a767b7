package main

import "math"

// The types whose codes are small floating-point numbers.

// doubledE2M1 holds twice the values of FP4, so its types halve their scales.
var doubledE2M1 = [16]int8{0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}

func mxfp4(d *decoder) {
	d.scale = d.block.loadEntry(d.book, d.start)
	levels(d, 1, doubledE2M1)
}

func nvfp4(d *decoder) {
	const e4m3InHalves = 256 // an E4M3 code without its sign, moved up by 7 bits, is the F16 of a 256th of its value
	codes := d.fields(d.block.loadFloat(d.start), 8, every(0, 8))
	// The code of NaN means 0. Every other differs from it in some bit, which carries into the word's sign.
	known := d.shift(signedWordsRight, d.apply(addWords, d.apply(xor, codes, d.constant(words(0x7f)...)), d.constant(words(0x7fff)...)), 15)
	scales := d.halves(d.apply(and, d.shift(wordsLeft, d.bits(codes, 0, 0x7f), 7), known))
	scales = d.apply(mul, d.apply(mul, scales, d.constant(floats(e4m3InHalves/2)...)), d.beside(0))
	for pair := range 2 {
		raw := d.read(4 + 16*pair)
		low, high := d.level(d.nibble(raw, 0), doubledE2M1), d.level(d.nibble(raw, 1), doubledE2M1)
		for i, zip := range []operation{zipLowHalves, zipHighHalves} {
			d.scale = d.spread(scales, 2*pair+i)
			d.signed(d.apply(zip, low, high))
		}
	}
}

// f8e4m3 yields floats, since its values span more bits than a word has. It builds the two bytes of each value's BF16.
// They stand for a 4096th of the value, so that a group's sum cannot overflow before its scale is applied.
func f8e4m3(d *decoder) {
	const shrunk, exponent = 4096, 127 - 7 - 12 // the BF16 exponent of a code whose own is 0, were that code normal
	var high, lowFix, highFix [16]int8
	for nibble := range high {
		high[nibble] = int8(nibble>>3<<7 | (exponent/2 + nibble&7))
	}
	// The subnormal codes and NaN have the numbers 1 to 9 in these tables, which flip the bits that are wrong for them.
	for i := 1; i <= 9; i++ {
		code, want := 8-i, math.Float32bits(float32(8-i)/512/shrunk)>>16
		if i == 9 {
			code, want = 0x7f, 0x7fc0
		}
		wrong := want ^ uint32(exponent<<7+code<<4)
		lowFix[i], highFix[i] = int8(wrong), int8(wrong>>8)
	}
	d.scale = d.apply(mul, d.beside(0), d.constant(floats(shrunk)...))
	for _, codes := range d.read32(0) {
		special := d.apply(lessBytes, d.constant(9), d.bits(d.plus(codes, 1), 0, 0x7f))
		lows := d.apply(xor, d.bits(codes, -4, 0xf0), d.level(special, lowFix))
		highs := d.apply(xor, d.level(d.nibble(codes, 1), high), d.level(special, highFix))
		for _, zip := range []operation{zipLowBytes, zipHighBytes} {
			v := d.apply(zip, lows, highs)
			d.yield(d.apply(zipLowWords, d.constant(0), v), d.apply(zipHighWords, d.constant(0), v))
		}
	}
}
