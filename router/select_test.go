package router

import (
	"cmp"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var nan, inf = float32(math.NaN()), float32(math.Inf(1))

func ln(values ...float32) []float32 {
	each(values, math.Log)
	return values
}

func TestSelect(t *testing.T) {
	type ids = []int32
	type floats = []float32
	pairs := func(top int) Groups { return Groups{Count: 2, Keep: 1, Top: top} }
	for _, c := range []struct {
		name     string
		router   Router // Experts and TopK follow from logits and ids
		logits   floats
		ids      ids
		weights  floats
		unfilled int
	}{
		{"softmax over all experts", Router{}, ln(3, 4, 2, 1), ids{1, 0}, floats{.4, .3}, 0},
		{"large logits", Router{}, floats{1e4, 1e4, -inf}, ids{0, 1, 2}, floats{.5, .5, 0}, 0},
		{"sigmoid", Router{Score: Sigmoid}, ln(1, 3), ids{1, 0}, floats{.75, .5}, 0},
		{"sqrt softplus", Router{Score: SqrtSoftplus}, floats{0, 900, -900}, ids{1, 0, 2}, floats{30, .8325546, 0}, 0},
		{"bias changes only the choice", Router{CorrectionBias: floats{0, 0, 0, 1}, Normalize: SumAtLeast}, ln(4, 3, 2, 1), ids{3, 0}, floats{.2, .8}, 0},
		{"a large bias rounds small differences away", Router{Score: Logit, CorrectionBias: floats{64, 64}}, floats{.1, .100001}, ids{0}, floats{.1}, 0},
		{"a fine bias is kept", Router{CorrectionBias: floats{8, 8.001}}, floats{0, 0}, ids{1}, floats{.5}, 0},
		{"given logits include the logit bias", Router{Score: Logit, LogitBias: floats{9, 0}}, floats{1, 2}, ids{1}, floats{2}, 0},
		{"ties go to the lower id", Router{}, make(floats, 5), ids{0, 1, 2}, floats{.2, .2, .2}, 0},
		{"the zeros are equal", Router{Score: Logit}, floats{float32(math.Copysign(0, -1)), 0}, ids{0}, floats{0}, 0},
		{"NaN is never chosen", Router{Score: Sigmoid}, floats{nan, 0, nan}, ids{1, -1}, floats{.5, 0}, 1},
		{"NaN in the bias", Router{CorrectionBias: floats{nan, 0}}, floats{0, 0}, ids{1, -1}, floats{.5, 0}, 1},
		{"NaN spoils a softmax", Router{Normalize: SumPlus}, floats{0, nan}, ids{-1}, floats{0}, 1},
		{"infinity spoils a softmax", Router{}, floats{0, inf}, ids{-1}, floats{0}, 1},
		{"minus infinity can be chosen", Router{Score: Logit, Normalize: SoftmaxOfChosen}, floats{-inf, 3}, ids{1, 0}, floats{1, 0}, 0},

		{"sum at least", Router{Normalize: SumAtLeast, Epsilon: 2}, ln(4, 3, 2, 1), ids{0, 1}, floats{.2, .15}, 0},
		{"sum plus", Router{Normalize: SumPlus, Epsilon: .3}, ln(4, 3, 2, 1), ids{0, 1}, floats{.4, .3}, 0},
		{"softmax of chosen", Router{Score: Logit, Normalize: SoftmaxOfChosen}, ln(1, 6, 2), ids{1, 2}, floats{.75, .25}, 0},
		{"sigmoid of chosen", Router{Score: Logit, Normalize: SigmoidOfChosen}, ln(1, 4), ids{1}, floats{.8}, 0},
		{"scale after normalising", Router{Normalize: SumPlus, Scale: 2.5}, make(floats, 4), ids{0, 1}, floats{1.25, 1.25}, 0},
		{"zero divisor", Router{Score: Sigmoid, Normalize: SumPlus, CorrectionBias: floats{0, 1, 1}}, floats{-200, -200, -200}, ids{1, 2}, floats{0, 0}, 0},
		{"zero sum of exponentials", Router{Score: Logit, Normalize: SoftmaxOfChosen}, floats{-inf, -inf}, ids{0, 1}, floats{0, 0}, 0},

		{"banned experts count in the softmax", Router{Banned: []int{0}}, ln(4, 3, 2, 1), ids{1, 2}, floats{.3, .2}, 0},
		{"only filled slots are normalised", Router{Banned: []int{0}, Normalize: SoftmaxOfChosen}, floats{1, 0}, ids{1, -1}, floats{1, 0}, 1},

		{"groups by their best", Router{Score: Logit, Groups: pairs(1)}, floats{5, 0, 4, 3}, ids{0, 1}, floats{5, 0}, 0},
		{"groups by their best two", Router{Score: Logit, Groups: pairs(2)}, floats{5, 0, 4, 3}, ids{2, 3}, floats{4, 3}, 0},
		{"dropped groups do not score 0", Router{Score: Sigmoid, Groups: pairs(2), CorrectionBias: floats{-.6, -.7, -.9, -.9}}, make(floats, 4), ids{0, 1}, floats{.5, .5}, 0},
		{"tied groups", Router{Score: Logit, Groups: pairs(2)}, floats{1, 2, 3, 0}, ids{1, 0, -1}, floats{2, 1, 0}, 1},
		{"banned experts do not rank a group", Router{Score: Logit, Groups: pairs(2), Banned: []int{0}}, floats{9, 2, 1, 2}, ids{3}, floats{2}, 0},
		{"a group with one expert left", Router{Score: Logit, Groups: pairs(2)}, floats{1, 2, nan, 4}, ids{3}, floats{4}, 0},
		{"an empty group ranks last", Router{Score: Logit, Groups: pairs(1), Normalize: SigmoidOfChosen}, floats{nan, nan, nan, -inf}, ids{3}, floats{0}, 0},
		{"opposite infinities rank low", Router{Score: Logit, Groups: pairs(2)}, floats{inf, -inf, -1, -2}, ids{2}, floats{-1}, 0},

		{"least share", Router{Score: Logit, MinShare: .5}, floats{4, 2, 1}, ids{0, 1, -1}, floats{4, 2, 0}, 0},
		{"least slots", Router{Score: Logit, MinShare: 1, MinSlots: 2}, floats{4, 2, 1}, ids{0, 1, -1}, floats{4, 2, 0}, 0},
		{"the best weight need not be first", Router{Score: Logit, MinShare: .5, CorrectionBias: floats{9, 0}}, floats{1, 4}, ids{-1, 1}, floats{0, 4}, 0},
		{"no least share keeps negative weights", Router{Score: Logit}, floats{1, -1}, ids{0, 1}, floats{1, -1}, 0},
	} {
		t.Run(c.name, func(t *testing.T) {
			r := c.router
			r.Experts, r.TopK = len(c.logits), len(c.ids)
			ids, weights := slices.Repeat(ids{99}, 2*r.TopK), slices.Repeat(floats{nan}, 2*r.TopK)
			unfilled, err := r.Select(ids, weights, slices.Repeat(c.logits, 2))
			require.NoError(t, err)
			assert.Equal(t, slices.Repeat(c.ids, 2), ids)
			assert.InDeltaSlice(t, slices.Repeat(c.weights, 2), weights, 1e-6)
			assert.Equal(t, 2*c.unfilled, unfilled)
		})
	}
}

func TestSelectEqualsAStableSortAtTheLimits(t *testing.T) {
	r := Router{Experts: MaxExperts, TopK: MaxTopK, Score: Logit}
	random := rand.New(rand.NewPCG(1, 2))
	logits, want := make([]float32, r.Experts), make([]int32, r.Experts)
	for i := range logits {
		logits[i], want[i] = float32(random.IntN(500)), int32(i)
	}
	slices.SortStableFunc(want, func(a, b int32) int { return cmp.Compare(logits[b], logits[a]) })
	ids := make([]int32, r.TopK)
	_, err := r.Select(ids, make([]float32, r.TopK), logits)
	require.NoError(t, err)
	assert.Equal(t, want[:r.TopK], ids)
}

func TestScores(t *testing.T) {
	r, values := Router{Experts: 2, TopK: 1}, ln(1, 3, 4, 1)
	require.NoError(t, r.Scores(values, values))
	assert.InDeltaSlice(t, []float32{.25, .75, .8, .2}, values, 1e-7)

	r.Score = Sigmoid
	require.NoError(t, r.Scores(values, []float32{-200, 200, -inf, inf}))
	assert.Equal(t, []float32{0, 1, 0, 1}, values)
}
