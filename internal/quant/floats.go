package quant

import "math"

// The formats whose codes are small floating-point numbers.

// LargestE4M3 is the largest value of an FP8 E4M3 code.
const LargestE4M3 = 448

// doubledE2M1 holds twice the values of FP4, and its formats halve their scales, as ggml does.
var doubledE2M1 = [16]float32{0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}

// An exponent with bias 127, 16 bytes of nibbles.
func decodeMXFP4(w []float32, b []byte) { nibbles(w, b[1:], halfE8M0(b[0]), &doubledE2M1) }

func halfE8M0(exponent byte) float32 {
	if exponent < 2 {
		return math.Float32frombits(1 << (21 + exponent))
	}
	return math.Float32frombits(uint32(exponent-1) << 23)
}

func setScaleMXFP4(b []byte, next func() float32) { b[0] = exponentOf(next()) }

// exponentOf returns ⌊log₂|v|⌋ + 127, or 0 for less than that.
func exponentOf(v float32) byte { return byte(math.Float32bits(v) >> 23) }

// Four unsigned E4M3 scales, in which NaN's code means 0, and 4×8 bytes of nibbles.
func decodeNVFP4(w []float32, b []byte) {
	for g, code := range b[:4] {
		var scale float32
		if code != 0x7f {
			scale = magnitudeE4M3(code) / 2
		}
		nibbles(w[16*g:], b[4+8*g:][:8], scale, &doubledE2M1)
	}
}

func setScalesNVFP4(b []byte, next func() float32) {
	for g := range 4 {
		b[g] = nearestE4M3(next()) & 0x7f
	}
}

// magnitudeE4M3 ignores the sign bit, and knows no NaN.
func magnitudeE4M3(code byte) float32 {
	if code &= 0x7f; code < 8 {
		return float32(code) / 512
	}
	return math.Float32frombits((uint32(code) + (127-7)<<3) << 20)
}

var valuesE4M3 = func() (values [256]float32) {
	for code := range values {
		values[code] = signOf[code>>7] * magnitudeE4M3(byte(code))
	}
	values[0x7f], values[0xff] = float32(math.NaN()), float32(math.NaN())
	return values
}()

func decodeE4M3(dst []float32, src []byte) {
	for j, code := range src[:len(dst)] {
		dst[j] = valuesE4M3[code]
	}
}

func encodeE4M3(dst []byte, src []float32) {
	for j, v := range src {
		dst[j] = nearestE4M3(v)
	}
}

// nearestE4M3 rounds ties to the even code.
func nearestE4M3(v float32) byte {
	sign, size := byte(math.Float32bits(v)>>31<<7), min(abs(v), LargestE4M3)
	if size < 1.0/64 {
		return sign | byte(math.RoundToEven(float64(size)*512))
	}
	bits := math.Float32bits(size)
	return sign | byte((bits+1<<19-1+bits>>20&1)>>20-(127-7)<<3)
}
