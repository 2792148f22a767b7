package models

import (
	"encoding/binary"
	"fmt"
	"math"
	"slices"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/half"
	"github.com/moe/moe/models/tensorfile"
)

// This file has what the schemes of integer codes share. They become U4 or U8, with weight = code·scale + offset,
// unless they are Int4G128 as they stand.

var le = binary.LittleEndian

// fields is a run of codes of up to 8 bits, which fill 32-bit words from the lowest bit up and may straddle two.
// The words need not be neighbours.
type fields struct {
	data       []byte
	step, bits int // step is the number of bytes from one word to the next
}

// rowOf returns the codes that run along a row of a tensor of words.
func rowOf(t tensorfile.Tensor, row, bits int) fields {
	return fields{t.Data[4*row*rowLength(t.Shape):], 4, bits}
}

// columnOf returns the codes that run down a column of a tensor of words, from one of its rows on.
func columnOf(t tensorfile.Tensor, top, column, bits int) fields {
	step := 4 * rowLength(t.Shape)
	return fields{t.Data[top*step+4*column:], step, bits}
}

func (f fields) word(i int) uint32 { return le.Uint32(f.data[i*f.step:]) }

func (f fields) at(i int) byte {
	word, shift := i*f.bits/32, i*f.bits%32
	code := f.word(word) >> shift
	if shift+f.bits > 32 {
		code |= f.word(word+1) << (32 - shift)
	}
	return byte(code) & (1<<f.bits - 1)
}

// unpack fills dst with the first codes, one to a byte.
func (f fields) unpack(dst []byte) {
	var pending uint64 // bits that were read but not used, of which there are so many
	have, next := 0, 0
	for i := range dst {
		if have < f.bits {
			pending, have, next = pending|uint64(f.word(next))<<have, have+32, next+1
		}
		dst[i], pending, have = byte(pending)&(1<<f.bits-1), pending>>f.bits, have-f.bits
	}
}

// wordsFor returns the number of words that so many codes take.
func wordsFor(count, bits int) int { return (count*bits + 31) / 32 }

// codeType returns the narrowest type that holds rows of so many codes.
func codeType(bits, inputs int) experts.Type {
	if bits <= 4 && inputs%2 == 0 {
		return experts.U4
	}
	return experts.U8
}

// fills reports whether rows of codes in whole words are rows of their type as they stand.
func fills(bits, inputs int) bool { return (bits == 4 || bits == 8) && inputs*bits%32 == 0 }

// fillCodes writes a row of U4 or U8, in the order of columns unless that is nil.
func fillCodes(dst []byte, typ experts.Type, codes fields, columns []int32) {
	count := len(dst) * typ.Block()
	if columns == nil && fills(codes.bits, count) {
		for i := range len(dst) / 4 {
			le.PutUint32(dst[4*i:], codes.word(i))
		}
		return
	}
	var room [8192]byte // spares most rows an allocation
	values := slices.Grow(room[:0], count)[:count]
	codes.unpack(values)
	switch {
	case typ == experts.U4 && columns == nil:
		for i := range dst {
			dst[i] = values[2*i] | values[2*i+1]<<4
		}
	case typ == experts.U4:
		for i := range dst {
			dst[i] = values[columns[2*i]] | values[columns[2*i+1]]<<4
		}
	case columns == nil:
		copy(dst, values)
	default:
		for j, input := range columns {
			dst[j] = values[input]
		}
	}
}

// setCodes takes a tensor of words that run along the inputs. Codes of other widths than 4 and 8 are widened on first use.
func (s *stored) setCodes(bits, inputs int) {
	words, typ := s.Tensor, codeType(bits, inputs)
	s.typ, s.major, s.Shape = typ, outputMajor, withAxis(s.Shape, -1, inputs)
	if !fills(bits, inputs) {
		s.array = converted(typ, s.Shape, func(dst []byte, row int, in []tensorfile.Tensor) { fillCodes(dst, typ, rowOf(in[0], row, bits), nil) }, words)
	}
}

// int4Group is the number of inputs that share a scale in Int4G128.
const int4Group = 128

// narrowToInt4 takes 4-bit codes in which 8 stands for zero in every group. If the groups suit it, it makes them
// Int4G128, which needs no offsets.
func (s *stored) narrowToInt4() {
	inputs := rowLength(s.Shape)
	grouped := slices.Contains(s.blocks, [2]int{1, int4Group}) && inputs%int4Group == 0
	if grouped && slices.Equal(s.scales.Shape, withAxis(s.Shape, -1, inputs/int4Group)) {
		s.typ, s.offsets, s.blocks = experts.Int4G128, array{}, [][2]int{{1, int4Group}}
	}
}

// floatAt returns element i of an F32, F16 or BF16 tensor.
func floatAt(t tensorfile.Tensor, i int) float32 {
	switch t.DType {
	case "F16":
		return half.FromF16(le.Uint16(t.Data[2*i:]))
	case "BF16":
		return math.Float32frombits(uint32(le.Uint16(t.Data[2*i:])) << 16)
	}
	return math.Float32frombits(le.Uint32(t.Data[4*i:]))
}

// computed returns the F32 array whose elements a function gives.
func computed(shape []int, value func(row, column int, in []tensorfile.Tensor) float32, sources ...tensorfile.Tensor) array {
	return converted(experts.F32, shape, func(dst []byte, row int, in []tensorfile.Tensor) {
		for j := range len(dst) / 4 {
			le.PutUint32(dst[4*j:], math.Float32bits(value(row, j, in)))
		}
	}, sources...)
}

// setTransposedGroups takes scales that lie as [groups, outputs], and the code that stands for zero in each group.
// With 16-bit scales, code·scale + offset is exactly (code − zero)·scale in float32.
func (s *stored) setTransposedGroups(size int, scales, zeros tensorfile.Tensor, zero func(zeros tensorfile.Tensor, group, output int) byte) {
	groups, outputs := scales.Shape[0], scales.Shape[1]
	typ, _ := experts.ParseType(scales.DType)
	shape, width := []int{outputs, groups}, typ.Bytes(1)
	s.scales = converted(typ, shape, func(dst []byte, output int, in []tensorfile.Tensor) {
		for group := range groups {
			copy(dst[group*width:][:width], in[0].Data[(group*outputs+output)*width:])
		}
	}, scales)
	s.offsets = computed(shape, func(output, group int, in []tensorfile.Tensor) float32 {
		return -float32(zero(in[0], group, output)) * floatAt(in[1], group*outputs+output)
	}, zeros, scales)
	s.blocks = [][2]int{{1, size}}
}

// columnOrder reads the group of each input, which quantizing in the order of the activations scatters. It returns the
// inputs sorted by group, or nil if they already are.
func (b *Block) columnOrder(name string, inputs, size int) []int32 {
	if !b.holds(name) {
		return nil
	}
	groups := b.integers(name, inputs)
	if b.err != nil || slices.Max(groups) == -1 { // compressed-tensors leaves -1 where it did not reorder
		return nil
	}
	order, next := make([]int32, inputs), make([]int, blockCount(inputs, size))
	for input, group := range groups {
		if group < 0 || int(group) >= len(next) || next[group] == min(size, inputs-int(group)*size) {
			b.fail(fmt.Errorf("tensor %q puts input %d in group %d, which does not fit %d groups of %d", b.scope.prefix+name, input, group, len(next), size))
			return nil
		}
		order[int(group)*size+next[group]] = int32(input)
		next[group]++
	}
	if slices.IsSorted(groups) {
		return nil
	}
	return order
}
