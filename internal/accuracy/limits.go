package accuracy

import "github.com/moe/moe/experts"

// MulMatIDLimit returns the limit of a grouped product with weights of type t, on a kind of device.
func MulMatIDLimit(kind string, t experts.Type) float64 { return limitsOf(kind, t).product }

// LayerLimit returns the limit of a whole layer with weights of type t, on a kind of device.
func LayerLimit(kind string, t experts.Type) float64 { return limitsOf(kind, t).layer }

// FP8LayerLimit returns the limit of a layer with F8E4M3 or MXFP4 weights and FP8Activations, which host devices ignore.
func FP8LayerLimit(kind string) float64 {
	if kind == "reference" || kind == "cpu" {
		return LayerLimit(kind, experts.F8E4M3)
	}
	return 8e-2
}

type limits struct{ product, layer float64 }

func limitsOf(kind string, t experts.Type) limits {
	switch {
	case kind == "reference":
		return limits{1e-6, 1e-5}
	case t == experts.F16 || t == experts.BF16:
		return limits{5e-3, 1e-2}
	case t.Quantized():
		return limits{1e-2, 2.5e-2}
	}
	return limits{1e-5, 1e-4}
}

// OutputLimit returns the error that a kind of device may have on a layer: that of its coarsest weights.
func OutputLimit(kind string, spec experts.Spec) float64 {
	limit := LayerLimit(kind, experts.F32)
	for m := range spec.Matrices() {
		limit = max(limit, LayerLimit(kind, m.Weights.Type()))
		if t := m.Weights.Type(); spec.FP8Activations && (t == experts.F8E4M3 || t == experts.MXFP4) {
			limit = max(limit, FP8LayerLimit(kind))
		}
	}
	return limit
}
