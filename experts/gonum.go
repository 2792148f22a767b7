package experts

import (
	"fmt"

	"gonum.org/v1/gonum/blas/blas32"
	"gonum.org/v1/gonum/mat"
)

// WrapGeneral returns an F32 host buffer that shares the memory of m.
func WrapGeneral(m blas32.General) (Buffer, error) {
	b, err := dense(F32, []int{m.Rows, m.Cols})
	if err != nil {
		return Buffer{}, err
	}
	b.memory = borrowed(bytesOf(m.Data))
	if b.Len() == 0 {
		return b, nil
	}
	if m.Stride < m.Cols || len(m.Data) < m.Cols || m.Rows-1 > (len(m.Data)-m.Cols)/m.Stride {
		return Buffer{}, fmt.Errorf("a %d×%d matrix with stride %d does not fit its %d values", m.Rows, m.Cols, m.Stride, len(m.Data))
	}
	b.stride[0] = m.Stride
	return b, nil
}

// EncodeMatrix returns a new host buffer that holds m, rounded to a floating-point type.
func EncodeMatrix(t Type, m mat.Matrix) (Buffer, error) {
	if m == nil {
		return Buffer{}, fmt.Errorf("the matrix is nil")
	}
	rows, cols := m.Dims()
	values := make([]float32, rows*cols)
	for i := range values {
		values[i] = float32(m.At(i/cols, i%cols))
	}
	return Encode(t, values, rows, cols)
}

// Dense returns a copy of a floating-point host buffer, with a row for each run of its last axis.
func (b Buffer) Dense() (*mat.Dense, error) {
	values, err := b.Float32s()
	if err != nil {
		return nil, err
	}
	if len(values) == 0 {
		return &mat.Dense{}, nil
	}
	wide := make([]float64, len(values))
	for i, v := range values {
		wide[i] = float64(v)
	}
	cols := b.shape[b.rank-1]
	return mat.NewDense(len(wide)/cols, cols, wide), nil
}
