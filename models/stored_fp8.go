package models

import (
	"encoding/binary"
	"slices"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/models/tensorfile"
)

// mxGroup is the number of inputs that share a scale in the MX formats.
const mxGroup = 32

// scaleName returns the name of the scales of 8-bit or 4-bit floats. In spite of its name, a weight_scale_inv multiplies too.
func (b *Block) scaleName(stem string) string {
	return b.holding(stem+"weight_scale_inv", stem+"weight_scale", stem+"scale_inv", stem+"scale")
}

// readFP8 finds the scales of E4M3 codes. They are floats, or bare exponents as in MXFP8.
func (b *Block) readFP8(s *stored, stem string) {
	s.typ, s.scales = experts.F8E4M3, array{Tensor: b.beside(b.scaleName(stem), "F32", "F16", "BF16", "F8_E8M0", "U8")}
	s.blocks = slices.Concat(b.quantization.blocks, [][2]int{perTensor, perChannel})
	if len(b.quantization.blocks) == 0 {
		s.blocks = append(s.blocks, [2]int{128, 128})
	}
	if isExponents(s.scales.Tensor) {
		s.scales, s.blocks = powersOfTwo(s.scales.Tensor), append(s.blocks, [2]int{1, mxGroup})
	}
}

// isExponents reports whether scales are E8M0, which older files call U8.
func isExponents(t tensorfile.Tensor) bool { return t.DType == "F8_E8M0" || t.DType == "U8" }

// powersOfTwo converts E8M0 scales, which stand for 2^(byte − 127), to BF16. That type holds them all.
func powersOfTwo(t tensorfile.Tensor) array {
	return converted(experts.BF16, t.Shape, func(dst []byte, row int, in []tensorfile.Tensor) {
		count := len(dst) / 2
		for j, exponent := range in[0].Data[row*count:][:count] {
			bits := uint16(exponent) << 7
			if exponent == 0 || exponent == 255 {
				bits |= 1 << 6 // 2^-127 is subnormal, and 255 is NaN
			}
			binary.LittleEndian.PutUint16(dst[2*j:], bits)
		}
	}, t)
}
