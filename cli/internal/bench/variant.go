package bench

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/router"
)

// Variant is a change to a layer that leaves its experts' weights as they are. The zero value is none.
type Variant struct {
	// Skew is the deviation of a bias on the experts' logits. Those of a random layer have a deviation of 1.
	Skew           float64
	BatchInvariant bool
	NoShared       bool
}

// Parts returns each of v's changes on its own.
func (v Variant) Parts() []Variant {
	parts := []Variant{{Skew: v.Skew}, {BatchInvariant: v.BatchInvariant}, {NoShared: v.NoShared}}
	return slices.DeleteFunc(parts, func(part Variant) bool { return part == Variant{} })
}

// name is empty for no change.
func (v Variant) name() string {
	var names []string
	if v.Skew != 0 {
		names = append(names, fmt.Sprint("skew=", v.Skew))
	}
	if v.BatchInvariant {
		names = append(names, "batch-invariant")
	}
	if v.NoShared {
		names = append(names, "no-shared")
	}
	return strings.Join(names, "+")
}

func (v Variant) apply(spec experts.Spec) experts.Spec {
	spec.BatchInvariant = v.BatchInvariant
	if v.NoShared {
		spec.Shared, spec.SharedGate, spec.SharedNorm, spec.WeightedShared = nil, nil, nil, nil
	}
	if v.Skew != 0 {
		spec.Routers = slices.Clone(spec.Routers)
		for i, r := range spec.Routers {
			spec.Routers[i].LogitBias = skewedBias(r, v.Skew)
		}
	}
	return spec
}

// skewedBias adds the quantiles of a normal distribution to a router's logit bias. They are dealt out by the golden
// ratio, so that every run of ids, such as the identity experts, gets its share of the favourites.
func skewedBias(r router.Router, deviation float64) []float32 {
	order := make([]int, r.Experts)
	for id := range order {
		order[id] = id
	}
	place := func(id int) float64 { return math.Mod(float64(id)*math.Phi, 1) }
	slices.SortFunc(order, func(a, b int) int { return cmp.Compare(place(a), place(b)) })
	bias := make([]float32, r.Experts)
	copy(bias, r.LogitBias)
	for rank, id := range order {
		bias[id] += float32(deviation * math.Sqrt2 * math.Erfinv(float64(2*rank+1)/float64(r.Experts)-1))
	}
	return bias
}

// Vary makes later measurements those of a variant of the subject. Weights that the device borrows stay in place.
func (b *Bench) Vary(v Variant) error {
	l, ok := b.op.(*layerOperation)
	switch {
	case v == b.Variant:
		return nil
	case !ok:
		return errLayerOption
	}
	b.Variant, b.copies = v, nil
	if err := errors.Join(b.freeWeights(&l.loaded), l.begin()); err != nil {
		return err
	}
	return b.loadCopies(1)
}
