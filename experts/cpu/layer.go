package cpu

import (
	"cmp"
	"io"
	"slices"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/experts/cpu/internal/simd"
	"github.com/moe/moe/experts/internal/host"
)

// layer is a fused layer. Its shared expert has the id after the last routed one.
type layer struct {
	host.Collected
	routers        *routers
	gate, up, down weights
	shared         int32 // -1 for none
	sharedGate     []float32
	activation     experts.Activation
	weightInput    bool
}

func (b *backend) Fuse(spec experts.Spec) (_ io.Closer, err error) {
	l := &layer{shared: -1, sharedGate: slices.Clone(spec.SharedGate), activation: spec.Activation, weightInput: spec.WeightInput}
	l.routers, err = b.loadRouters(spec.Routers)
	add := func(e *experts.Expert) {
		err = cmp.Or(err, l.gate.add(b.level.Load(e.Gate)), l.up.add(b.level.Load(e.Up)), l.down.add(b.level.Load(e.Down)))
	}
	for _, bank := range spec.Banks {
		for i := range bank.Experts {
			add(&bank.Experts[i])
		}
		for _, w := range []*weights{&l.gate, &l.up, &l.down} {
			w.matrices = append(w.matrices, make([]simd.Matrix, bank.Identity)...)
		}
	}
	if spec.Shared != nil {
		l.shared = int32(len(l.gate.matrices))
		add(spec.Shared)
	}
	return l, err
}

func (l *layer) identity(id int32) bool { return l.gate.matrices[id].Rows == 0 }
