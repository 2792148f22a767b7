package models

import (
	"github.com/moe/moe/experts"
	"github.com/moe/moe/models/tensorfile"
)

// awqPlaces is the place in a word of each of its eight outputs.
var awqPlaces = [8]int{0, 4, 1, 5, 2, 6, 3, 7}

// readAWQ reads AutoAWQ's GEMM layout: qweight, [inputs, outputs/8], qzeros, [groups, outputs/8], and scales,
// [groups, outputs]. The codes are transposed on first use.
func (b *Block) readAWQ(s *stored, stem string) {
	const bits = 4
	words := s.Tensor
	scales, zeros := b.readTransposedGroups(words, stem)
	if b.quantization.bits != bits {
		b.fail(unsupportedf("tensor %q is AWQ in %d bits, and only 4 are supported", s.Name, b.quantization.bits))
	}
	if b.err != nil {
		return
	}
	groups, outputs, inputs := scales.Shape[0], scales.Shape[1], words.Shape[0]
	perRow := wordsFor(outputs, bits)
	b.checkShape(words, inputs, perRow)
	b.checkShape(zeros, groups, perRow)
	if inputs%2 != 0 {
		b.unsupported(words)
	}
	// locate returns the byte of a row that holds an output's code, and the code's lowest bit in it.
	pitch, locate := 4*perRow, func(output int) (at int, shift uint8) {
		place := awqPlaces[output%8]
		return 4*(output/8) + place/2, uint8(place % 2 * bits)
	}
	s.typ, s.major = experts.U4, outputMajor
	s.array = converted(s.typ, []int{outputs, inputs}, func(dst []byte, output int, in []tensorfile.Tensor) {
		at, shift := locate(output)
		for i := range dst {
			dst[i] = in[0].Data[at]>>shift&15 | in[0].Data[at+pitch]>>shift<<4
			at += 2 * pitch
		}
	}, words)
	s.setTransposedGroups(b.groupSize(scales, inputs), scales, zeros, func(zeros tensorfile.Tensor, group, output int) byte {
		at, shift := locate(output)
		return zeros.Data[group*pitch+at] >> shift & 15
	})
}
