package nccl

import (
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/moe/moe"
	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/synthetic"
	"github.com/moe/moe/parallel"
	. "github.com/moe/moe/parallel/internal/ranktest"
	"github.com/moe/moe/router"
)

// BenchmarkOneRank times a layer of the qwen3 shape beside the plain one. The difference is what a call costs before any link does.
func BenchmarkOneRank(b *testing.B) {
	const hidden, width, count = 2048, 768, 128
	dev, comm := alone(b)
	in := Must(synthetic.Matrix(1, 1/math.Sqrt(hidden), experts.BF16, width, hidden))
	out := Must(synthetic.Matrix(2, 1/math.Sqrt(width), experts.BF16, hidden, width))
	spec := experts.Spec{
		Hidden:  hidden,
		Routers: []router.Router{{Experts: count, TopK: 8, Weights: Values(3, 1/math.Sqrt(hidden), count*hidden)}},
		Banks:   []experts.Bank{{Experts: slices.Repeat([]experts.Expert{{Gate: in, Up: in, Down: out}}, count)}},
	}
	s := Must(dev.NewStream())
	layers := []*moe.Layer{Must(moe.New(dev, spec)), Must(Must(parallel.Join(dev, comm, parallel.Options{})).Load(spec, nil))}
	for _, tokens := range []int{1, 64, 4096} {
		batch := experts.Batch{
			Input: Must(s.Upload(Must(synthetic.Gaussian(4, 1, experts.BF16, tokens, hidden)))), Output: Must(dev.Alloc(experts.BF16, tokens, hidden)),
		}
		for i, name := range []string{"plain", "rank"} {
			b.Run(fmt.Sprintf("%s/%d", name, tokens), func(b *testing.B) {
				call := func() {
					require.NoError(b, layers[i].Forward(b.Context(), s, batch))
					Must(s.Sync())
				}
				call()
				for b.Loop() {
					call()
				}
			})
		}
	}
}
