package cuda

import (
	"io"
	"slices"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/kernels"
)

// latentLayer is a plan whose routed experts stand between two BF16 projections.
type latentLayer struct {
	blocks
	in, out dense
	routed  *fusedLayer // with the router, which reads the token itself
	shared  *fusedLayer // or nil
}

// dense is one BF16 matrix, whose rows and columns are multiples of 8.
type dense struct {
	weights, bias pointer
	rows, cols    int
}

// isLatent reports whether a plan that the back end may be asked to fuse has latent projections.
func isLatent(plan experts.Plan) bool { return len(plan.After) > 0 }

// fusesLatent reports whether the kernels of latent.cu can run such a plan.
func (h *hardware) fusesLatent(plan experts.Plan) bool {
	unfit := func(step experts.Step) bool {
		w := step.Projection.Weights
		return w.Type() != experts.BF16 || w.Dim(1)%8 != 0 || w.Dim(1) > maxCols || adapted(step.Projection) ||
			!w.OnHost() && (!viewOf(w, 0).direct(experts.BF16, w.Dim(1)) || w.Stride(0) != w.Dim(1))
	}
	return h.target == kernels.Hopper && len(plan.Routers) == 1 && plan.RouterNorm == nil &&
		!slices.ContainsFunc([]experts.Step{plan.Before[0], plan.After[0]}, unfit)
}

func (b *backend) fuseLatent(plan experts.Plan) (_ io.Closer, err error) {
	routed := plan.Subset(plan.Routed()...)
	routed.Routers, routed.Before = plan.Routers, plan.Before[1:]
	f := &latentLayer{}
	f.blocks, err = b.load(func(l *loader) {
		f.in, f.out, f.routed = l.dense(plan.Before[0].Projection), l.dense(plan.After[0].Projection), l.fused(routed)
		if shared := plan.Shared(); shared != nil {
			f.shared = l.fused(plan.Subset(*shared))
		}
	})
	return f, err
}

func (l *loader) dense(m experts.Matrix) dense {
	w := m.Weights
	d := dense{bias: upload(l, m.Bias), rows: w.Dim(0), cols: w.Dim(1)}
	if w.OnHost() {
		d.weights = l.alloc(&l.blocks, w.Type().Bytes(w.Len()))
		l.copyRows(d.weights, w.Type().Bytes(d.cols), w)
	} else {
		d.weights = addressOf(w)
	}
	return d
}
