package nccl

import (
	"fmt"
	"math"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/moe/moe"
	"github.com/moe/moe/cuda"
	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/synthetic"
	"github.com/moe/moe/internal/testkit/gputest"
	"github.com/moe/moe/parallel"
	. "github.com/moe/moe/parallel/internal/ranktest"
	"github.com/moe/moe/router"
)

// BenchmarkOneRank times a call of a layer of the qwen3 shape and its Sync, beside the plain layer. The difference is what a call
// costs before any link does: the only rank makes every exchange that one of many makes, with itself. The bound is the batch's size.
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
	// The plain layer has a device of its own, since a group changes how every Sync of its device waits.
	apart := Must(cuda.Open(cuda.Options{Driver: gputest.Driver(b)}))
	defer apart.Close()
	group := Must(parallel.Join(dev, comm, parallel.Options{}))
	defer group.Close()
	sizes, bounds := []int{1, 8, 64, 4096, 16384}, []parallel.Bound{{}}
	for _, tokens := range sizes {
		bounds = append(bounds, parallel.Bound{Tokens: tokens, Type: experts.BF16})
	}
	bounds = append(bounds, parallel.Bound{Tokens: 4096, Type: experts.BF16, Pieces: 2})
	plain, ranked := Must(moe.New(apart, spec)), Must(group.LoadBounded(b.Context(), spec, nil, bounds...))
	for i, tokens := range sizes {
		timeCalls(b, "plain", plain, tokens, true)
		timeCalls(b, "bounded", ranked[1+i], tokens, true)
		timeCalls(b, "unbounded", ranked[0], tokens, false)
	}
	timeCalls(b, "bounded-in-2-pieces", ranked[len(sizes)+1], 4096, true)
	timeCalls(b, "bounded-at-64", ranked[3], 1, true)
}

// timeCalls times a layer's calls, and if graphs is set their replays too.
func timeCalls(b *testing.B, name string, layer *moe.Layer, tokens int, graphs bool) {
	dev, ctx := layer.Device(), b.Context()
	s := Must(dev.NewStream())
	defer s.Close()
	batch := experts.Batch{
		Input:  Must(s.Upload(Must(synthetic.Gaussian(4, 1, experts.BF16, tokens, layer.Hidden())))),
		Output: Must(dev.Alloc(experts.BF16, tokens, layer.Hidden())),
	}
	run := func(name string, call func() error) {
		b.Run(fmt.Sprintf("%s/%d", name, tokens), func(b *testing.B) {
			b.ReportAllocs()
			require.NoError(b, call())
			Must(s.Sync())
			times := make([]time.Duration, 0, 1<<16)
			for b.Loop() {
				start := time.Now()
				if err := call(); err != nil {
					b.Fatal(err)
				}
				Must(s.Sync())
				times = append(times, time.Since(start))
			}
			slices.Sort(times)
			b.ReportMetric(float64(times[len(times)/2]), "median-ns/op")
		})
	}
	forward := func() error { return layer.Forward(ctx, s, batch) }
	if run(name, forward); graphs {
		g := Must(capture(s, forward))
		run(name+"-graph", func() error { return g.replay(s) })
		require.NoError(b, g.Close())
	}
}
