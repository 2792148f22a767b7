package experts

import (
	"context"
	"io"

	"github.com/moe/moe/mask"
	"github.com/moe/moe/router"
)

// Backend is what a kind of device implements; programs use it through [Device] and [Stream].
// Those check every argument first, so a back end sees only buffers that it owns, of the right types and
// shapes, and never an operation whose result is empty. It checks what it alone can read: ids,
// token types and table entries.
//
// Loading a type that a back end does not run is an error that names it, with the cause errors.ErrUnsupported.
//
// A back end is safe for concurrent use. Further abilities are optional interfaces: [Extended], [Fuser], [Decliner], [Normalizer],
// [Permuter] and [Scratcher]. A back end never gets a [Feature] that it has not declared, so it may ignore fields that it does not know.
type Backend interface {
	// Name returns the kind of device, such as "cuda", and the hardware behind it.
	Name() (kind, hardware string)
	// OnHost reports whether the back end computes in host memory, and so takes wrapped slices.
	OnHost() bool
	Alloc(bytes int) (Memory, error)
	// LoadWeights loads one projection of a bank: at least one matrix, all of one shape, type and Block.
	LoadWeights(matrices []Matrix) (io.Closer, error)
	// LoadRouters loads the routers of consecutive pools. It keeps none of their slices.
	LoadRouters(routers []router.Router) (io.Closer, error)
	NewQueue() (Queue, error)
	Close() error
}

// Queue runs operations in order, for one goroutine at a time. Each method does what the [Stream]
// method of the same name describes, and may return before the work is done.
//
// A bad id is treated as -1 and the rest of the operation still runs. The error comes from that call
// or from the next Sync.
type Queue interface {
	// Copy has at least one side outside host memory.
	Copy(dst, src Buffer) error
	Route(routers io.Closer, batch Batch) error
	Mask(dst, ids Buffer, m Mask) error
	MulMatID(dst Buffer, weights io.Closer, b, ids Buffer) error
	Activate(dst Buffer, g Gated) error
	Combine(dst Buffer, sum Sum) error
	Sync() (Report, error)
	Close() error
}

// Extended is a [Backend] whose operations have some of the features.
type Extended interface {
	Runs(Feature) bool
}

// Normalizer is the [Queue] of a back end that runs [Norms].
type Normalizer interface {
	Normalize(dst Buffer, n Normalized) error
}

// Scratcher is a [Queue] that provides the memory of [Stream.Scratch] itself, as one whose work can be captured in a graph must.
type Scratcher interface {
	Scratch(bytes int) (Memory, error)
}

// Fuser is a [Backend] that runs a whole layer in fewer steps than its composed form takes.
type Fuser interface {
	// Fuses reports whether the fused form has a feature. The composed form runs a plan that needs any other.
	Fuses(Feature) bool
	// Fuse loads a valid plan that has no [Steps] but those of [InputNorms] or [Latents].
	// It keeps none of the plan's slices but the weights that it borrows.
	Fuse(plan Plan) (io.Closer, error)
	// Forward runs a fused layer on one of the back end's queues.
	Forward(ctx context.Context, q Queue, layer io.Closer, batch Batch) error
}

// Decliner is a [Fuser] that has some of its features only within limits, such as for certain types of weights.
type Decliner interface {
	// Declines names what it does not fuse in a plan whose features it has, or returns "". The composed form then runs the plan.
	Declines(plan Plan) string
}

// Mask describes the masks that [Stream.Mask] applies, in the order of its fields. All are optional.
type Mask struct {
	// Experts is required: ids must be -1 or below it, and so must the entries of Table.
	Experts  int
	Keep     Buffer      // I32 [T], as [mask.Tokens]
	Table    Buffer      // I32 [Experts], as [mask.Table]
	Capacity int         // as [mask.Capacity]
	Range    *mask.Range // the clamp and sub formula
}

// Gated describes the inputs of [Stream.Activate].
type Gated struct {
	Gate, Up Buffer // [T, U, W]; ungated experts have no Gate
	// Scale, F32 [T, U], multiplies a slot's gate and up before the activation. Optional.
	Scale      Buffer
	Activation Activation
}

// Normalized describes the inputs of [Stream.Normalize].
type Normalized struct {
	Rows Buffer // [T, U, N]
	// Weights is optional, and F32: [N] for all rows, or [E, N] with IDs, I32 [T, U], which pick each row's weights.
	Weights, IDs Buffer
	// Epsilon and WeightsFirst are those of [Norm].
	Epsilon      float32
	WeightsFirst bool
}

// Sum describes the terms that [Stream.Combine] adds up.
type Sum struct {
	Rows    Buffer // [T, R, H]; R divides U, and slot s reads row s mod R
	IDs     Buffer // I32 [T, U]; slots whose id is -1 are not read. Optional: all R slots count
	Weights Buffer // F32 [T, U]. Optional: every weight is 1
	// Accumulate adds the sum to what dst holds.
	Accumulate bool
}

// Report tells what a stream did since it was last synchronised.
type Report struct {
	// Unfilled counts the tokens for which a router found fewer experts than it has slots.
	Unfilled int
	// Path names the code that computed the latest MulMatID or fused layer, such as "cuda/few-tokens".
	// On a device that has a fused form, "+composed" follows if a layer took the composed one.
	Path string
}
