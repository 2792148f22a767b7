package experts

import (
	"fmt"

	"gonum.org/v1/gonum/blas/blas32"
	"gonum.org/v1/gonum/mat"

	"github.com/moe/moe/internal/matrix"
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

// EncodeMatrix returns a new host buffer that holds m, rounded or quantized as by [Type.Encode].
func EncodeMatrix(t Type, m mat.Matrix) (Buffer, error) {
	values, rows, cols, err := matrix.Flatten(m)
	if err != nil {
		return Buffer{}, err
	}
	return Encode(t, values, rows, cols)
}

// Dense returns a copy of a floating-point or quantized host buffer, with a row for each run of its last axis.
func (b Buffer) Dense() (*mat.Dense, error) {
	values, err := b.Float32s()
	if err != nil {
		return nil, err
	}
	return matrix.Dense(values, b.shape[b.rank-1]), nil
}
