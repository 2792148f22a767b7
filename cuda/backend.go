package cuda

import (
	"errors"
	"io"
	"math"
	"slices"
	"sync"

	"github.com/moe/moe/cuda/driver"
	"github.com/moe/moe/experts"
)

var (
	_ experts.Extended   = (*backend)(nil)
	_ experts.Decliner   = (*backend)(nil)
	_ experts.Fuser      = (*backend)(nil)
	_ experts.Normalizer = (*queue)(nil)
	_ experts.Permuter   = (*queue)(nil)
	_ experts.Scratcher  = (*queue)(nil)
)

const maxInt = math.MaxInt

// backend is one GPU context and everything that was made in it.
type backend struct {
	hardware
	gpu          driver.GPU
	properties   driver.Properties
	scratchLimit int
	uploaded     func(bytes int)
	library      library
	graphs       graphList
	watches      watchList
	live         sync.Map // the blocks, queues and fences that Close must release

	// placeScratch, which only tests set, replaces the layout of an operation's scratch memory.
	placeScratch func(q *queue, needed sizes) (addresses, error)
}

func (b *backend) Name() (kind, hardware string) { return "cuda", b.properties.Name }

func (b *backend) OnHost() bool { return false }

// Runs names each feature, so that a new one is refused until the kernels have it.
func (b *backend) Runs(f experts.Feature) bool {
	switch f {
	case experts.GELU.Feature(), experts.GELUTanh.Feature(), experts.ReLU.Feature(), experts.ReLU2.Feature(), experts.Sigmoid.Feature(),
		experts.UngatedExperts, experts.LimitAfter, experts.SoftCaps, experts.Norms, experts.Permutes,
		experts.ExpertScales, experts.TokenRouting, experts.SparseMixing, experts.ScoredReplay, experts.LogitCaps, experts.SigmoidSharing:
		return true
	}
	return false
}

func (b *backend) Fuses(f experts.Feature) bool {
	switch f {
	case experts.NoRouters, experts.MixedActivations, experts.InputNorms, experts.Latents, experts.ExpertNorms, experts.LowRanks:
		return true
	}
	return b.Runs(f)
}

// Declines leaves updates and orders of floating-point weights to whoever loads them, who can write both into a copy.
func (b *backend) Declines(plan experts.Plan) string {
	if isLatent(plan) && !b.fusesLatent(plan) {
		return "these latent projections"
	}
	for _, g := range plan.Groups {
		all := g.Projections()
		if slices.ContainsFunc(slices.Concat(all[:]...), func(m experts.Matrix) bool { return adapted(m) && !m.Weights.Type().Quantized() }) {
			return "a low-rank update or an order of inputs for floating-point weights"
		}
	}
	return ""
}

func (b *backend) Close() error {
	var err error
	for item := range b.live.Range {
		err = errors.Join(err, item.(io.Closer).Close())
	}
	return errors.Join(err, b.library.close(b.gpu), b.gpu.Close())
}

func ceilDiv(a, b int) int { return (a + b - 1) / b }

func roundUp(a, b int) int { return ceilDiv(a, b) * b }
