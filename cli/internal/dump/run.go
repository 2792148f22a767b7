package dump

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/models/tensorfile"
	"github.com/moe/moe/router"
)

// Run is what went into a layer and what came out. Whatever is absent is nil.
type Run struct {
	Tokens, Hidden, Slots int

	X        []float32 // [T, H]
	RouterX  []float32 // [T, H]
	Types    []int32   // [T]
	TokenIDs []int32   // [T]
	IDs      []int32   // [T, U]
	Weights  []float32 // [T, U]
	Output   []float32 // [T, H]
}

// Type returns the type of a token.
func (r *Run) Type(token int) int32 {
	if r.Types == nil {
		return 0
	}
	return r.Types[token]
}

// Input reads what a layer takes: "input", the tokens' types if the file has them, and "router_input" and "input_ids" if
// the layer's routers need them.
func (f *File) Input(spec experts.Spec) (*Run, error) {
	r, err := f.tokens(spec)
	if err != nil {
		return nil, err
	}
	return r, cmp.Or(f.readRouterInput(spec, r), f.readTokenIDs(spec, r))
}

// Replay is Input for a layer that does not choose its experts. It reads "ids" too, and "weights" if the file has them.
func (f *File) Replay(spec experts.Spec) (*Run, error) {
	r, err := f.tokens(spec)
	if err != nil {
		return nil, err
	}
	if err := f.readIDs(r); err != nil {
		return nil, err
	}
	if f.has("weights") {
		return r, f.readWeights(r)
	}
	return r, f.readRouterInput(spec, r)
}

func (f *File) tokens(spec experts.Spec) (*Run, error) {
	if f.captured && !f.has("input") {
		return nil, fmt.Errorf("%s has no hidden states: capture the text again with --hidden-states", f.path)
	}
	x, shape, err := read(f, tensorfile.Tensor.Float32s, "input", fmt.Sprintf("[tokens %d]", spec.Hidden), anySize, spec.Hidden)
	if err != nil {
		return nil, err
	}
	r := &Run{Tokens: shape[0], Hidden: spec.Hidden, X: x}
	r.Types, err = f.types(r.Tokens, len(spec.Routers) > 1)
	return r, err
}

func (f *File) readRows(name string, r *Run) (rows []float32, err error) {
	rows, _, err = read(f, tensorfile.Tensor.Float32s, name, fmt.Sprint([]int{r.Tokens, r.Hidden}), r.Tokens, r.Hidden)
	return rows, err
}

func (f *File) readRouterInput(spec experts.Spec, r *Run) (err error) {
	if !spec.RouterInput {
		return nil
	}
	if r.RouterX, err = f.readRows("router_input", r); err != nil {
		return fmt.Errorf("this layer's router has an input of its own: %w", err)
	}
	return nil
}

func (f *File) readTokenIDs(spec experts.Spec, r *Run) (err error) {
	if Vocabulary(spec.Routers) == 0 {
		return nil
	}
	if r.TokenIDs, err = f.PerToken("input_ids", r.Tokens); err != nil {
		return fmt.Errorf("this layer routes by token id: %w", err)
	}
	return nil
}

// PerToken reads a tensor with one integer for each token.
func (f *File) PerToken(name string, tokens int) ([]int32, error) {
	values, _, err := read(f, Integers, name, fmt.Sprintf("[%d], one value for each token", tokens), tokens)
	return values, err
}

// resultNames are the tensors that come out of a layer.
var resultNames = []string{"ids", "weights", "output"}

// ReadResult adds to a run whichever of "ids", "weights" and "output" the file has, which must be at least one.
func (f *File) ReadResult(r *Run) error {
	if !slices.ContainsFunc(resultNames, f.has) {
		return fmt.Errorf("%s has none of the tensors ids, weights and output (%s)", f.path, f.contents())
	}
	var err error
	if f.has("ids") {
		err = f.readIDs(r)
	}
	if f.has("weights") && err == nil {
		err = f.readWeights(r)
	}
	if f.has("output") && err == nil {
		r.Output, err = f.readRows("output", r)
	}
	return err
}

func (f *File) readIDs(r *Run) (err error) {
	r.IDs, err = readPerSlot(f, Integers, "ids", r)
	return err
}

func (f *File) readWeights(r *Run) (err error) {
	r.Weights, err = readPerSlot(f, tensorfile.Tensor.Float32s, "weights", r)
	return err
}

// readPerSlot reads a [T, U] tensor. The first one sets the run's Slots.
func readPerSlot[T any](f *File, convert func(tensorfile.Tensor) ([]T, error), name string, r *Run) ([]T, error) {
	form := fmt.Sprintf("[%d slots]", r.Tokens)
	if r.Slots > 0 {
		form = fmt.Sprint([]int{r.Tokens, r.Slots})
	}
	values, shape, err := read(f, convert, name, form, r.Tokens, cmp.Or(r.Slots, anySize))
	if err != nil {
		return nil, err
	}
	if r.Slots = shape[1]; r.Slots < 1 || r.Slots > router.MaxTopK {
		return nil, fmt.Errorf("%s: tensor %q has %d slots for each token, want 1 to %d", f.path, name, r.Slots, router.MaxTopK)
	}
	return values, nil
}

// Result returns the output, ids and weights.
func (r *Run) Result() []tensorfile.Tensor {
	return []tensorfile.Tensor{
		tensorfile.FromFloat32s("output", r.Output, r.Tokens, r.Hidden),
		tensorfile.FromInt32s("ids", r.IDs, r.Tokens, r.Slots),
		tensorfile.FromFloat32s("weights", r.Weights, r.Tokens, r.Slots),
	}
}
