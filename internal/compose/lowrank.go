package compose

import (
	"fmt"
	"math"
	"math/rand/v2"
	"runtime"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/budget"
)

// mergeUpdates returns a plan in which floating-point host weights have their low-rank updates added in, and their columns in
// the order of the inputs. It is for a device that copies such weights anyway, where both then cost no time and no memory.
func mergeUpdates(plan experts.Plan) (experts.Plan, error) {
	var merging []*experts.Matrix
	bytes := 0
	plan.Groups = slices.Clone(plan.Groups)
	for i := range plan.Groups {
		g := &plan.Groups[i]
		g.Experts = slices.Clone(g.Experts)
		for p, matrices := range g.Projections() {
			if !slices.ContainsFunc(matrices, adapted) || slices.ContainsFunc(matrices, staysApart) {
				continue
			}
			for id, m := range matrices {
				e := &g.Experts[id]
				merging, bytes = append(merging, [...]*experts.Matrix{&e.Gate, &e.Up, &e.Down}[p]), bytes+m.Weights.Type().Bytes(m.Weights.Len())
			}
		}
	}
	if err := budget.Host(bytes); err != nil {
		return plan, fmt.Errorf("adding the low-rank updates to the weights: %w", err)
	}
	var work errgroup.Group
	work.SetLimit(runtime.GOMAXPROCS(0))
	for _, m := range merging {
		work.Go(func() error {
			values, err := m.Float32s()
			if m.LowRank, m.Columns = nil, nil; err == nil {
				dither(values, m.Weights.Type())
				m.Weights, err = experts.Encode(m.Weights.Type(), values, m.Weights.Shape()...)
			}
			return err
		})
	}
	return plan, work.Wait()
}

func adapted(m experts.Matrix) bool { return m.LowRank != nil || m.Columns != nil }

// staysApart reports whether a matrix's weights cannot be rewritten with its update.
func staysApart(m experts.Matrix) bool {
	return m.Weights.Type().Quantized() || !m.Weights.OnHost() || m.LowRank != nil && (!m.LowRank.A.OnHost() || !m.LowRank.B.OnHost())
}

// spareBits is how many low bits of a float32 each 16-bit type lacks.
var spareBits = map[experts.Type]int{experts.BF16: 16, experts.F16: 13}

// dither rounds values to the precision of a type, up or down at random with the odds that keep their mean, and always
// with the same random numbers. Rounding to the nearest would undo an update that is under half a step of each weight,
// although the inputs that the update was trained on add it up to several percent of their products.
func dither(values []float32, t experts.Type) {
	spare, random := uint32(1)<<spareBits[t]-1, rand.NewPCG(0, 0)
	for i, v := range values {
		if math.Abs(float64(v)) < 0x1p15 { // a greater one might round up to infinity
			values[i] = math.Float32frombits((math.Float32bits(v) + uint32(random.Uint64())&spare) &^ spare)
		}
	}
}

// factor returns A or B of an update to weights of the given type, as a matrix to load. Adapters are saved in float32, which is
// slow on a GPU, so there they are rounded to BF16 unless the weights themselves are float32.
func (l *loader) factor(b experts.Buffer, weights experts.Type) experts.Matrix {
	if l.err == nil && !l.device.OnHost() && b.OnHost() && b.Type() == experts.F32 && weights != experts.F32 {
		var values []float32
		if values, l.err = b.Float32s(); l.err == nil {
			b, l.err = experts.Encode(experts.BF16, values, b.Shape()...)
		}
	}
	return experts.Matrix{Weights: b}
}
