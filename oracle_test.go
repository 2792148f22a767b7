package moe

import (
	"cmp"
	"math"
	"math/rand/v2"
	"slices"

	"gonum.org/v1/gonum/mat"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/matrix"
	"github.com/moe/moe/router"
)

const hidden = 10

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// noise returns the same values for the same seed.
func noise(seed, n int) []float32 {
	random, values := rand.New(rand.NewPCG(uint64(seed), 0)), make([]float32, n)
	for i := range values {
		values[i] = float32(random.NormFloat64() / 2)
	}
	return values
}

func noisyBank(name string, t experts.Type, count, width int) experts.Bank {
	stack := func(seed, rows, cols int) experts.Buffer {
		return must(experts.Encode(t, noise(seed+width, count*rows*cols), count, rows, cols))
	}
	return must(experts.StackedBank(name, stack(100, width, hidden), stack(200, width, hidden), stack(300, hidden, width)))
}

// mixedSpec has pools of 5 and 3 ids, which its big, identity and small banks cut across.
func mixedSpec() experts.Spec {
	return experts.Spec{
		Hidden: hidden,
		Routers: []router.Router{
			{Experts: 5, TopK: 2, Weights: noise(1, 5*hidden), Normalize: router.SumAtLeast},
			{Experts: 3, TopK: 2, Weights: noise(2, 3*hidden), Scale: 2},
		},
		Banks:      []experts.Bank{noisyBank("big", experts.BF16, 4, 19), {Name: "identity", Identity: 2}, noisyBank("small", experts.F16, 2, 3)},
		Shared:     &noisyBank("", experts.F32, 1, 41).Experts[0],
		SharedGate: noise(3, hidden),
	}
}

// mixedInput has tokens of types 0, 1 and 2 in turn.
func mixedInput(tokens int) Input {
	return Input{X: noise(4, tokens*hidden), Types: slices.Repeat([]int32{0, 1, 2}, tokens)[:tokens]}
}

func vector(values []float32) *mat.VecDense {
	return mat.NewVecDense(len(values), matrix.Dense(values, len(values)).RawRowView(0))
}

func project(m experts.Matrix, x mat.Vector) *mat.VecDense {
	var y mat.VecDense
	y.MulVec(must(m.Weights.Dense()), x)
	if m.Bias != nil {
		y.AddVec(&y, vector(m.Bias))
	}
	return &y
}

func sigmoid(x float64) float64 { return 1 / (1 + math.Exp(-x)) }

func evaluate(e *experts.Expert, a experts.Activation, x mat.Vector) mat.Vector {
	if e == nil {
		return x
	}
	gate, up, limit := project(e.Gate, x), project(e.Up, x), cmp.Or(float64(a.Limit), math.Inf(1))
	for i := range gate.Len() {
		g, u := min(gate.AtVec(i), limit), max(min(up.AtVec(i), limit), -limit)
		gate.SetVec(i, g*sigmoid(float64(cmp.Or(a.Alpha, 1))*g)*(u+float64(a.Offset)))
	}
	return project(e.Down, gate)
}

// formula is the layer in float64, one token at a time, for the slots that r reports.
func formula(spec experts.Spec, in Input, r *Result) (want []float64) {
	var byID []*experts.Expert
	for _, b := range spec.Banks {
		for i := range b.Experts {
			byID = append(byID, &b.Experts[i])
		}
		byID = append(byID, make([]*experts.Expert, b.Identity)...)
	}
	for t := range r.Tokens {
		x, y := vector(in.X[t*hidden:][:hidden]), mat.NewVecDense(hidden, nil)
		for i := t * r.Slots; i < (t+1)*r.Slots; i++ {
			weight, input := float64(r.Weights[i]), mat.VecDenseCopyOf(x)
			if spec.WeightInput {
				input.ScaleVec(weight, x)
				weight = 1
			}
			if r.IDs[i] >= 0 {
				y.AddScaledVec(y, weight, evaluate(byID[r.IDs[i]], spec.Activation, input))
			}
		}
		if spec.Shared != nil && (in.Keep == nil || in.Keep[t] != 0) {
			gate := 1.0
			if spec.SharedGate != nil {
				gate = sigmoid(mat.Dot(vector(spec.SharedGate), x))
			}
			y.AddScaledVec(y, gate, evaluate(spec.Shared, spec.Activation, x))
		}
		want = append(want, y.RawVector().Data...)
	}
	return want
}
