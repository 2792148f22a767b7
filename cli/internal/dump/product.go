package dump

import (
	"errors"
	"fmt"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/mask"
	"github.com/moe/moe/models/tensorfile"
	"github.com/moe/moe/router"
)

// Product is the arguments of one MulMatID, in host memory. The matrices borrow the open file.
type Product struct {
	Matrices   []experts.Matrix
	Input, IDs experts.Buffer
	Skipped    int // the number of ids that are -1
}

// Product reads "weights" [E, M, K], "input" [T, R, K] and "ids" [T, U], and checks the ids.
func (f *File) Product() (*Product, error) {
	matrices, err := f.matrices()
	if err != nil {
		return nil, err
	}
	cols := matrices[0].Weights.Dim(1)
	x, shape, err := read(f, tensorfile.Tensor.Float32s, "input", fmt.Sprintf("[tokens rows %d]", cols), anySize, anySize, cols)
	if err != nil {
		return nil, err
	}
	ids, idsShape, err := read(f, Integers, "ids", fmt.Sprintf("[%d slots]", shape[0]), shape[0], anySize)
	if err != nil {
		return nil, err
	}
	if err := mask.Check(ids, idsShape[1], mask.Range{Hi: int32(len(matrices))}); err != nil {
		return nil, fmt.Errorf("%s: %w", f.path, err)
	}
	p := &Product{Matrices: matrices}
	for _, id := range ids {
		if id == mask.Skip {
			p.Skipped++
		}
	}
	var inputErr, idsErr error
	p.Input, inputErr = experts.Wrap(x, shape...)
	p.IDs, idsErr = experts.Wrap(ids, idsShape...)
	if err := errors.Join(inputErr, idsErr); err != nil {
		return nil, fmt.Errorf("%s: %w", f.path, err)
	}
	return p, nil
}

func (f *File) matrices() ([]experts.Matrix, error) {
	t, err := f.shaped("weights", "[experts outputs inputs]", anySize, anySize, anySize)
	if err != nil {
		return nil, err
	}
	stack, err := weightsOf(t)
	if err != nil {
		return nil, fmt.Errorf("%s: tensor %q: %w", f.path, t.Name, err)
	}
	matrices := make([]experts.Matrix, t.Shape[0])
	for e := range matrices {
		if matrices[e].Weights, err = stack.Index(0, e); err != nil {
			return nil, fmt.Errorf("%s: tensor %q: %w", f.path, t.Name, err)
		}
	}
	return matrices, nil
}

func weightsOf(t tensorfile.Tensor) (experts.Buffer, error) {
	if n := t.Shape[0]; n < 1 || n > router.MaxExperts {
		return experts.Buffer{}, fmt.Errorf("it has %d experts, want 1 to %d", n, router.MaxExperts)
	}
	if t.DType == "F64" {
		values, err := t.Float32s()
		if err != nil {
			return experts.Buffer{}, err
		}
		return experts.Wrap(values, t.Shape...)
	}
	format, err := experts.ParseType(t.DType)
	if err != nil || format == experts.I32 || format == experts.U8 { // U8 needs scales, which a case lacks
		return experts.Buffer{}, fmt.Errorf("%s is not a supported format for weights", t.DType)
	}
	return experts.WrapBytes(format, t.Data, t.Shape...)
}

// WriteProduct saves the result of a MulMatID, an F32 host buffer.
func WriteProduct(path string, output experts.Buffer) error {
	data, err := output.Bytes()
	if err != nil {
		return err
	}
	return tensorfile.Write(path, tensorfile.Tensor{Name: "output", DType: "F32", Shape: output.Shape(), Data: data})
}
