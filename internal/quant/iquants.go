package quant

import (
	"math/bits"

	"github.com/moe/moe/internal/half"
)

// The IQ formats, whose codes name the entries of a codebook. Their loops take eight weights at a time.

// Scale, 32 low bytes of entries, and for each 32 weights 16 bits: 4×3 high bits, a 3-bit scale, the nudge's sign.
func decodeIQ1S(w []float32, b []byte) {
	for i, low := range b[2:34] {
		word := int(le.Uint16(b[34+i/4*2:]))
		nudged(w[8*i:], int(low)|word>>(i%4*3)&7<<8, f16(b)*float32(word>>12&7*2+1), word>>15)
	}
}

// 32 low bytes of entries, 32 nibbles of 3 high bits and the nudge's sign, and 4 words of 16 bits:
// four 3-bit scales and a nibble of the F16 scale.
func decodeIQ1M(w []float32, b []byte) {
	var scale uint16
	for n := range 4 {
		scale |= uint16(b[49+2*n]>>4) << (4 * n)
	}
	for i, low := range b[:32] {
		high, s := field(b[32:], 4, i), le.Uint16(b[48+i/8*2:])>>(i/2%4*3)&7
		nudged(w[8*i:], int(low)|high&7<<8, half.FromF16(scale)*float32(2*s+1), high>>3)
	}
}

func setScaleIQ1M(b []byte, next func() float32) {
	scale := half.ToF16(next())
	for n := range 4 {
		b[49+2*n] = b[49+2*n]&15 | byte(scale>>(4*n))<<4
	}
}

// nudged decodes an entry of IQ1, moved up or down by an eighth.
func nudged(w []float32, entry int, scale float32, down int) {
	nudge := 0.125 * signOf[down]
	for j, v := range bookIQ1[8*entry:][:8] {
		w[j] = scale * (float32(int8(v)) + nudge)
	}
}

// Scale, and for each 32 weights 4 entries and 32 bits: 4×7 signs, a 4-bit scale.
func decodeIQ2XXS(w []float32, b []byte) {
	for i := range 32 {
		group := b[2+i/4*8:]
		word := le.Uint32(group[4:])
		signed(w[8*i:], bookIQ2XXS[8*int(group[i%4]):][:8], oddScale(b, int(word>>28))/8, evenSigns(word>>(i%4*7)))
	}
}

// Scale, 32 words of a 9-bit entry and 7 signs, 16 4-bit scales.
func decodeIQ2XS(w []float32, b []byte) {
	for i := range 32 {
		word := uint32(le.Uint16(b[2+2*i:]))
		signed(w[8*i:], bookIQ2XS[8*(word&511):][:8], oddScale(b, field(b[66:], 4, i/2))/8, evenSigns(word>>9))
	}
}

// Scale, 32 low bytes of entries, 256 signs, 32×2 high bits, 16 4-bit scales.
func decodeIQ2S(w []float32, b []byte) {
	for i, low := range b[2:34] {
		entry := int(low) | field(b[66:], 2, i)<<8
		signed(w[8*i:], bookIQ2S[8*entry:][:8], oddScale(b, field(b[74:], 4, i/2))/8, b[34+i])
	}
}

// Scale, 64 entries of four weights, and for each 32 weights 32 bits: 4×7 signs, a 4-bit scale.
func decodeIQ3XXS(w []float32, b []byte) {
	for i, entry := range b[2:66] {
		word := le.Uint32(b[66+i/8*4:])
		signed(w[4*i:], bookIQ3XXS[4*int(entry):][:4], oddScale(b, int(word>>28))/4, evenSigns(word>>(i/2%4*7))>>(i%2*4))
	}
}

// Scale, 64 low bytes of entries of four weights, 64 high bits, 256 signs, 8 4-bit scales.
func decodeIQ3S(w []float32, b []byte) {
	for i, low := range b[2:66] {
		entry := int(low) | field(b[66:], 1, i)<<8
		signed(w[4*i:], bookIQ3S[4*entry:][:4], oddScale(b, field(b[106:], 4, i/8)), byte(field(b[74:], 4, i)))
	}
}

func oddScale(b []byte, s int) float32 { return f16(b) * float32(2*s+1) }

// evenSigns completes the low seven bits so that an even number are set.
func evenSigns(word uint32) byte { return byte(word&127) | byte(bits.OnesCount32(word&127))<<7 }

var signOf = [2]float32{1, -1}

func signed(w []float32, entry []byte, scale float32, signs byte) {
	for j, v := range entry {
		w[j] = scale * float32(v) * signOf[signs>>j&1]
	}
}

var levelsIQ4 = [16]float32{-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}

// Scale, 16 bytes of nibbles.
func decodeIQ4NL(w []float32, b []byte) { nibbles(w, b[2:], f16(b), &levelsIQ4) }

// Scale, the high 2 and then the low 4 bits of 8 scales, 8×16 bytes of nibbles.
func decodeIQ4XS(w []float32, b []byte) {
	for g := range 8 {
		s := field(b[4:], 4, g) | field(b[2:], 2, g)<<4
		nibbles(w[32*g:], b[8+16*g:][:16], f16(b)*float32(s-32), &levelsIQ4)
	}
}
