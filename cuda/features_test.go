package cuda

import (
	"context"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/moe/moe"
	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/kernels"
	"github.com/moe/moe/internal/synthetic"
)

// eachMatrix returns a copy of a layer of one bank whose matrices have been changed. They are numbered from 0.
func eachMatrix(spec experts.Spec, change func(n int, m *experts.Matrix)) experts.Spec {
	all := slices.Clone(spec.Banks[0].Experts)
	for i := range all {
		for p, m := range []*experts.Matrix{&all[i].Gate, &all[i].Up, &all[i].Down} {
			change(3*i+p, m)
		}
	}
	spec.Banks = []experts.Bank{{Experts: all}}
	return spec
}

func withUpdates(spec experts.Spec, rank int) experts.Spec {
	return eachMatrix(spec, func(n int, m *experts.Matrix) {
		m.LowRank = &experts.LowRank{
			A: must(synthetic.Gaussian(uint64(200+n), 0.1, experts.F32, rank, m.Weights.Dim(1))),
			B: must(synthetic.Gaussian(uint64(300+n), 0.1, experts.F32, m.Weights.Dim(0), rank)),
		}
	})
}

// withOrders gives an expert's gate and up the same order, as GPTQ does.
func withOrders(spec experts.Spec) experts.Spec {
	return eachMatrix(spec, func(n int, m *experts.Matrix) {
		cols := m.Weights.Dim(1)
		for column := range cols {
			m.Columns = append(m.Columns, int32((7*column+n/3)%cols))
		}
	})
}

// withLatent puts the experts between two projections from and to the given hidden size.
func withLatent(spec experts.Spec, hidden int) experts.Spec {
	spec.Latent = &experts.Latent{
		In:  must(synthetic.Matrix(400, 0.05, experts.BF16, spec.Hidden, hidden)),
		Out: must(synthetic.Matrix(401, 0.05, experts.BF16, hidden, spec.Hidden)),
	}
	spec.Hidden, spec.Routers = hidden, slices.Clone(spec.Routers)
	spec.Routers[0].Weights = gaussian(97, spec.Routers[0].Experts*hidden)
	return spec
}

func TestFeaturesRunFused(t *testing.T) {
	d := open(t, Options{})
	quantized, dense := tourSpec(experts.Q4_K, 0), tourSpec(experts.BF16, 0)
	normed := dense
	normed.ExpertNorm = &experts.Norm{Epsilon: 1e-6}
	specs := map[string]experts.Spec{
		"updates": withUpdates(quantized, 40), "orders": withOrders(quantized), "merged": withOrders(withUpdates(dense, 4)), "norms": normed,
	}
	if d.backend.target == kernels.Hopper {
		specs["latent"] = withLatent(withUpdates(quantized, 8), 1032)
	}
	r := tour{d, must(d.NewStream())}
	for name, spec := range specs {
		t.Run(name, func(t *testing.T) {
			r.check(t, moe.New, spec, experts.BF16, 0, 1, 4, 7, 40, 400)
			r.check(t, moe.New, spec, experts.F32, 0, 2, 161)
			layer := must(moe.New(d.Device, spec))
			assert.NotContains(t, must(layer.Run(context.Background(), moe.Input{X: gaussian(1, spec.Hidden)})).Path, "composed")
			require.NoError(t, layer.Close())
		})
	}
}
