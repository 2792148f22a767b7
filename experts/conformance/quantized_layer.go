package conformance

import (
	"fmt"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/router"
)

// topTwo returns a layer whose tokens each take two of the banks' experts.
func (r *rig) topTwo(hidden int, shared bank, banks ...bank) model {
	rule := router.Router{TopK: 2, Normalize: router.SumPlus}
	for _, b := range banks {
		rule.Experts += b.up.n + b.identity
	}
	return model{hidden: hidden, pools: r.pool(rule, hidden), banks: banks, shared: shared}
}

// batches runs a layer at one token, at a few and at many.
func (r *rig) batches(m model) {
	requests := []request{{tokens: 3, in: experts.BF16, out: experts.BF16}, {tokens: size(70, 20), view: bare}, {tokens: 1}}
	r.forward(r.layer(m), requests[:size(3, 2)]...)
}

func quantizedLayer(r *rig, t experts.Type) {
	hidden, width := fitted(t, 192), fitted(t, 96)
	r.batches(r.topTwo(hidden, r.bank(1, hidden, fitted(t, 160), t), r.withBiases(r.bank(size(4, 2), hidden, width, t))))
}

// gateAndUpScales looks for a fused product that keeps only one of its two scales.
func gateAndUpScales(r *rig, t experts.Type) {
	under := func(scale float32, rows, cols int) stack {
		return r.rescaled(r.scaled(t, 3, rows, cols, scaling{typ: experts.F32}), func(float32) float32 { return scale / 2048 })
	}
	m := r.topTwo(128, bank{}, bank{gate: under(1, 64, 128), up: under(4, 64, 128), down: under(2, 128, 64)})
	m.home.layout = bare
	r.batches(m)
}

func mixedProjections(r *rig) {
	for i, c := range []struct {
		hidden, width  int
		gate, up, down experts.Type
	}{
		{256, 256, experts.Q4_K, experts.Q8_0, experts.Q6_K},
		{256, 256, experts.Q8_0, experts.Q4_K, experts.Q6_K},
		{96, 67, experts.BF16, experts.Q4_0, experts.F8E4M3},
		{96, 33, experts.MXFP4, experts.F16, experts.U8},
		{128, 72, experts.F32, experts.U4, experts.BF16},
		{67, 45, experts.F8E4M3, experts.U8, experts.F16},
		{67, 64, experts.BF16, experts.F16, experts.Q5_0},
		{256, 96, experts.IQ2_XXS, experts.TQ1_0, experts.IQ4_NL},
		{128, 192, experts.NVFP4, experts.F8E4M3, experts.Q5_1},
		{256, 96, experts.Q4_K, experts.Q4_K, experts.Q8_0},
	} {
		if r.sampled(2) {
			r.run(fmt.Sprintf("%v,%v,%v,H%d,W%d", c.gate, c.up, c.down, c.hidden, c.width), func(r *rig) {
				b := r.bank(3, c.hidden, c.width, c.gate, c.up, c.down)
				if i%3 == 2 {
					b = r.withBiases(b)
				}
				m := r.topTwo(c.hidden, bank{}, b)
				m.home.layout = bare
				r.batches(m)
			})
		}
	}
	for _, t := range []experts.Type{experts.F8E4M3, experts.U4} {
		r.run(t.String()+",blocks_differ", func(r *rig) {
			r.batches(r.topTwo(160, bank{}, bank{
				gate: r.scaled(t, 3, 136, 160, scaling{[2]int{128, 128}, experts.F32}),
				up:   r.scaled(t, 3, 136, 160, scaling{[2]int{1, 32}, experts.BF16}),
				down: r.scaled(t, 3, 160, 136, scaling{[2]int{1, 0}, experts.F16}),
			}))
		})
	}
}

func mixedBanks(r *rig) {
	const hidden = 256
	r.run("five_banks", func(r *rig) {
		m := r.topTwo(hidden, r.bank(1, hidden, 64, experts.Q8_0),
			r.bank(2, hidden, 256, experts.Q4_K), r.withBiases(r.bank(2, hidden, 96, experts.MXFP4)), bank{identity: 1},
			r.bank(2, hidden, 40, experts.BF16), r.bank(2, hidden, 128, experts.F8E4M3))
		m.pools[0].TopK = 5
		r.batches(m)
	})
	r.run("shared_in_bf16", func(r *rig) {
		m := r.topTwo(hidden, r.bank(1, hidden, 72, experts.BF16), r.bank(4, hidden, 64, experts.U4))
		m.sharedGate, m.weightInput = r.values(experts.F32, hidden, 0.1), true
		r.batches(m)
	})
	r.run("shared_in_q6_K", func(r *rig) {
		r.batches(r.topTwo(hidden, r.bank(1, hidden, 256, experts.Q6_K), r.bank(4, hidden, 64, experts.BF16)))
	})
}
