package bench

import (
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/synthetic"
	"github.com/moe/moe/router"
)

// design is what a kind of layer has that a plain SwiGLU layer has not. The zero value is that plain layer.
type design struct {
	name    string
	ungated bool
	latent  bool // the experts work on half the hidden size
	finish  func(*Subject) error
}

const (
	loraRank = 16
	// listedTokens is the vocabulary of a layer that routes by token id.
	listedTokens = 1 << 17
)

var designs = []design{
	{name: "plain"},
	{name: "gemma4", finish: likeGemma4},
	{name: "nemotron-h", ungated: true, finish: likeNemotronH},
	{name: "nemotron-h-latent", ungated: true, latent: true, finish: likeNemotronH},
	{name: "plain-as-latent", finish: asLargeAsLatent},
	{name: "deepseek-v4", finish: likeDeepSeekV4},
	{name: "deepseek-v4-hash", finish: likeDeepSeekV4Hash},
	{name: "lora", finish: withAdapter},
}

// designNames lists the designs, for a message.
func designNames() string {
	names := make([]string, len(designs))
	for i, d := range designs {
		names[i] = d.name
	}
	return strings.Join(names, ", ")
}

// Like returns the shape with a design. Ungated and latent experts become wider, so that an expert keeps its bytes and arithmetic.
func (s Shape) Like(name string) (Shape, error) {
	i := slices.IndexFunc(designs, func(d design) bool { return d.name == name })
	if i < 0 {
		return s, fmt.Errorf("unknown design %q: the designs are %s", name, designNames())
	}
	if i == 0 {
		return s, nil
	}
	s.Name, s.design, s.Widths = s.Name+"/"+name, designs[i], slices.Clone(s.Widths)
	for i := range s.Widths {
		if s.design.ungated {
			s.Widths[i] = s.Widths[i] * 3 / 2
		}
		if s.design.latent {
			s.Widths[i] *= 2
		}
	}
	return s, nil
}

// inner returns the length of the rows that the routed experts take.
func (s Shape) inner() int {
	if s.design.latent {
		return (s.Hidden + 1) / 2
	}
	return s.Hidden
}

// around returns n values that spread evenly over centre ± spread, in no order.
func around(n int, centre, spread float64) []float32 {
	values := make([]float32, n)
	for i := range values {
		values[i] = float32(centre + spread*(2*math.Mod(float64(i)*math.Phi, 1)-1))
	}
	return values
}

func (s *Subject) eachRouter(change func(*router.Router)) {
	for i := range s.spec.Routers {
		change(&s.spec.Routers[i])
	}
}

func likeGemma4(s *Subject) error {
	s.spec.Activation.Function = experts.GELUTanh
	s.spec.RouterNorm = &experts.Norm{Weights: around(s.spec.Hidden, 1, 0.1), Epsilon: 1e-6}
	s.spec.InputNorm = &experts.Norm{Weights: around(s.spec.Hidden, 1, 0.2), Epsilon: 1e-6}
	s.eachRouter(func(r *router.Router) { r.ExpertScales = around(r.Experts, 1, 0.1) })
	return nil
}

// smallBias leaves the experts' loads as even as they are without one.
const smallBias = 1e-3

func likeNemotronH(s *Subject) error {
	s.spec.Activation.Function = experts.ReLU2
	s.eachRouter(func(r *router.Router) {
		r.Score, r.Scale, r.CorrectionBias = router.Sigmoid, 2.5, around(r.Experts, 0, smallBias)
	})
	return nil
}

// asLargeAsLatent gives a plain layer the bytes and the arithmetic of a latent one at any number of tokens. Every token
// passes both latent projections, so their weights go into a shared expert, whose width is rounded down to whole blocks.
func asLargeAsLatent(s *Subject) error {
	if err := s.lower(); err != nil {
		return err
	}
	unit := max(s.weightType().Block(), 8)
	return s.AddShared(max(s.spec.Hidden/3/unit, 1) * unit)
}

func likeDeepSeekV4(s *Subject) error {
	s.spec.Activation.Limit = 10
	s.eachRouter(func(r *router.Router) {
		r.Score, r.Scale, r.CorrectionBias = router.SqrtSoftplus, 1.5, around(r.Experts, 0, smallBias)
	})
	return nil
}

// likeDeepSeekV4Hash is that model's first layers, which list the experts of each token id.
func likeDeepSeekV4Hash(s *Subject) error {
	err := likeDeepSeekV4(s)
	random := synthetic.Source(0, 3)
	s.eachRouter(func(r *router.Router) {
		r.CorrectionBias = nil
		order := random.Perm(r.Experts)
		for range listedTokens {
			for slot := range r.TopK {
				other := slot + random.IntN(r.Experts-slot)
				order[slot], order[other] = order[other], order[slot]
				r.TokenExperts = append(r.TokenExperts, int32(order[slot]))
			}
		}
	})
	return err
}

// withAdapter gives all three projections of every routed expert a low-rank update.
func withAdapter(s *Subject) error {
	for _, bank := range s.spec.Banks {
		for _, projection := range projections(bank.Experts) {
			rows, cols := projection[0].Weights.Dim(0), projection[0].Weights.Dim(1)
			a, err := s.windows(experts.BF16, len(projection), loraRank, cols)
			if err != nil {
				return err
			}
			b, err := s.windows(experts.BF16, len(projection), rows, loraRank)
			if err != nil {
				return err
			}
			for e, m := range projection {
				m.LowRank = &experts.LowRank{A: a[e].Weights, B: b[e].Weights}
			}
		}
	}
	return nil
}
