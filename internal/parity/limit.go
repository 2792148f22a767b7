package parity

import (
	"slices"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/accuracy"
)

// OutputLimit returns the error that a kind of device may have on a layer: that of its coarsest weights.
func OutputLimit(kind string, spec experts.Spec) float64 {
	var all []experts.Expert
	for _, bank := range spec.Banks {
		all = append(all, bank.Experts[:min(len(bank.Experts), 1)]...)
	}
	if spec.Shared != nil {
		all = append(all, *spec.Shared)
	}
	limits := []float64{accuracy.LayerLimit(kind, experts.F32)}
	for _, e := range all {
		for _, m := range []experts.Matrix{e.Gate, e.Up, e.Down} {
			limits = append(limits, accuracy.LayerLimit(kind, m.Weights.Type()))
		}
	}
	return slices.Max(limits)
}
