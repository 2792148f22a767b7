// Package matrix converts between gonum's matrices and row-major float32 slices.
package matrix

import (
	"errors"
	"reflect"

	"gonum.org/v1/gonum/mat"
)

// Flatten returns the values of m, rounded to float32, and its dimensions.
func Flatten(m mat.Matrix) (values []float32, rows, cols int, err error) {
	if v := reflect.ValueOf(m); m == nil || v.Kind() == reflect.Pointer && v.IsNil() {
		return nil, 0, 0, errors.New("the matrix is nil")
	}
	rows, cols = m.Dims()
	values = make([]float32, rows*cols)
	for i := range values {
		values[i] = float32(m.At(i/cols, i%cols))
	}
	return values, rows, cols, nil
}

// Dense returns values as rows of the given length. Without values it is gonum's empty matrix.
func Dense(values []float32, cols int) *mat.Dense {
	if len(values) == 0 {
		return &mat.Dense{}
	}
	wide := make([]float64, len(values))
	Widen(wide, values)
	return mat.NewDense(len(wide)/cols, cols, wide)
}

// Widen copies src to the start of dst.
func Widen(dst []float64, src []float32) {
	for i, v := range src {
		dst[i] = float64(v)
	}
}
