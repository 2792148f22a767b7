package models

import (
	"bytes"
	"fmt"
	"math"
	"slices"

	"github.com/moe/moe/models/tensorfile"
)

// readGPTQ reads qweight, [inputs·bits/32, outputs], qzeros, [groups, outputs·bits/32], scales, [groups, outputs], and
// g_idx, the group of each input. The codes are transposed on first use.
func (b *Block) readGPTQ(s *stored, stem string) {
	words := s.Tensor
	scales, zeros := b.readTransposedGroups(words, stem)
	if b.err != nil {
		return
	}
	groups, outputs, bits := scales.Shape[0], scales.Shape[1], b.quantization.bits
	if b.quantization.perModule && outputs%32 == 0 {
		bits = rowLength(zeros.Shape) * 32 / outputs
	}
	if !slices.Contains([]int{2, 3, 4, 8}, bits) {
		b.fail(unsupportedf("tensor %q is GPTQ in %d bits, and only 2, 3, 4 and 8 are supported", s.Name, bits))
		return
	}
	inputs := words.Shape[0] * 32 / bits
	b.checkShape(words, words.Shape[0], outputs)
	b.checkShape(zeros, groups, wordsFor(outputs, bits))
	size := b.groupSize(scales, inputs)
	typ, columns := codeType(bits, inputs), b.columnOrder(stem+"g_idx", inputs, size)
	if b.quantization.reordered && groups > 1 && !b.holds(stem+"g_idx") {
		b.tensor(stem + "g_idx") // names it as missing
	}
	s.typ, s.major, s.columns = typ, outputMajor, columns
	s.array = converted(typ, []int{outputs, inputs}, func(dst []byte, output int, in []tensorfile.Tensor) {
		fillCodes(dst, typ, columnOf(in[0], 0, output, bits), columns)
	}, words)
	lowered := b.quantization.layout != "gptq_v2"
	s.setTransposedGroups(size, scales, zeros, func(zeros tensorfile.Tensor, group, output int) byte {
		return gptqZero(rowOf(zeros, group, bits), output, lowered)
	})
	if b.err == nil && bits == 4 && size == int4Group && b.quantization.symmetric && b.allEights(zeros, lowered) {
		s.narrowToInt4()
	}
}

// allEights reports whether every 4-bit zero point is 8. A config's "sym" only promises it.
func (b *Block) allEights(zeros tensorfile.Tensor, lowered bool) (all bool) {
	pair := []byte{0x88}
	if lowered {
		pair[0] = 0x77
	}
	b.fail(zeros.Read(func(data []byte) error {
		all = bytes.Count(data, pair) == len(data)
		return nil
	}))
	return all
}

// gptqZero returns a zero point. GPTQ's first format lowers each by 1. Where they fill a word, it subtracts from the whole
// word at once, so a zero point of 0 borrows from its neighbour, and only adding to the whole word undoes that.
func gptqZero(zeros fields, output int, lowered bool) byte {
	mask := uint32(1)<<zeros.bits - 1
	switch {
	case !lowered:
		return zeros.at(output)
	case 32%zeros.bits != 0:
		return (zeros.at(output) + 1) & byte(mask)
	}
	word := zeros.word(output*zeros.bits/32) + math.MaxUint32/mask
	return byte(word >> (output * zeros.bits % 32) & mask)
}

// readTransposedGroups returns the scales and zero points of GPTQ and AWQ, and checks that they and the codes are matrices.
func (b *Block) readTransposedGroups(words tensorfile.Tensor, stem string) (scales, zeros tensorfile.Tensor) {
	if words.DType != "I32" {
		b.unsupported(words)
	}
	scales, zeros = b.floatArray(stem+"scales").Tensor, b.beside(stem+"qzeros", "I32")
	for _, t := range []tensorfile.Tensor{words, scales, zeros} {
		if len(t.Shape) != 2 || slices.Contains(t.Shape, 0) {
			b.fail(fmt.Errorf("tensor %q has shape %v, want a matrix", t.Name, t.Shape))
		}
	}
	// AutoGPTQ saves a bias of zeros for a projection that has none.
	if name := b.scope.prefix + stem + "bias"; b.holds(stem+"bias") && !b.used[name] {
		bias := b.values(stored{array: b.floatArray(stem + "bias")})
		b.used[name] = !slices.ContainsFunc(bias, func(v float32) bool { return v != 0 })
	}
	return scales, zeros
}

// groupSize returns the number of inputs that share one of the scales, [groups, outputs].
func (b *Block) groupSize(scales tensorfile.Tensor, inputs int) int {
	size, groups := b.quantization.groupSize, scales.Shape[0]
	if size <= 0 {
		size = inputs
	}
	if b.quantization.perModule && blockCount(inputs, size) != groups && inputs%groups == 0 {
		size = inputs / groups
	}
	if blockCount(inputs, size) != groups {
		b.fail(fmt.Errorf("tensor %q has %d groups, but %d inputs with a group_size of %d make %d", scales.Name, groups, inputs, size, blockCount(inputs, size)))
	}
	return size
}
