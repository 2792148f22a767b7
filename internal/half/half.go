// Package half converts between float32 and the two 16-bit formats, in little-endian bytes.
// Narrowing rounds to nearest, ties to even, as the GPU does.
package half

import (
	"encoding/binary"
	"math"
	"sync"

	"github.com/x448/float16"
)

// DecodeBF16 fills dst from the first 2·len(dst) bytes of src.
func DecodeBF16(dst []float32, src []byte) {
	for i := range dst {
		dst[i] = math.Float32frombits(uint32(binary.LittleEndian.Uint16(src[2*i:])) << 16)
	}
}

// EncodeBF16 writes src to the first 2·len(src) bytes of dst.
func EncodeBF16(dst []byte, src []float32) {
	for i, v := range src {
		bits := math.Float32bits(v)
		if math.IsNaN(float64(v)) {
			bits |= 1 << 22 // rounding could carry a NaN into infinity or zero
		} else {
			bits += 0x7fff + bits>>16&1
		}
		binary.LittleEndian.PutUint16(dst[2*i:], uint16(bits>>16))
	}
}

// DecodeF16 fills dst from the first 2·len(dst) bytes of src.
func DecodeF16(dst []float32, src []byte) {
	values := f16Values()
	for i := range dst {
		dst[i] = values[binary.LittleEndian.Uint16(src[2*i:])]
	}
}

// f16Values spares each weight a call and its branches.
var f16Values = sync.OnceValue(func() *[1 << 16]float32 {
	var values [1 << 16]float32
	for bits := range values {
		values[bits] = FromF16(uint16(bits))
	}
	return &values
})

// EncodeF16 writes src to the first 2·len(src) bytes of dst.
func EncodeF16(dst []byte, src []float32) {
	for i, v := range src {
		binary.LittleEndian.PutUint16(dst[2*i:], ToF16(v))
	}
}

// FromF16 returns the value of one F16.
func FromF16(bits uint16) float32 { return float16.Frombits(bits).Float32() }

// ToF16 returns the bits of one F16.
func ToF16(v float32) uint16 { return float16.Fromfloat32(v).Bits() }
