package cuda

import (
	"slices"
	"strings"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/quant"
)

// format is how tensor cores read a projection. The zero format stands for weights that only the plain
// kernel reads: float32, or borrowed rows that are not aligned.
type format struct {
	typ experts.Type
	// wide is for types whose scales stand beside them: one scale serves wideCols columns, not 32.
	wide bool
	// nibbles is for MXFP4 weights in the packing that the kernels for FP8 activations read.
	nibbles bool
	// fp8 is for a product whose input is rounded to E4M3.
	fp8 bool
}

const maxFormats = 4 * 64

// besideBytes is the size of a packed row's scale, for the types that have it beside their codes and come in a wide form.
var besideBytes = map[experts.Type]int{experts.F8E4M3: plainScaleBytes, experts.U4: affineScaleBytes, experts.U8: affineScaleBytes}

func tensorFormat(t experts.Type, blockCols int) format {
	return format{typ: t, wide: besideBytes[t] > 0 && blockCols%wideCols(t) == 0}
}

// wideCols returns the columns that share a scale in a type's wide form.
func wideCols(t experts.Type) int {
	if t == experts.F8E4M3 {
		return fp8StepCols
	}
	return stepCols
}

// formatOf returns the format that all the matrices share.
func formatOf(matrices []experts.Matrix) format {
	var f format
	for i, m := range matrices {
		w := m.Weights
		t, blockCols := w.Type(), m.Block[1]
		if blockCols >= w.Dim(1) {
			blockCols = 0
		}
		own := tensorFormat(t, blockCols)
		readable := t != experts.F32 && w.Len() > 0 && (t.Quantized() || w.OnHost() || viewOf(w, 0).direct(t, w.Dim(1)))
		if !readable || i > 0 && own.typ != f.typ {
			return format{}
		}
		own.wide = own.wide && (i == 0 || f.wide)
		f = own
	}
	return f
}

func (f format) plain() bool { return f.typ == 0 }

func (f format) packed() bool { return f.typ.Quantized() }

func (f format) index() int { return 4*int(f.typ) + int(2*oneIf(f.fp8)+oneIf(f.wide || f.nibbles)) }

func (f format) module() string {
	switch {
	case f.fp8 && f.nibbles:
		return "fp8_mxfp4"
	case f.fp8:
		return "fp8_e4m3"
	case f.nibbles:
		return "mxfp4_nibbles"
	case f.wide:
		return f.typ.String() + "_wide"
	}
	return strings.ToLower(f.typ.String())
}

// codebook returns the format's grid, if it has one, as kernels/src/formats/indexed.cuh reads it: each value is
// replaced by its rank among the distinct ones, in four bits.
func (f format) codebook() []byte {
	grid := quant.Codebook(f.typ.String())
	var levels []int8
	for _, value := range grid {
		if at, found := slices.BinarySearch(levels, int8(value)); !found {
			levels = slices.Insert(levels, at, int8(value))
		}
	}
	ranks := make([]byte, len(grid)/2)
	for i, value := range grid {
		ranks[i/2] |= byte(slices.Index(levels, int8(value))) << (i % 2 * 4)
	}
	return ranks
}

// takesFP8 reports whether the kernels for FP8 activations can read the format.
func (f format) takesFP8() bool { return f.nibbles || f.wide && f.typ == experts.F8E4M3 }

// scalesInput reports whether the format's input rows have so little range that each needs a scale.
func (f format) scalesInput() bool { return f.fp8 || f.typ == experts.F16 }

// operand is the type of the input rows that the format's kernels read. FP8 rows take the room of BF16 ones.
func (f format) operand() experts.Type {
	if f.typ == experts.F16 {
		return experts.F16
	}
	return experts.BF16
}

// pitch returns the bytes of a padded row, or of a packed tile (kernels/src/formats/packed.cuh).
func (f format) pitch(t experts.Type, cols int) int {
	if !f.packed() {
		return t.Bytes(roundUp(cols, max(8, t.Block())))
	}
	if t == experts.Int4G128 {
		return packedTileRows * ceilDiv(cols, int4Group) * (t.Bytes(int4Group) + plainScaleBytes)
	}
	scaleCols := 32
	if f.wide {
		scaleCols = wideCols(t)
	}
	cols = roundUp(cols, max(t.Block(), stepCols, scaleCols))
	return packedTileRows * (t.Bytes(cols) + besideBytes[t]*cols/scaleCols)
}

// bytes returns the size of a matrix on the device.
func (f format) bytes(t experts.Type, rows, cols int) int {
	if f.packed() {
		rows = ceilDiv(rows, packedTileRows)
	}
	return rows * f.pitch(t, cols)
}
