package quant

// The K formats: 256 weights in groups of 16 or 32, each with a small integer scale under the block's F16 scale.

// 16 pairs of 4-bit scale and minimum, 64 bytes of 2-bit codes, scale, scale of the minima.
func decodeQ2K(w []float32, b []byte) {
	for g, pair := range b[:16] {
		scale, minimum := f16(b[80:])*float32(pair&15), f16(b[82:])*float32(pair>>4)
		for j := 16 * g; j < 16*g+16; j++ {
			w[j] = scale*float32(twoBits(b[16:], j)) - minimum
		}
	}
}

// 256 third bits, 64 bytes of 2-bit codes, the low 4 and then the high 2 bits of 16 scales, scale.
func decodeQ3K(w []float32, b []byte) {
	for g := range 16 {
		low, high := b[96+g%8]>>(g/8*4)&15, b[104+g%4]>>(g/4*2)&3
		scale := f16(b[108:]) * float32(int(low|high<<4)-32)
		for j := 16 * g; j < 16*g+16; j++ {
			w[j] = scale * float32(twoBits(b[32:], j)+oneBit(b, j)<<2-4)
		}
	}
}

// oneBit returns bit j of 256, where 32 bytes hold eight runs of 32 bits.
func oneBit(b []byte, j int) int { return int(b[j&31]) >> (j >> 5 & 7) & 1 }

// Scale, scale of the minima, 8 pairs of 6-bit scale and minimum, 128 bytes of nibbles.
func decodeQ4K(w []float32, b []byte) {
	for g := range 8 {
		scale, minimum := groupOf(b, g)
		w, shift := w[32*g:][:32], g&1*4
		for j, q := range b[16+g/2*32:][:32] {
			w[j] = scale*unsigned4[q>>shift&15] - minimum
		}
	}
}

// As Q4_K, with 256 fifth bits before the nibbles.
func decodeQ5K(w []float32, b []byte) {
	for g := range 8 {
		scale, minimum := groupOf(b, g)
		for j, q := range b[48+g/2*32:][:32] {
			w[32*g+j] = scale*float32(int(q>>(g&1*4)&15)+oneBit(b[16:], 32*g+j)<<4) - minimum
		}
	}
}

// groupOf returns the scale and the minimum of a group of Q4_K or Q5_K. The first four groups have the low 6 bits
// of a byte for each. The others have a nibble, and the 2 bits that the first four leave.
func groupOf(b []byte, g int) (scale, minimum float32) {
	packed := b[4+g%4:]
	s, m := packed[0]&63, packed[4]&63
	if g >= 4 {
		s, m = packed[8]&15|packed[0]>>6<<4, packed[8]>>4|packed[4]>>6<<4
	}
	return f16(b) * float32(s), f16(b[2:]) * float32(m)
}

// 128 bytes of nibbles, 64 bytes of high 2 bits, 16 signed scales, scale.
func decodeQ6K(w []float32, b []byte) {
	for g, s := range b[192:208] {
		scale := f16(b[208:]) * float32(int8(s))
		for j := 16 * g; j < 16*g+16; j++ {
			low := int(b[j>>7<<6|j&63]) >> (j >> 4 & 4) & 15
			w[j] = scale * float32(low+twoBits(b[128:], j)<<4-32)
		}
	}
}
