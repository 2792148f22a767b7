package dump

import (
	"fmt"

	"github.com/moe/moe/internal/tensorfile"
)

// Run is what went into a layer and what came out. Whatever is absent is nil.
type Run struct {
	Tokens, Hidden, Slots int

	X       []float32 // [T, H]
	Types   []int32   // [T]
	IDs     []int32   // [T, U]
	Weights []float32 // [T, U]
	Output  []float32 // [T, H]
}

// Type returns the type of a token.
func (r *Run) Type(token int) int32 {
	if r.Types == nil {
		return 0
	}
	return r.Types[token]
}

// Input reads "input" and, if it is there, "token_type".
func (f *File) Input(hidden int) (*Run, error) {
	x, shape, err := read(f, tensorfile.Tensor.Float32s, "input", fmt.Sprintf("[tokens %d]", hidden), anySize, hidden)
	if err != nil {
		return nil, err
	}
	r := &Run{Tokens: shape[0], Hidden: hidden, X: x}
	if !f.Has("token_type") {
		return r, nil
	}
	if r.Types, err = f.PerToken("token_type", r.Tokens); err != nil {
		return nil, err
	}
	for t, kind := range r.Types {
		if kind < 0 {
			return nil, fmt.Errorf("%s: token %d has the negative token_type %d", f.path, t, kind)
		}
	}
	return r, nil
}

// PerToken reads an integer tensor with one value for each token.
func (f *File) PerToken(name string, tokens int) ([]int32, error) {
	values, _, err := read(f, tensorfile.Tensor.Int32s, name, fmt.Sprintf("[%d], one value for each token", tokens), tokens)
	return values, err
}

// Routing reads "ids" alone.
func (f *File) Routing() (*Run, error) {
	ids, shape, err := read(f, tensorfile.Tensor.Int32s, "ids", "[tokens slots]", anySize, anySize)
	if err != nil {
		return nil, err
	}
	return &Run{Tokens: shape[0], Slots: shape[1], IDs: ids}, nil
}

// ReadIDs adds "ids" to a run.
func (f *File) ReadIDs(r *Run) error {
	ids, shape, err := read(f, tensorfile.Tensor.Int32s, "ids", fmt.Sprintf("[%d slots]", r.Tokens), r.Tokens, anySize)
	if err != nil {
		return err
	}
	if shape[1] == 0 {
		return fmt.Errorf("%s: tensor \"ids\" has no slots", f.path)
	}
	r.IDs, r.Slots = ids, shape[1]
	return nil
}

// ReadWeights adds "weights" to a run whose Slots are known.
func (f *File) ReadWeights(r *Run) (err error) {
	r.Weights, _, err = read(f, tensorfile.Tensor.Float32s, "weights", fmt.Sprint([]int{r.Tokens, r.Slots}), r.Tokens, r.Slots)
	return err
}

// ReadOutput adds "output" to a run.
func (f *File) ReadOutput(r *Run) (err error) {
	r.Output, _, err = read(f, tensorfile.Tensor.Float32s, "output", fmt.Sprint([]int{r.Tokens, r.Hidden}), r.Tokens, r.Hidden)
	return err
}

// WriteResult saves the output, ids and weights.
func (r *Run) WriteResult(path string) error {
	return tensorfile.Write(path,
		tensorfile.FromFloat32s("output", r.Output, r.Tokens, r.Hidden),
		tensorfile.FromInt32s("ids", r.IDs, r.Tokens, r.Slots),
		tensorfile.FromFloat32s("weights", r.Weights, r.Tokens, r.Slots))
}
