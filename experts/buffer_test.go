package experts

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gonum.org/v1/gonum/blas/blas32"
	"gonum.org/v1/gonum/mat"
)

// counting returns a buffer that holds 0, 1, 2 and so on.
func counting(shape ...int) Buffer {
	values := make([]float32, must(dense(F32, shape)).Len())
	for i := range values {
		values[i] = float32(i)
	}
	return must(Wrap(values, shape...))
}

func TestViews(t *testing.T) {
	b := counting(2, 3, 4)
	middle := must(b.Index(1, 1))
	for name, c := range map[string]struct {
		view   Buffer
		shape  []int
		values []float32
	}{
		"index outer":    {must(must(b.Index(0, 1)).Index(0, 2)), []int{4}, []float32{20, 21, 22, 23}},
		"index middle":   {middle, []int{2, 4}, []float32{4, 5, 6, 7, 16, 17, 18, 19}},
		"slice twice":    {must(must(b.Slice(2, 3, 4)).Slice(1, 1, 3)), []int{2, 2, 1}, []float32{7, 11, 19, 23}},
		"empty slice":    {must(b.Slice(0, 2, 2)), []int{0, 3, 4}, []float32{}},
		"reshape dense":  {must(must(must(b.Index(0, 1)).Slice(0, 0, 1)).Reshape(2, 2)), []int{2, 2}, []float32{12, 13, 14, 15}},
		"gain an axis":   {must(must(middle.Slice(1, 0, 2)).Reshape(2, 1, 2)), []int{2, 1, 2}, []float32{4, 5, 16, 17}},
		"strided column": {must(must(middle.Slice(1, 1, 2)).Reshape(2, 1, 1)), []int{2, 1, 1}, []float32{5, 17}},
		"lose an axis":   {must(must(b.Slice(1, 2, 3)).Reshape(2, 4)), []int{2, 4}, []float32{8, 9, 10, 11, 20, 21, 22, 23}},
	} {
		assert.Equal(t, c.shape, c.view.Shape(), name)
		assert.Equal(t, c.values, must(c.view.Float32s()), name)
	}
	_, offset := middle.Memory()
	assert.Equal(t, []int{16, 12, 1, 0, 0}, []int{offset, middle.Stride(0), middle.Stride(1), middle.Stride(2), middle.Dim(-1)})
}

func TestBufferErrors(t *testing.T) {
	b := counting(2, 3)
	requireErrors(t, map[string]error{
		"needs 24 bytes":                 second(Wrap(make([]float32, 5), 2, 3)),
		"takes 24 bytes, not 28":         second(Wrap(make([]int32, 7), 2, 3)),
		"dimensions, not 0":              second(Wrap([]float32{1})),
		"dimensions, not 4":              second(Wrap([]float32{1}, 1, 1, 1, 1)),
		"[-1 -1] has a dimension":        second(Wrap([]float32{1}, -1, -1)),
		"negative or too large":          second(WrapBytes(F32, nil, math.MaxInt32, math.MaxInt32, math.MaxInt32)),
		"unknown type(99)":               second(WrapBytes(99, nil, 0)),
		"needs memory":                   second(NewBuffer(nil, F32, 1)),
		"[1, 3) on axis 0":               second(b.Slice(0, 1, 3)),
		"[2, 1) on axis 1":               second(b.Slice(1, 2, 1)),
		"[0, 0) on axis 2":               second(b.Slice(2, 0, 0)),
		"[-1, 0) on axis 0":              second(b.Index(0, -1)),
		"sliced but not indexed":         second(b.Index(1, 0)),
		"cannot become f32[5]":           second(b.Reshape(5)),
		"view f32[2 2] cannot become":    second(must(b.Slice(1, 0, 2)).Reshape(4)),
		"view f32[2 1] cannot become":    second(must(b.Slice(1, 0, 1)).Reshape(2)),
		"is not i32":                     second(b.Int32s()),
		"does not hold floating-point":   second(zeros(I32, 1).Dense()),
		"use Stream.Download":            second(newRig().floats(1).Float32s()),
		"i32 is not a floating-point":    second(Encode(I32, []float32{1}, 1)),
		"need 4 bytes, not 3":            F16.Decode(make([]float32, 2), make([]byte, 3)),
		"the types are f32, f16, bf16, ": second(ParseType("f8")),
		"matrix is nil":                  second(EncodeMatrix(F32, (*mat.Dense)(nil))),
		"stride 3 does not fit":          second(WrapGeneral(blas32.General{Rows: 2, Cols: 2, Stride: 3, Data: make([]float32, 4)})),
		"stride 0 does not fit":          second(WrapGeneral(blas32.General{Rows: 2, Cols: 2, Data: make([]float32, 4)})),
	})
}

func TestEncodeRounds(t *testing.T) {
	for name, want := range map[string]float64{"F32": 1.00390625, "f16": 1.00390625, "Bf16": 1} {
		b := must(EncodeMatrix(must(ParseType(name)), mat.NewDense(1, 2, []float64{1.00390625, -3}).T()))
		assert.Equal(t, mat.NewDense(2, 1, []float64{want, -3}), must(b.Dense()), name)
	}
}

func TestCopyBetweenViewsWritesOnlyTheView(t *testing.T) {
	s, data := newRig().stream, []float32{-1, -1, -1, -1, -1}
	dst := must(WrapGeneral(blas32.General{Rows: 2, Cols: 2, Stride: 3, Data: data}))
	require.NoError(t, s.Copy(dst, must(counting(2, 4).Slice(1, 1, 3))))
	assert.Equal(t, []float32{1, 2, -1, 5, 6}, data)

	dense := must(s.Download(dst))
	clear(data)
	assert.Equal(t, []float32{1, 2, 5, 6}, must(dense.Float32s()))
}

func TestUploadAndFree(t *testing.T) {
	r, host := newRig(), counting(2, 2)
	b := must(r.stream.Upload(host))
	assert.True(t, r.device.Reaches(b) && !b.OnHost() && !r.device.Reaches(host))
	view := must(b.Index(0, 1))
	require.NoError(t, b.Free())
	require.ErrorIs(t, second(r.stream.Download(view)), ErrClosed)
	assert.Equal(t, 1, r.operations)

	require.NoError(t, host.Free())
	assert.Equal(t, []float32{0, 1, 2, 3}, must(host.Float32s()), "borrowed memory is left alone")
}
