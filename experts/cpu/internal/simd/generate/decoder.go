package main

import (
	"fmt"
	"slices"

	"github.com/mmcloughlin/avo/reg"
)

// blockFormat describes a quantized type. Its one function decodes a block, and serves every instruction set, both in the
// product with a single token and in the unpacking for several.
type blockFormat struct {
	name           string // of the experts.Type
	weights, bytes int    // of a block
	// group is how many weights share a float scale and are summed as integers. Its product with the largest
	// word that the type yields must not pass 2^18, or a sum could overflow.
	group  int
	decode func(d *decoder)

	// offsets, unless 0, is how many weights share an offset: 16 or 32.
	offsets int
	// entry, unless 0, is the bytes of an entry of the type's table, and book is the Go expression that makes the table.
	entry int
	book  string
	// beside says that the scales stand beside the weights, and floats that the type yields floats instead of words.
	beside, floats bool
	// small says that its codes are from -64 to 64, so that AVX2 can multiply them as bytes: see bytes.go. If it also
	// has a scale for each 16 weights, it is zipped.
	small, zipped bool
}

func (f blockFormat) withSmallCodes() blockFormat {
	f.small = true
	return f
}

func (f blockFormat) withZippedCodes() blockFormat {
	f.small, f.zipped = true, true
	return f
}

func (f blockFormat) withExponents() blockFormat {
	f.entry, f.book = 4, "exponentScales()"
	return f
}

func (f blockFormat) withOffsets(weights int) blockFormat {
	f.offsets = weights
	return f
}

// withBook gives the type its codebook, whose values are multiplied by a scale.
func (f blockFormat) withBook(entry, scale int) blockFormat {
	f.entry, f.book = entry, fmt.Sprintf("codebook(experts.%s, %d)", f.name, scale)
	return f
}

func (f blockFormat) withScalesBeside() blockFormat {
	f.beside = true
	return f
}

func (f blockFormat) asFloats() blockFormat {
	f.floats = true
	return f
}

// vectorsOf returns how many vectors so many decoded weights fill.
func vectorsOf(weights int, floats bool) int {
	if floats {
		return weights / 4
	}
	return weights / 8
}

// sink takes what a decoder yields, in the order of the row.
type sink interface {
	// weights takes the next vector of words or floats.
	weights(w value)
	// endGroup takes the scale of the group that is now complete.
	endGroup(scale value)
	// offsets takes the next four offsets, as floats.
	offsets(v value)
}

// decoder is what a format's function works with. Each lane has a block of another row.
type decoder struct {
	machine
	format          blockFormat
	block, outside  rows // outside has the scale that stands beside the block, and then its offset
	start           int  // the bytes from where block points to the block
	book            reg.Register
	out             sink
	bytes           byteSink // the same sink, if it takes bytes
	pending         []sixteen
	signedScales    map[scaleHalf]value
	ahead           prefetcher
	scale           value // of the group that is being yielded, in all four floats; the format sets it
	vectors, blocks int   // the vectors so far, and the blocks in a vector
}

// read returns 16 bytes of the block. They must all be its own.
func (d *decoder) read(offset int) value { return d.block.load(0, d.start+offset) }

// read32 returns 32 bytes of the block, each of which belongs to the weight at its own place among some 32.
func (d *decoder) read32(offset int) [2]value {
	a, b := d.read(offset), d.read(offset+16)
	if d.zips() {
		return [2]value{d.apply(zipLowHalves, a, b), d.apply(zipHighHalves, a, b)}
	}
	return [2]value{a, b}
}

// half returns the value of an F16 of the block, in all four floats.
func (d *decoder) half(offset int) value {
	start := min(offset, d.format.bytes-4)
	return d.block.loadHalf(d.start+start, (offset-start)/2)
}

// beside returns the scale (0) or the offset (1) that stands beside the block, in all four floats.
func (d *decoder) beside(i int) value { return d.outside.loadFloat(4 * i) }

// yield passes on the next weights.
func (d *decoder) yield(w ...value) {
	for _, v := range w {
		d.out.weights(v)
		d.yielded(1)
	}
}

// yielded counts vectors of weights that the sink has taken.
func (d *decoder) yielded(vectors int) {
	d.ahead.cover((vectors*d.format.bytes*d.blocks-1)/vectorsOf(d.format.weights, d.format.floats) + 1)
	if d.vectors += vectors; d.vectors%vectorsOf(d.format.group, d.format.floats) == 0 {
		d.out.endGroup(d.scale)
	}
}

// signed yields 16 weights for each vector of bytes, which include the decoder's bias.
func (d *decoder) signed(codes ...value) { d.widened(codes, true) }

// unsigned is signed for bytes that have no sign and no bias.
func (d *decoder) unsigned(codes ...value) { d.widened(codes, false) }

func (d *decoder) widened(codes []value, signed bool) {
	for _, v := range codes {
		if d.bytes != nil {
			d.yieldBytes(sixteen{codes: v})
		} else {
			d.yield(d.widen(v, signed)...)
		}
	}
}

// scaled returns what yields 16 weights: a vector of bytes, times the i-th byte of scales. Signed codes include the decoder's bias.
func (d *decoder) scaled(scales value, i int, kind signs) func(codes value) {
	if d.bytes != nil {
		return func(codes value) { d.yieldBytes(sixteen{codes: codes, scales: scales, scale: i, kind: kind}) }
	}
	times := d.multiplier(scales, i, kind)
	return func(codes value) { d.yield(times(codes)...) }
}

// scaledWithSigns is scaled for magnitudes, which are the g-th 16 of the block. signOf gives the byte of signs for each eight weights.
func (d *decoder) scaledWithSigns(scales value, i int) func(magnitudes value, g int, signs value, signOf func(eight int) int) {
	yield := d.scaled(scales, i, unsignedScale)
	return func(magnitudes value, g int, signs value, signOf func(int) int) {
		signs = d.pick(signs, func(i int) int { return signOf(d.eight(g, i/8)) })
		if d.bytes != nil {
			d.yieldBytes(sixteen{codes: magnitudes, signs: signs, scales: scales, scale: i, kind: unsignedScale})
		} else {
			yield(d.negate(magnitudes, signs))
		}
	}
}

// offset gives a block of 32 weights its offset.
func (d *decoder) offset(v value) { d.out.offsets(d.apply(and, v, d.constant(ints(-1, 0, 0, 0)...))) }

// minima subtracts from the weights of each group a factor times the group's byte of v. Those are its bytes from first on.
func (d *decoder) minima(v value, first int, factor value) {
	factor = d.apply(mul, factor, d.constant(floats(-1)...))
	for ; first < 16; first += 4 {
		four := d.pick(v, func(i int) int { return only(i%4 == 0, first+i/4) })
		d.out.offsets(d.apply(mul, d.apply(toFloats, four), factor))
	}
}

// pick returns a vector whose byte i is byte from(i) of v, or 0 for none.
func (d *decoder) pick(v value, from func(i int) int) value {
	var order []byte
	for i := range 16 {
		order = append(order, byte(from(i)))
	}
	return d.apply(lookup, v, d.constant(order...))
}

// only returns a byte's place if a condition holds, and otherwise none.
func only(condition bool, place int) int {
	if condition {
		return place
	}
	return none
}

// bits moves each byte right, or left if by is negative, and keeps those of its bits that are in a mask.
func (d *decoder) bits(v value, by int, mask byte) value {
	if by > 0 {
		v = d.shift(wordsRight, v, by)
	} else if by < 0 {
		v = d.shift(wordsLeft, v, -by)
	}
	return d.apply(and, v, d.constant(mask))
}

// nibble returns the low (0) or the high (1) nibble of each byte.
func (d *decoder) nibble(v value, i int) value { return d.bits(v, 4*i, 15) }

// plus adds a number to each byte.
func (d *decoder) plus(v value, n int8) value { return d.apply(addBytes, v, d.constant(byte(n))) }

// level replaces each byte, which is under 16, by that entry of a table.
func (d *decoder) level(v value, table [16]int8) value {
	var pattern []byte
	for _, entry := range table {
		pattern = append(pattern, byte(entry))
	}
	return d.apply(lookup, d.constant(pattern...), v)
}

// fields returns eight words, of which word i is the field of v that has so many bits and starts at bit start(i).
// A field lies within two bytes.
func (d *decoder) fields(v value, width int, start func(i int) int) value {
	var lifts []byte
	for i := range 8 {
		lifts = append(lifts, words(1<<(16-start(i)%8-width))...)
	}
	v = d.pick(v, func(i int) int {
		if bit := start(i / 2); i%2 == 0 || bit%8+width > 8 {
			return bit/8 + i%2
		}
		return none
	})
	if width == 8 && slices.Equal(lifts, slices.Repeat(words(1<<8), 8)) { // whole bytes
		return v
	}
	return d.shift(wordsRight, d.apply(mulWords, v, d.constant(lifts...)), 16-width)
}

// every gives fields that start at a bit and are a stride apart.
func every(first, stride int) func(int) int { return func(i int) int { return first + i*stride } }

// joined returns the words of low, with those of high above their first so many bits.
func (d *decoder) joined(low value, width int, high value) value {
	return d.apply(or, low, d.shift(wordsLeft, high, width))
}

// odd returns 2v+1 for each word.
func (d *decoder) odd(v value) value {
	return d.apply(or, d.apply(addBytes, v, v), d.constant(words(1)...))
}

// signedBy negates those of 16 bytes whose bits are set in two given bytes of signs.
func (d *decoder) signedBy(codes, signs value, first, second int) value {
	return d.negate(codes, d.pick(signs, func(i int) int { return [...]int{first, second}[i/8] }))
}

// entries returns what gives the g-th 16 weights of the block from the codebook. indices gives the i-th eight entries as words.
// They are all worked out first, since a machine may pass them through memory, which takes time.
func (d *decoder) entries(indices func(i int) value) func(g int) value {
	var gathers []func([]int) value
	each := d.format.entry / 2 // vectors that eight entries fill
	for i := range d.format.weights / 16 / each {
		gathers = append(gathers, d.gather(d.book, indices(i), d.format.entry))
	}
	return func(g int) value {
		places := d.entryNumbers(g)
		for i := range places {
			places[i] %= 8
		}
		return gathers[g/each](places)
	}
}

// entryNumbers returns which of the block's entries make its g-th 16 weights.
func (d *decoder) entryNumbers(g int) (numbers []int) {
	for at := 0; at < 16; at += d.format.entry {
		numbers = append(numbers, (8*d.eight(g, at/8)+at%8)/d.format.entry)
	}
	return numbers
}

// entriesOfBytes is entries for indices that are the block's bytes from an offset on. AVX2 reads them where they lie.
func (d *decoder) entriesOfBytes(offset int) func(g int) value {
	if r, ok := d.block.(x86Rows); ok && r.lanes == 2 {
		return func(g int) value { return r.gatherByBytes(d.book, d.start+offset, d.entryNumbers(g), d.format.entry) }
	}
	return d.entries(func(i int) value { return lowBytes(d, offset, i) })
}
