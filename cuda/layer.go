package cuda

import (
	"io"

	"github.com/moe/moe/experts"
)

// layer is a fused layer. Its experts with weights are numbered over all the banks, the shared one last.
type layer struct {
	blocks
	routing     routing
	segments    []segment
	banks       pointer
	bankCount   int
	experts     int
	hidden      int
	width       int // the largest
	shared      bool
	identity    bool // a bank has identity experts
	weightInput bool
	allowsFP8   bool
	invariant   bool // every batch takes the same kernels
	activation  activation
}

// segment is consecutive banks whose projections have the same formats. They share every launch,
// whatever their widths.
type segment struct {
	lo, hi         int
	gate, up, down projection
}

func (b *backend) Fuse(spec experts.Spec) (io.Closer, error) {
	f := &layer{
		bankCount: len(spec.Banks), hidden: spec.Hidden, shared: spec.Shared != nil,
		weightInput: spec.WeightInput, allowsFP8: spec.FP8Activations, invariant: spec.BatchInvariant,
		activation: activationOf(spec.Activation),
	}
	var matrices [3][]experts.Matrix
	add := func(run ...experts.Expert) {
		next := segment{lo: f.experts, hi: f.experts + len(run)}
		for _, e := range run {
			for i, m := range [3]experts.Matrix{e.Gate, e.Up, e.Down} {
				matrices[i] = append(matrices[i], m)
			}
		}
		for i, p := range next.projections() {
			p.format = formatOf(matrices[i][next.lo:])
		}
		f.experts = next.hi
		if n := len(f.segments) - 1; n >= 0 && f.segments[n].gate == next.gate && f.segments[n].up == next.up && f.segments[n].down == next.down {
			f.segments[n].hi = next.hi
		} else {
			f.segments = append(f.segments, next)
		}
	}
	var banks []bank
	id := 0
	for _, from := range spec.Banks {
		entry := bank{lo: int32(id), hi: int32(id + from.Len()), first: int32(f.experts)}
		if from.Identity > 0 {
			entry.first, f.identity = identityWork, true
		} else {
			add(from.Experts...)
		}
		banks, id = append(banks, entry), int(entry.hi)
	}
	if f.shared {
		add(*spec.Shared)
	}
	var err error
	f.blocks, err = b.load(func(l *loader) {
		f.routing, f.banks = l.routing(spec.Routers, spec.SharedGate), upload(l, banks)
		for n := range f.segments {
			s := &f.segments[n]
			for i, p := range s.projections() {
				*p = l.projection(matrices[i][s.lo:s.hi], p.format)
			}
			s.gate.takesFP8 = s.gate.takesFP8 && (s.up.takesFP8 || !s.paired())
			f.width = max(f.width, s.gate.rows)
		}
	})
	return f, err
}

func (s *segment) projections() [3]*projection { return [3]*projection{&s.gate, &s.up, &s.down} }

// paired reports whether gate and up run in one kernel, which also applies the activation.
func (s *segment) paired() bool { return s.gate.format == s.up.format }
