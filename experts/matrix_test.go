package experts

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
)

func blank(t Type, shape ...int) Buffer {
	return must(WrapBytes(t, make([]byte, t.Bytes(must(dense(t, shape)).Len())), shape...))
}

func TestScalesAndOffsetsCoverTheirBlocks(t *testing.T) {
	codes := make([]byte, 3*40)
	for i := range codes {
		codes[i] = byte(i)
	}
	m := Matrix{
		Weights: must(WrapBytes(U8, codes, 3, 40)), Block: [2]int{2, 32},
		Scales:  must(must(Encode(BF16, []float32{9, 1, 2, 9, 3, 4}, 2, 3)).Slice(1, 1, 3)),
		Offsets: must(Encode(F16, []float32{0.5, -1, 0.25, -2}, 2, 2)),
	}
	w := must(m.Float32s())
	assert.Equal(t, []float32{0.5, 31.5, 63, 40.5, 157, 240.25, 474}, []float32{w[0], w[31], w[32], w[40], w[79], w[80], w[119]})

	m.Block, m.Scales, m.Offsets = [2]int{1, 0}, must(Wrap([]float32{1, 2, 3}, 3, 1)), blank(F32, 3, 1)
	w = must(m.Float32s())
	assert.Equal(t, []float32{39, 80, 357}, []float32{w[39], w[40], w[119]})

	m = Matrix{Weights: must(WrapBytes(F8E4M3, []byte{0x38, 0xc0, 0x7e}, 1, 3)), Scales: must(Wrap([]float32{0.5}, 1, 1))}
	assert.Equal(t, []float32{0.5, -1, 224}, must(m.Float32s()))
	m.Scales, m.Block = blank(F32, 1, 1), [2]int{math.MaxInt, math.MaxInt}
	assert.Len(t, must(m.Float32s()), 3)
}

func TestQuantizedViewsAreWholeBlocks(t *testing.T) {
	b := must(Encode(Q8_0, must(counting(2, 3, 96).Float32s()), 2, 3, 96))
	view := must(must(must(b.Index(0, 1)).Slice(0, 1, 3)).Slice(1, 32, 64))
	all := must(b.Float32s())
	want := append(all[416:448:448], all[512:544]...)
	assert.Equal(t, want, must(view.Float32s()))
	assert.Equal(t, want, must(Matrix{Weights: view}.Float32s()))
	_, offset := view.Memory()
	assert.Equal(t, []int{13 * 34, 96, 4 * 34}, []int{offset, view.Stride(0), len(must(view.Bytes()))})
	assert.Equal(t, want, must(must(newRig().stream.Download(view)).Float32s()))
	assert.Empty(t, must(Matrix{Weights: blank(Q4_K, 3, 0)}.Float32s()))

	requireErrors(t, map[string]error{
		"[16, 64) cut the blocks":          second(b.Slice(2, 16, 64)),
		"[0, 33) cut the blocks":           second(b.Slice(2, 0, 33)),
		"48 values are not a whole number": second(b.Reshape(12, 48)),
		"q4_K's blocks of 256":             second(WrapBytes(Q4_K, make([]byte, 144), 2, 128)),
		"u4's blocks of 2":                 U4.Decode(make([]float32, 3), make([]byte, 2)),
		"need 34 bytes, not 33":            Q8_0.Decode(make([]float32, 32), make([]byte, 33)),
	})
}

func TestMatrixErrors(t *testing.T) {
	r, one := newRig(), blank(F32, 1, 1)
	load := func(matrices ...Matrix) error { return second(r.stream.Device().LoadWeights(matrices)) }
	u4, fp8 := blank(U4, 4, 64), blank(F8E4M3, 4, 64)
	decode := must(Matrix{Weights: fp8}.RowDecoder())
	requireErrors(t, map[string]error{
		"u4[4 64] need Scales and Offsets":            load(Matrix{Weights: u4, Scales: one}),
		"f8_e4m3[4 64] take no Offsets":               load(Matrix{Weights: fp8, Scales: one, Offsets: one}),
		"q4_0[4 64] take no Scales":                   load(Matrix{Weights: blank(Q4_0, 4, 64), Scales: one}),
		"bf16[4 64] take no Scales":                   load(Matrix{Weights: blank(BF16, 4, 64), Scales: one}),
		"take one scale, not f32[4 1]":                load(Matrix{Weights: blank(NVFP4, 4, 64), Scales: blank(F32, 4, 1), Block: [2]int{1, 0}}),
		"[1 32], but no Scales":                       load(Matrix{Weights: fp8, Block: [2]int{1, 32}}),
		"the Block [1 16]":                            load(Matrix{Weights: fp8, Scales: blank(F32, 4, 4), Block: [2]int{1, 16}}),
		"the Block [-1 0]":                            load(Matrix{Weights: fp8, Scales: one, Block: [2]int{-1, 0}}),
		"want the shape [2 2]":                        load(Matrix{Weights: fp8, Scales: one, Block: [2]int{3, 32}}),
		"Offsets are f32[1]":                          load(Matrix{Weights: u4, Scales: one, Offsets: blank(F32, 1)}),
		"Scales are i32[1 1], want float":             load(Matrix{Weights: fp8, Scales: blank(I32, 1, 1)}),
		"values in host memory":                       load(Matrix{Weights: fp8, Scales: r.floats(1, 1)}),
		"expert 1: it has no scales":                  load(Matrix{Weights: fp8, Scales: one}, Matrix{Weights: fp8}),
		"expert 1: it has scales for blocks of [4 0]": load(Matrix{Weights: fp8, Scales: one}, Matrix{Weights: fp8, Scales: one, Block: [2]int{4, 0}}),
		"use Stream.Download":                         second(Matrix{Weights: r.floats(1, 1)}.Float32s()),
		"no row 4 of 64 values":                       decode(make([]float32, 64), 4),
		"no row 0 of 63 values":                       decode(make([]float32, 63), 0),
		"want a floating-point type":                  r.stream.Activate(r.floats(1, 1, 32), Gated{Gate: must(r.stream.Device().Alloc(Q8_0, 1, 1, 32))}),
	})
}
