package parity

import (
	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/accuracy"
)

// OutputLimit returns the error that a kind of device may have on a layer: that of its coarsest weights.
func OutputLimit(kind string, spec experts.Spec) float64 {
	limit := accuracy.LayerLimit(kind, experts.F32)
	for _, m := range matrices(spec) {
		limit = max(limit, accuracy.LayerLimit(kind, m.Weights.Type()))
		if spec.FP8Activations && m.Weights.Type() == experts.F8E4M3 {
			limit = max(limit, accuracy.FP8LayerLimit(kind))
		}
	}
	return limit
}

// matrices lists those of every expert, the shared one included.
func matrices(spec experts.Spec) (all []experts.Matrix) {
	for _, bank := range spec.Banks {
		for _, e := range bank.Experts {
			all = append(all, e.Gate, e.Up, e.Down)
		}
	}
	if e := spec.Shared; e != nil {
		all = append(all, e.Gate, e.Up, e.Down)
	}
	return all
}
