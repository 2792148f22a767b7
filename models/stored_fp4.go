package models

import (
	"fmt"
	"math"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/models/tensorfile"
)

// nvGroup is the number of inputs that share an E4M3 scale in NVFP4.
const nvGroup = 16

// readMXFP4Blocks reads gpt-oss's X_blocks, [E, outputs, inputs/32, 16], and X_scales, [E, outputs, inputs/32].
func (b *Block) readMXFP4Blocks(s *stored, stem string) {
	last := len(s.Shape) - 1
	if last < 2 || s.Shape[last] != mxGroup/2 {
		b.fail(fmt.Errorf("tensor %q has shape %v, want rows of blocks of 16 bytes", s.Name, s.Shape))
		return
	}
	s.Shape = withAxis(s.Shape[:last], -1, s.Shape[last-1]*mxGroup)
	b.groupFP4(s, experts.MXFP4, b.beside(stem+"scales", "U8"))
}

// ollamaMXFP4 is the type of the experts in Ollama's first files of gpt-oss.
const ollamaMXFP4 = "MXFP4_OLLAMA"

// readOllamaMXFP4 reads blocks that differ from ggml's only in that neighbouring codes share a byte.
func (b *Block) readOllamaMXFP4(s *stored, _ string) {
	const size = 1 + mxGroup/2
	blocks := s.Tensor
	s.typ, s.major = experts.MXFP4, outputMajor
	s.array = converted(s.typ, s.Shape, func(dst []byte, row int, in []tensorfile.Tensor) {
		for src := in[0].Data[row*len(dst):]; len(dst) > 0; dst, src = dst[size:], src[size:] {
			dst[0] = src[0]
			splitNibbles(dst[1:size], src[1:size], 0)
		}
	}, blocks)
}

// readFP4 reads two codes to a byte, the first in the low nibble. The type of the scales tells MXFP4 from NVFP4.
// ModelOpt transposes codes and scales after packing them, for the families whose fused tensors are input-major.
func (b *Block) readFP4(s *stored, stem string) {
	scales := b.beside(b.scaleName(stem), "F8_E4M3", "F8_E8M0", "U8")
	inputs := len(s.Shape) - 1
	if inputs == 2 && len(scales.Shape) == 3 && scales.Shape[2] == s.Shape[2] {
		s.major, inputs = inputMajor, 1
	}
	s.Shape = withAxis(s.Shape, inputs, 2*s.Shape[inputs])
	if isExponents(scales) {
		b.groupFP4(s, experts.MXFP4, scales)
		return
	}
	b.groupFP4(s, experts.NVFP4, scales)
	if s.blocks = [][2]int{perTensor}; b.holds(stem + "weight_packed") {
		s.scales = b.reciprocals(b.floatArray(stem + "weight_global_scale").Tensor) // compressed-tensors divides by it
	} else {
		s.scales = b.floatArray(stem + "weight_scale_2")
	}
}

func (b *Block) reciprocals(t tensorfile.Tensor) array {
	values, err := t.Float32s()
	b.fail(err)
	for i, value := range values {
		if values[i] = 1 / value; math.IsInf(float64(values[i]), 0) {
			b.fail(fmt.Errorf("tensor %q holds %v, which cannot divide", t.Name, value))
		}
	}
	return array{Tensor: tensorfile.FromFloat32s(t.Name, values, t.Shape...)}
}

// groupFP4 gives 4-bit floats, whose Shape already counts weights, their type and a byte of scale for each group.
func (b *Block) groupFP4(s *stored, typ experts.Type, scales tensorfile.Tensor) {
	inputs := len(s.Shape) - 2
	if s.major != inputMajor {
		s.major, inputs = outputMajor, len(s.Shape)-1
	}
	s.typ, s.groupScales = typ, scales
	b.checkShape(scales, withAxis(s.Shape, inputs, blockCount(s.Shape[inputs], groupOf(typ)))...)
	if s.Shape[inputs]%typ.Block() != 0 {
		b.fail(unsupportedf("tensor %q has rows of %d weights, and %v is supported only for multiples of %d", s.Name, s.Shape[inputs], typ, typ.Block()))
	}
}

func groupOf(fp4 experts.Type) int {
	if fp4 == experts.NVFP4 {
		return nvGroup
	}
	return mxGroup
}

// joined returns a cut of 4-bit floats in ggml's blocks, which it makes on first use. A block is the scales
// of its groups and then their codes.
func (b *Block) joined(s stored, c cut, outputs, inputs int) experts.Buffer {
	group := groupOf(s.typ)
	groups, size := s.typ.Block()/group, group/2 // in a block; the bytes of a group
	sources := sharesOf(c.expert, product(s.Shape[:len(s.Shape)-2]), s.Tensor, s.groupScales)
	c.expert = 0
	return b.copied(s.typ, c.rows, inputs, func(data []byte, in []tensorfile.Tensor) {
		codes, scales := byteRows(in[0].Data, c.window(outputs, inputs/2)), byteRows(in[1].Data, c.window(outputs, inputs/group))
		pitch := s.typ.Bytes(inputs)
		inBands(c.rows, func(top, rows int) {
			for i := top; i < top+rows; i++ {
				from, scale := codes(i), scales(i)
				if s.typ == experts.MXFP4 {
					joinMXFP4(data[i*pitch:][:pitch], from, scale)
					continue
				}
				for to := data[i*pitch:][:pitch]; len(to) > 0; to = to[groups+groups*size:] {
					for g, value := range scale[:groups] {
						var signs byte
						if value >= 0x80 { // ggml's scale has no sign, so the codes take it
							value, signs = value&0x7f, 0x88
						}
						to[g] = value
						splitNibbles(to[groups+g*size:][:size], from[g*size:][:size], signs)
					}
					from, scale = from[groups*size:], scale[groups:]
				}
			}
		})
	}, sources...)
}

// byteRows returns the way to each row of a window of bytes.
func byteRows(data []byte, w window) func(i int) []byte {
	if w.colStep != 1 {
		dense := make([]byte, w.rows*w.cols)
		gather[byte](dense, data, w)
		data, w = dense, window{0, w.rows, w.cols, w.cols, 1}
	}
	return func(i int) []byte { return data[w.start+i*w.rowStep:][:w.cols] }
}
