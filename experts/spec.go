package experts

import (
	"fmt"
	"iter"
	"slices"

	"github.com/moe/moe/router"
)

// Spec describes a layer:
//
//	y[t] = shared(x[t]) + Σ_s weight[t][s] · expert[ids[t][s]](x[t])
//
// Ids run from 0. The routers own consecutive runs of them, their pools, and so do the banks;
// both lists cover the same ids.
//
// With every optional step, a token goes this way:
//
//	ids, weights = route(RouterNorm(x))
//	z = InputNorm(Latent.In · x)
//	y = OutputNorm(SharedNorm(shared(x)) + Latent.Out · Σ_s weights[s] · ExpertNorm(expert[ids[s]](z)))
type Spec struct {
	// Hidden is H, the length of a token.
	Hidden int
	// Routers has one router for each token type, all with the same TopK. A token type with no router of its own
	// uses the last router. A layer with none at all takes its slots from each batch, as [Plan] says.
	Routers []router.Router
	Banks   []Bank

	// Shared, if set, is an expert that sees every token, unweighted.
	Shared *Expert
	// SharedGate, [H] or nil, multiplies the shared expert's output by sigmoid(SharedGate·x).
	SharedGate []float32
	// WeightedShared, if set, is experts that see every token, with weights from the router.
	WeightedShared *WeightedShared

	// Activation is that of every expert, and of the shared ones too unless SharedActivation is set.
	Activation       Activation
	SharedActivation *Activation
	// WeightInput applies a slot's weight to its expert's input instead of its output.
	// The routed experts must then have no biases.
	WeightInput bool

	// RouterInput makes the routers read the batch's RouterInput in place of the tokens.
	RouterInput bool
	// Latent, if set, makes the routed experts work in a space of their own size.
	Latent *Latent
	// Each of the norms is optional. ExpertNorm rules out identity experts.
	RouterNorm, InputNorm, ExpertNorm, SharedNorm, OutputNorm *Norm

	// FP8Activations lets a device round activations to FP8 in products with F8E4M3 or MXFP4 weights, which is
	// faster on large batches. The limit of the layer's error is then 8e-2. Host devices ignore it.
	FP8Activations bool
	// BatchInvariant gives a token the same ids and output bits alone and at any place in any batch, on one kind of
	// device and with one release. A GPU gives up its fastest kernels for few tokens, and refuses the composed form.
	// Host devices are invariant without it.
	BatchInvariant bool
}

// Bank is a run of experts with one width, and one type for each projection; or a run of identity experts.
type Bank struct {
	Name    string
	Experts []Expert
	// Identity is the number of experts that return their input, at the cost of no product.
	// A bank has either these or Experts.
	Identity int
}

// Len returns the number of ids that the bank owns.
func (b Bank) Len() int { return len(b.Experts) + b.Identity }

// Expert computes Down(activation(Gate(x), Up(x))). Gate and Up are [W, H], and Down is [H, W].
// An ungated expert has the zero Matrix as its Gate.
type Expert struct{ Gate, Up, Down Matrix }

var projectionNames = [...]string{"gate", "up", "down"}

// HasGate reports whether the expert has a Gate.
func (e Expert) HasGate() bool { return !e.Gate.Weights.IsZero() }

// Width returns W.
func (e Expert) Width() int { return e.Up.Weights.Dim(0) }

// WeightedShared is N shared experts that the layer's one router scores and normalises together with the experts that it
// has chosen. They have no ids, so no mask but Keep drops them, and the layer's slots cannot be replayed.
type WeightedShared struct {
	Experts []Expert
	// RouterWeights, [N, H], is their rows of the router. Logits that a caller supplies end with their N.
	RouterWeights []float32
}

// Latent is the projections into and out of the L values that the routed experts take and give.
type Latent struct {
	In, Out Matrix // [L, H] and [H, L]
}

// Norm is an RMS norm of rows of N values, computed in float32 or wider:
//
//	y = Weights · x / sqrt(mean(x²) + Epsilon)
type Norm struct {
	// Weights is [N], or nil for all ones. That of an ExpertNorm may also be [E, N], with a row for each id.
	Weights []float32
	Epsilon float32 // above 0
	// WeightsFirst multiplies x by Weights before its mean square is taken.
	WeightsFirst bool
}

// Validate reports the first part of the description that contradicts the rest.
func (s Spec) Validate() error {
	_, err := s.Lower()
	return err
}

// Matrices yields the matrices of every expert, the shared ones included, and then the latent projections.
func (s Spec) Matrices() iter.Seq[Matrix] {
	var all []Matrix
	for _, e := range s.experts() {
		all = append(all, e.matrices()...)
	}
	if s.Latent != nil {
		all = append(all, s.Latent.In, s.Latent.Out)
	}
	return slices.Values(all)
}

func (e Expert) matrices() []Matrix {
	if e.HasGate() {
		return []Matrix{e.Gate, e.Up, e.Down}
	}
	return []Matrix{e.Up, e.Down}
}

// experts yields every expert with weights, and its name for messages.
func (s *Spec) experts() iter.Seq2[string, *Expert] {
	return func(yield func(string, *Expert) bool) {
		each := func(name string, run []Expert) bool {
			for id := range run {
				if !yield(fmt.Sprintf("%s: expert %d", name, id), &run[id]) {
					return false
				}
			}
			return true
		}
		for i, bank := range s.Banks {
			if !each(bankName(i, bank.Name), bank.Experts) {
				return
			}
		}
		if (s.WeightedShared == nil || each(weightedSharedName, s.WeightedShared.Experts)) && s.Shared != nil {
			yield(sharedName, s.Shared)
		}
	}
}

// cloneExperts gives s its own copy of each Expert, so that changing one leaves other descriptions alone.
func (s *Spec) cloneExperts() {
	s.Banks = slices.Clone(s.Banks)
	for i := range s.Banks {
		s.Banks[i].Experts = slices.Clone(s.Banks[i].Experts)
	}
	if s.Shared != nil {
		s.Shared = new(*s.Shared)
	}
	if w := s.WeightedShared; w != nil {
		s.WeightedShared = &WeightedShared{Experts: slices.Clone(w.Experts), RouterWeights: w.RouterWeights}
	}
}
