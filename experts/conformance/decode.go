package conformance

import (
	"testing"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/router"
)

// decodeBatches runs batches of a few dozen tokens through layers whose sizes are all multiples of 64, as published
// ones are. A device may have kernels for just those. Two types stand for all in the cases that are about routing.
func decodeBatches(r *rig, t experts.Type) {
	step := max(t.Block(), 64)
	hidden := (320 + step - 1) / step * step
	m := model{
		hidden: hidden, pools: r.unequalPools(6, 4, 2, hidden),
		banks:  []bank{r.withBiases(r.bank(6, hidden, step, t)), r.bank(3, hidden, 2*step, t), {identity: 1}},
		shared: r.bank(1, hidden, size(3, 1)*step, t),
	}
	l := r.layer(m)
	// The shared expert has every token, and the table gives one expert all the other slots.
	r.forward(l, request{tokens: 7, with: withTypes}, request{tokens: 31, with: withTypes | withKeep, in: experts.BF16},
		request{tokens: 27, table: filled[int32](10, 7), in: experts.F16})
	if t != experts.BF16 && t != experts.Q4_0 {
		return
	}
	r.forward(l, r.maskedRequests(9)...)
	r.forward(l, request{tokens: 12, keep: make([]int32, 12)}, request{tokens: 12, replay: 3, replayIDs: filled[int32](36, 1)},
		request{tokens: 20, inPlace: true, accumulate: true, with: withTypes}, request{tokens: 13, view: skewed})
	for pair := range len(badRequests(9)) / 2 {
		r.forward(l, badRequests(9)[2*pair:][:2]...)
	}
	r.run("weights_on_inputs_and_two_types", func(r *rig) {
		m := r.topTwo(128, r.bank(1, 128, 64, experts.F16), r.bank(5, 128, 192, t, t, experts.F16))
		m.weightInput = true
		r.forward(r.layer(m), request{tokens: 1}, request{tokens: 19})
	})
	if !testing.Short() {
		r.run("many_experts", func(r *rig) {
			m := model{hidden: 64, pools: r.pool(router.Router{Experts: 600, TopK: 12}, 64), banks: []bank{r.bank(600, 64, 64, t)}}
			r.forward(r.layer(m), request{tokens: 9}, request{tokens: 64}, request{tokens: 65})
		})
	}
}
