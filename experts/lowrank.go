package experts

import (
	"errors"
	"fmt"

	"gonum.org/v1/gonum/blas"
	"gonum.org/v1/gonum/blas/gonum"
)

// LowRank is an update B·A to a matrix of M rows and K columns, as a LoRA adapter has. A layer computes B·(A·x) beside
// the matrix's own product, so quantized weights stay as they are. A GPU that copies floating-point weights may instead add
// the update into its copy, with a rounding that keeps small updates. Any scale is already part of B.
type LowRank struct {
	A, B Buffer // floating-point, [R, K] and [M, R]
}

// addTo adds the update to the values of its matrix.
func (l *LowRank) addTo(values []float32) error {
	a, aErr := l.A.Float32s()
	b, bErr := l.B.Float32s()
	if err := errors.Join(aErr, bErr); err != nil || len(values) == 0 {
		return err
	}
	rows, rank, cols := l.B.Dim(0), l.A.Dim(0), l.A.Dim(1)
	gonum.Implementation{}.Sgemm(blas.NoTrans, blas.NoTrans, rows, cols, rank, 1, b, rank, a, cols, 1, values, cols)
	return nil
}

// validate holds an update, or its absence, to the shape of its matrix and to the update of the first expert.
func (l *LowRank) validate(like *LowRank, rows, cols int) error {
	switch {
	case (l == nil) != (like == nil):
		return errors.New("only some of the experts have a low-rank update")
	case l == nil:
		return nil
	case !l.A.typ.float() || !l.B.typ.float() || l.A.Dim(0) == 0:
		return fmt.Errorf("the low-rank update is %v times %v, want floating-point matrices of a rank above 0", l.B, l.A)
	}
	rank := like.A.Dim(0)
	return errors.Join(
		within("the low-rank update's A", Matrix{Weights: l.A}.validate(Matrix{Weights: like.A}, rank, cols)),
		within("the low-rank update's B", Matrix{Weights: l.B}.validate(Matrix{Weights: like.B}, rows, rank)))
}
