package conformance

import (
	"math"
	"slices"

	"github.com/moe/moe/experts"
)

// unevenFP8 returns experts whose blocks' scales differ some hundredfold, with a zero in every seven.
func (r *rig) unevenFP8(n, hidden, width int) bank {
	count := 0
	uneven := func(w stack) stack {
		return r.rescaled(w, func(scale float32) float32 {
			if count++; count%7 == 0 {
				return 0
			}
			return scale * float32(math.Ldexp(1, r.rng.IntN(6)-4))
		})
	}
	b := r.bank(n, hidden, width, experts.F8E4M3)
	return bank{gate: uneven(b.gate), up: uneven(b.up), down: uneven(b.down)}
}

// shifted adds to the exponent of each block of an MXFP4 stack what shift gives for the block's number.
func (r *rig) shifted(w stack, shift func(block int) int) stack {
	return r.stored(mapped(w.stored, func(m experts.Matrix) experts.Matrix {
		data, err := m.Weights.Bytes()
		r.ok(err)
		data, blockBytes := slices.Clone(data), experts.MXFP4.Bytes(experts.MXFP4.Block())
		for at := 0; at < len(data); at += blockBytes {
			data[at] = byte(int(data[at]) + shift(at/blockBytes))
		}
		return experts.Matrix{Weights: r.buffer(experts.WrapBytes(experts.MXFP4, data, w.rows, w.cols))}
	})...)
}

// unevenMXFP4 returns experts in which every third block is up to a million times smaller than the others.
func (r *rig) unevenMXFP4(n, hidden, width int) bank {
	shift := func(block int) int {
		if block%3 > 0 {
			return 0
		}
		return -r.rng.IntN(21)
	}
	b := r.bank(n, hidden, width, experts.MXFP4)
	return bank{gate: r.shifted(b.gate, shift), up: r.shifted(b.up, shift), down: r.shifted(b.down, shift)}
}

// withOutliers runs a layer with FP8 activations. It gives each token outliers, in other places for each. Larger
// batches repeat their tokens, which keeps the oracle quick.
func (r *rig) withOutliers(name string, build func(*rig) model, counts ...int) {
	r.run(name, func(r *rig) {
		m, distinct := build(r), size(211, 23)
		x := r.values(experts.F32, distinct*m.hidden, 1)
		for i := 0; i < len(x); i += 1 + r.rng.IntN(m.hidden/2) {
			x[i] *= 16
		}
		m.fp8 = true
		l, p := r.layer(m), r.prepare(m, request{tokens: distinct, x: r.rounded(experts.BF16, x)})
		for i, tokens := range counts {
			q := p.stretched(tokens)
			q.in = floats[2*(i%2)]
			r.forward(l, q)
		}
	})
}

func fp8Activations(r *rig) {
	r.run(experts.F8E4M3.String(), func(r *rig) { fp8Layers(r, experts.F8E4M3, (*rig).unevenFP8) })
	r.run(experts.MXFP4.String(), func(r *rig) { fp8Layers(r, experts.MXFP4, (*rig).unevenMXFP4) })

	for name, block := range map[string][2]int{"scales_by_row": {1, 0}, "scales_by_row_and_block": {1, 128}, "one_scale": {}} {
		r.withOutliers(name, func(r *rig) model {
			draw := func(rows, cols int) stack {
				return r.scaled(experts.F8E4M3, 3, rows, cols, scaling{block, experts.F32})
			}
			return r.topTwo(260, bank{}, bank{gate: draw(300, 260), up: draw(300, 260), down: draw(260, 300)})
		}, size(400, 70))
	}
	r.withOutliers("mixed_types", func(r *rig) model {
		return r.topTwo(256, r.bank(1, 256, 128, experts.MXFP4, experts.F8E4M3, experts.BF16), r.bank(3, 256, 256, experts.F8E4M3, experts.F8E4M3, experts.MXFP4))
	}, size(400, 70))
	// One block of up is too large to share the range of E4M3 with the others. Its channel has a gate of almost zero.
	r.withOutliers("mxfp4_of_great_range", func(r *rig) model {
		b := r.bank(3, 256, 128, experts.MXFP4)
		b.up = r.shifted(b.up, func(block int) int { return 20 * (1 - min(block, 1)) })
		b.gate = r.shifted(b.gate, func(block int) int { return -40 * (1 - min(block/8, 1)) })
		return r.topTwo(256, bank{}, b)
	}, size(400, 70))
}

// fp8Layers is the cases for each type whose activations may be rounded.
func fp8Layers(r *rig, t experts.Type, uneven func(r *rig, n, hidden, width int) bank) {
	few := size([]int{5, 300}, []int{70})
	r.run("massive", func(r *rig) {
		m := r.topTwo(256, bank{}, r.bank(3, 256, 128, t))
		m.fp8 = true
		r.massiveBatches(m)
	})
	r.withOutliers("whole_blocks", func(r *rig) model { return r.topTwo(256, bank{}, uneven(r, 5, 256, 256)) },
		size([]int{1, 5, 130, 220, 300, 370, 1500}, []int{5, 70})...)
	r.withOutliers("with_shared", func(r *rig) model {
		return r.topTwo(384, uneven(r, 1, 384, 128), r.withBiases(uneven(r, 3, 384, 768)), bank{identity: 1})
	}, few...)
	r.withOutliers("partial_blocks", func(r *rig) model {
		m := r.topTwo(160, r.bank(1, 160, 40, experts.BF16), r.withBiases(uneven(r, 3, 160, 192)))
		m.activation = gptOSS
		return m
	}, few...)
	r.withOutliers("weighted_input", func(r *rig) model {
		m := r.topTwo(128, bank{}, uneven(r, 3, 128, 160))
		m.weightInput = true
		return m
	}, few...)
	for _, a := range gatedActivations {
		if r.sampled(4) {
			r.withOutliers(a.name, func(r *rig) model {
				m := r.topTwo(128, bank{}, uneven(r, 3, 128, 256))
				m.activation = a.Activation
				return m
			}, size(300, 70))
		}
	}
	r.withOutliers("ungated", func(r *rig) model {
		b := uneven(r, 3, 128, 384)
		m := r.topTwo(128, bank{}, bank{up: b.up, down: b.down})
		m.activation.Function = experts.ReLU2
		return m
	}, size(300, 70))
}
