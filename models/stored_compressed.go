package models

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/models/tensorfile"
)

// integerScheme is the weights' entry of one of compressed-tensors' config_groups, if its type is int.
type integerScheme struct {
	bits       int
	asymmetric bool
}

// readPackedIntegers reads compressed-tensors' pack-quantized format: signed codes, raised by half their range and packed
// along the inputs. The width of a code follows from the shapes, so the config's targets need not be matched.
func (b *Block) readPackedIntegers(s *stored, stem string) {
	shape := b.integers(stem+"weight_shape", len(s.Shape))
	if b.err != nil {
		return
	}
	words, inputs := s.Tensor, int(shape[len(shape)-1])
	i := slices.IndexFunc(b.quantization.integers, func(c integerScheme) bool { return wordsFor(inputs, c.bits) == rowLength(s.Shape) })
	if i < 0 || len(shape) < 2 || int(shape[len(shape)-2]) != s.Shape[len(shape)-2] {
		b.fail(fmt.Errorf("tensor %q has shape %v, which is not the weight_shape %v in any num_bits that config_groups gives integers", s.Name, s.Shape, shape))
		return
	}
	bits := b.quantization.integers[i].bits
	s.setCodes(bits, inputs)
	if b.readIntegerScales(s, stem, bits); b.err != nil || !b.holds(stem+"weight_g_idx") {
		return
	}
	block, _ := b.blockOf(*s, s.scales, whole(0, s.Shape[len(s.Shape)-2]))
	if s.columns = b.columnOrder(stem+"weight_g_idx", inputs, min(cmp.Or(block[1], inputs), inputs)); s.columns != nil {
		typ, columns := s.typ, s.columns
		s.array = converted(typ, s.Shape, func(dst []byte, row int, in []tensorfile.Tensor) {
			fillCodes(dst, typ, rowOf(in[0], row, bits), columns)
		}, words)
	}
}

// readSignedBytes reads compressed-tensors' int-quantized and naive-quantized formats, which have a byte for each code.
func (b *Block) readSignedBytes(s *stored, stem string) {
	codes := s.Tensor
	s.typ, s.array = experts.U8, converted(experts.U8, s.Shape, func(dst []byte, row int, in []tensorfile.Tensor) {
		for j, code := range in[0].Data[row*len(dst):][:len(dst)] {
			dst[j] = code + 128
		}
	}, codes)
	b.readIntegerScales(s, stem, 8)
	if b.holds(stem + "weight_g_idx") {
		b.unsupported(b.tensor(stem + "weight_g_idx"))
	}
}

// readIntegerScales reads the scales, and makes offsets of the zero points, which symmetric weights do not have.
func (b *Block) readIntegerScales(s *stored, stem string, bits int) {
	s.scales, s.blocks = b.floatArray(stem+"weight_scale"), slices.Concat(b.quantization.blocks, [][2]int{perTensor, perChannel})
	scales, middle := s.scales.Tensor, float32(int(1)<<(bits-1))
	groups := rowLength(scales.Shape)
	schemes := b.quantization.integers
	needed := slices.Contains(schemes, integerScheme{bits, true}) && !slices.Contains(schemes, integerScheme{bits, false})
	if !needed && !b.holds(stem+"weight_zero_point") {
		s.offsets = computed(scales.Shape, func(row, j int, in []tensorfile.Tensor) float32 { return -middle * floatAt(in[0], row*groups+j) }, scales)
		if scales.DType == "BF16" { // which holds these offsets exactly, in half the room
			s.offsets = converted(experts.BF16, scales.Shape, func(dst []byte, row int, in []tensorfile.Tensor) {
				for j := range groups {
					le.PutUint16(dst[2*j:], uint16(math.Float32bits(-middle*floatAt(in[0], row*groups+j))>>16))
				}
			}, scales)
		}
		if bits == 4 {
			s.narrowToInt4()
		}
		return
	}
	zeros, want := b.beside(stem+"weight_zero_point", "I32", "I8"), scales.Shape
	zero := func(zeros tensorfile.Tensor, row, j int) float32 {
		return middle + float32(int8(zeros.Data[row*groups+j]))
	}
	if zeros.DType == "I32" { // raised as the codes are, but packed along the outputs
		if len(want) < 2 {
			b.unsupported(zeros)
			return
		}
		outputs := want[len(want)-2]
		want = withAxis(want, -2, wordsFor(outputs, bits))
		zero = func(zeros tensorfile.Tensor, row, j int) float32 {
			return float32(columnOf(zeros, row/outputs*wordsFor(outputs, bits), j, bits).at(row % outputs))
		}
	}
	b.checkShape(zeros, want...)
	s.offsets = computed(scales.Shape, func(row, j int, in []tensorfile.Tensor) float32 {
		return -zero(in[0], row, j) * floatAt(in[1], row*groups+j)
	}, zeros, scales)
}
