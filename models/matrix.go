package models

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/models/tensorfile"
)

// cut is the place of a matrix in stored weights: its row i is output first + i·step of one expert.
type cut struct {
	expert, first, step, rows int
	major                     orientation
}

// whole returns the cut that is all of an expert's output-major matrix.
func whole(expert, rows int) cut { return cut{expert, 0, 1, rows, outputMajor} }

// sizes returns the outputs and inputs of the matrices of a stack that lies as the cut expects.
func (c cut) sizes(shape []int) (outputs, inputs int) {
	outputs, inputs = shape[len(shape)-2], shape[len(shape)-1]
	if c.major == inputMajor {
		return inputs, outputs
	}
	return outputs, inputs
}

// window returns the cut's place in a stack whose matrices have so many outputs and inputs.
func (c cut) window(outputs, inputs int) window {
	output, input := inputs, 1
	if c.major == inputMajor {
		output, input = 1, outputs
	}
	return window{c.expert*outputs*inputs + c.first*output, c.rows, inputs, c.step * output, input}
}

// matrix cuts a projection from weights whose shape has been checked.
func (b *Block) matrix(s stored, c cut) (m experts.Matrix) {
	if b.err != nil || slices.Contains(s.Shape, 0) {
		return m
	}
	if s.major != eitherMajor && s.major != c.major {
		b.fail(fmt.Errorf("tensor %q is packed along its outputs, not its inputs", s.Name))
		return m
	}
	outputs, inputs := c.sizes(s.Shape)
	switch {
	case isFloat(s.typ):
		m.Weights = b.floatWeights(s, c, outputs, inputs)
	case s.groupScales.Name != "":
		m.Weights = b.joined(s, c, outputs, inputs)
	default:
		m.Weights = b.buffer(s.array, s.typ, c.window(outputs, inputs))
	}
	if s.scales.Name != "" {
		m.Scales, m.Block = b.grid(s, s.scales, c)
	}
	if s.offsets.Name != "" {
		m.Offsets, _ = b.grid(s, s.offsets, c)
	}
	m.Columns = s.columns
	return m
}

// blockOf returns the block of weights that each of the scales or offsets covers, going by their shape, and whether
// one value serves a whole stack.
func (b *Block) blockOf(s stored, values array, c cut) (block [2]int, forAll bool) {
	outputs, inputs := c.sizes(s.Shape)
	blocks := s.blocks
	if i := slices.Index(blocks, perTensor); i >= 0 && c.rows < outputs && c.step == 1 {
		blocks = slices.Insert(slices.Clone(blocks), i+1, [2]int{c.rows, 0}) // one scale for gate, and one for up
	}
	var wanted [][]int
	for _, block := range blocks {
		want := append(slices.Clone(s.Shape[:len(s.Shape)-2]), blockCount(outputs, block[0]), blockCount(inputs, block[1]))
		if c.major == inputMajor {
			slices.Reverse(want[len(want)-2:])
		}
		switch {
		case block == perTensor && len(squeeze(values.Shape)) == 0:
			return block, true
		case slices.Equal(values.Shape, want), len(values.Shape) != len(want) && slices.Equal(squeeze(values.Shape), squeeze(want)):
			if blockCount(inputs, block[1]) > 1 && block[1]%32 != 0 {
				b.fail(unsupportedf("tensor %q has a value for every %d inputs, and only multiples of 32 are supported", values.Name, block[1]))
			}
			return block, false
		}
		wanted = append(wanted, want)
	}
	b.fail(fmt.Errorf("tensor %q has shape %v, want one of %v beside %q", values.Name, values.Shape, slices.CompactFunc(wanted, slices.Equal), s.Name))
	return perTensor, false
}

// grid returns a cut's share of the scales or offsets, and the block of weights that each covers. It is a view if the
// cut starts on a block. Otherwise it is a copy, in blocks of fewer rows if need be.
func (b *Block) grid(s stored, values array, c cut) (experts.Buffer, [2]int) {
	block, forAll := b.blockOf(s, values, c)
	if b.err != nil {
		return experts.Buffer{}, block
	}
	if forAll {
		c.expert = 0
	}
	typ, _ := experts.ParseType(values.DType)
	outputs, inputs := c.sizes(s.Shape)
	rows, cols := blockCount(outputs, block[0]), blockCount(inputs, block[1])
	from := cut{c.expert, 0, 1, rows, c.major}.window(rows, cols)
	tall := block[0]
	switch {
	case tall == 0:
		return b.buffer(values, typ, from), block
	case c.step == 1 && c.first%tall == 0:
		from.start, from.rows = from.start+c.first/tall*from.rowStep, blockCount(c.rows, tall)
		return b.buffer(values, typ, from), block
	case c.step == 1:
		block[0] = gcd(tall, c.first)
	default:
		block[0] = tall / c.step
		if tall%c.step != 0 {
			block[0] = 1
		}
	}
	rows, pitch := blockCount(c.rows, block[0]), typ.Bytes(cols)
	sources, from := values.sourcesOf(from)
	return b.copied(typ, rows, cols, func(data []byte, in []tensorfile.Tensor) {
		all := make([]byte, from.rows*pitch)
		values.extract(all, in, typ, from)
		for i := range rows {
			copy(data[i*pitch:], all[(c.first+i*block[0]*c.step)/tall*pitch:][:pitch])
		}
	}, sources...), block
}

// blockCount returns how many blocks cover n weights. A block of 0 is the whole axis.
func blockCount(n, block int) int { return (n-1)/cmp.Or(block, n) + 1 }

func gcd(a, b int) int {
	for b != 0 {
		a, b = b, a%b
	}
	return a
}
