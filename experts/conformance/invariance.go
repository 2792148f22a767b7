package conformance

import (
	"fmt"
	"slices"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/router"
)

// crowd is what shares a batch with its first, middle and last tokens.
type crowd string

const (
	ofTokens  crowd = "tokens"
	ofPadding crowd = "padding"
	ofNaN     crowd = "NaN"
)

// batchInvariance holds a token to the bits that it has alone.
func batchInvariance(r *rig) {
	types := []experts.Type{experts.BF16, experts.F16, experts.F32, experts.Q4_K, experts.Q8_0, experts.MXFP4, experts.F8E4M3, experts.U4}
	for _, t := range types[:size(len(types), 4)] {
		r.family(t.String(), func(r *rig) {
			hidden, down := fitted(t, 128), t
			if t.Block() > 32 { // narrow experts keep host devices quick
				down = experts.Q4_0
			}
			r.invariant(model{
				hidden: hidden, pools: r.unequalPools(6, 4, 3, hidden),
				banks:  []bank{r.bank(6, hidden, 64, t, t, down), r.withBiases(r.bank(2, hidden, 32, t, t, down)), {identity: 2}},
				shared: r.bank(1, hidden, 32, t, t, down), sharedGate: r.values(experts.F32, hidden, 0.1),
			}, size(manyTokens(t), 0))
		})
	}
	r.family("FP8Activations", func(r *rig) {
		m := r.topTwo(128, r.unevenMXFP4(1, 128, 256), r.unevenFP8(2, 128, 256))
		m.fp8 = true
		r.invariant(m, 0)
	})
}

// largeInvariance has rows long enough for a device to split their sums.
func largeInvariance(r *rig) {
	const hidden = 2048
	for _, t := range []experts.Type{experts.BF16, experts.Q4_K} {
		r.alone(t.String(), func(r *rig) {
			rule := router.Router{Experts: 160, TopK: 8, Normalize: router.SumPlus, LogitBias: slices.Concat(filled[float32](6, 2), filled[float32](154, 0))}
			r.invariant(model{
				hidden: hidden, pools: pools{r.rule(rule, experts.BF16, hidden)},
				banks: []bank{r.bank(6, hidden, 512, t), {identity: 154}}, shared: r.bank(1, hidden, 256, t),
			}, 4100)
		})
	}
}

// invariant tests the forms that promise it: the fused one when asked, and on a host device both, asked or not.
// many, unless 0, is the size of a further batch.
func (r *rig) invariant(m model, many int) {
	counts := size([]int{2, 4, 5, 6, 10, 64, 513}, []int{2, 5, 64})
	m.invariant = true
	asked := r.layer(m)
	r.run("asked", func(r *rig) { r.inAnyBatch(m, asked.forms[0], append(counts, many)) })
	if r.dev.OnHost() {
		m.invariant = false
		for i, f := range r.layer(m).forms {
			r.run("unasked,"+f.name, func(r *rig) { r.inAnyBatch(m, f, counts[:len(counts)-i]) })
		}
	}
}

// outcome is all that a pass gave.
type outcome struct {
	y, weights []float32
	ids        []int32
}

// picked runs a batch of the given tokens of a request. A negative pick is NaN, and masked if the crowd is padding.
func (r *rig) picked(m model, f form, from request, picks []int, c crowd) outcome {
	q := request{tokens: len(picks), in: from.in, out: from.out, view: cycle(layouts, len(picks)/2)}
	for _, pick := range picks {
		x, keep := filled(m.hidden, nan), int32(0)
		if pick >= 0 {
			x, keep = from.x[pick*m.hidden:][:m.hidden], 1
		}
		q.x, q.types, q.keep = append(q.x, x...), append(q.types, from.types[max(pick, 0)]), append(q.keep, keep)
	}
	if c != ofPadding {
		q.keep = nil
	}
	s := r.stagePass(m, trial{request: q})
	r.finish(f.Forward(r.Context(), r.stream, s.Batch), nil)
	return outcome{r.readFloats("Output", s.output), r.readFloats("Weights", s.weights), r.readInts("IDs", s.ids)}
}

func (r *rig) inAnyBatch(m model, f form, counts []int) {
	const distinct = 7
	slots := m.pools[0].TopK
	for turn, in := range []experts.Type{experts.F32, experts.BF16} {
		p := r.prepare(m, request{tokens: distinct, with: withTypes, in: in})
		alone := make([]outcome, distinct)
		for t := range alone {
			alone[t] = r.picked(m, f, p.request, []int{t}, ofTokens)
			r.sameIDs(alone[t].ids, p.want.ids[t*slots:][:slots], slots)
		}
		all := slices.Concat(mapped(alone, func(o outcome) []float32 { return o.y })...)
		r.near("each token alone", r.buffer(experts.Wrap(all, distinct, m.hidden)), all, p.y, f.limit(r.dev.Kind()), nil)

		for i, tokens := range counts {
			for j, c := range []crowd{ofTokens, ofPadding, ofNaN} {
				if tokens == 0 || tokens > 64 && (i+j)%2 != turn {
					continue
				}
				r.run(fmt.Sprintf("%v,T%d,among_%s", in, tokens, c), func(r *rig) {
					picks := r.picks(tokens, distinct, c)
					got := r.picked(m, f, p.request, picks, c)
					for t, pick := range picks {
						if pick >= 0 {
							r.sameIDs(got.ids[t*slots:][:slots], alone[pick].ids, slots)
							r.sameBits(fmt.Sprint("Weights at place ", t), []int{1, slots}, got.weights[t*slots:][:slots], alone[pick].weights)
							r.sameBits(fmt.Sprint("Output at place ", t), []int{1, m.hidden}, got.y[t*m.hidden:][:m.hidden], alone[pick].y)
						}
					}
				})
			}
		}
	}
}

// picks draws which of n tokens stands at each place of a batch, with -1 for a crowd that is not of tokens.
func (r *rig) picks(tokens, n int, c crowd) []int {
	picks := filled(tokens, -1)
	for t := range picks {
		if c == ofTokens || t == tokens-1 || tokens > 2 && (t == 0 || t == tokens/2) {
			picks[t] = r.rng.IntN(n)
		}
	}
	return picks
}
