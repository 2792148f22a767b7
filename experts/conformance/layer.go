package conformance

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/router"
)

func testLayer(r *rig) {
	if r.Large {
		r.run("Large", largeLayers)
		r.run("LargeInvariant", largeInvariance)
	}
	for _, design := range designs {
		r.families(design.name, func(r *rig, t experts.Type) { tokenCounts(r, r.layer(design.model(r, t))) })
	}
	r.family("OnlyIdentity", func(r *rig) {
		tokenCounts(r, r.layer(model{hidden: 70, pools: r.pool(router.Router{Experts: 5, TopK: 2}, 70), banks: []bank{{identity: 5}}}))
	})
	r.family("MixedProjections", func(r *rig) { tokenCounts(r, r.layer(mixed(r, floats[1:], floats[1:]))) })
	r.family("MixedBanks", func(r *rig) { tokenCounts(r, r.layer(mixed(r, floats[2:], floats[1:2]))) })
	r.family("MixedWithF32", func(r *rig) { tokenCounts(r, r.layer(mixed(r, floats, floats[:1]))) })
	r.family("Drawn", func(r *rig) { r.draws(drawnLayer) })
	r.families("Grid", fusedGrid)
	r.families("Outputs", layerOutputs)
	r.families("Masks", layerMasks)
	r.families("Decode", decodeBatches)
	r.families("Homes", layerHomes)
	r.families("BadValues", layerErrors)
	r.families("KnownValues", knownLayers)
	r.families("Massive", massiveLayer)
	r.families("NaN", layersOfNaN)
	r.run("Features", layerFeatures)
	r.families("Padding", padding)
	r.families("SameBits", layerReruns)
	r.run("BatchInvariant", batchInvariance)
	r.families("OneStream", layersOnOneStream)
	r.families("ManyStreams", layerOnManyStreams)
}

func (r *rig) pool(rule router.Router, hidden int) pools {
	return pools{r.rule(rule, experts.F32, hidden)}
}

var designs = []struct {
	name  string
	model func(*rig, experts.Type) model
}{
	{"BigAndSmall", bigAndSmall},
	{"Identity", withIdentity},
	{"GatedShared", func(r *rig, t experts.Type) model {
		rule := router.Router{Experts: 12, TopK: 4, Score: router.Sigmoid, Groups: router.Groups{Count: 4, Keep: 2, Top: 2}, Normalize: router.SumPlus, Scale: 2.5}
		return model{
			hidden: 72, pools: r.pool(rule, 72), banks: []bank{r.bank(12, 72, 24, t)},
			shared: r.bank(1, 72, 136, t), sharedGate: r.values(experts.F32, 72, 0.2),
		}
	}},
	{"Biases", func(r *rig, t experts.Type) model {
		rule := router.Router{Experts: 6, TopK: 4, Score: router.Logit, LogitBias: r.values(experts.F32, 6, 1), Normalize: router.SoftmaxOfChosen, MinShare: 0.3}
		limited := gptOSS
		limited.Limit = 1.5 // which values of this size reach
		return model{
			hidden: 96, pools: r.pool(rule, 96), activation: limited,
			banks: []bank{r.withBiases(r.bank(6, 96, 40, t))}, shared: r.withBiases(r.bank(1, 96, 16, t)),
		}
	}},
	{"WeightInput", func(r *rig, t experts.Type) model {
		rule := router.Router{Experts: 6, TopK: 2, Score: router.Logit, Normalize: router.SigmoidOfChosen}
		return model{
			hidden: 64, pools: r.pool(rule, 64), weightInput: true,
			banks: []bank{r.bank(5, 64, 64, t), {identity: 1}}, shared: r.bank(1, 64, 32, t),
		}
	}},
	{"Odd", func(r *rig, t experts.Type) model {
		return model{
			hidden: 67, pools: r.pool(router.Router{Experts: 7, TopK: 3, Normalize: router.SumPlus}, 67),
			banks: []bank{r.bank(3, 67, 65, t), r.withBiases(r.bank(2, 67, 7, t)), r.bank(2, 67, 1, t)}, shared: r.bank(1, 67, 33, t),
		}
	}},
	{"Wide", func(r *rig, t experts.Type) model {
		return model{
			hidden: 328, pools: r.pool(router.Router{Experts: 4, TopK: 2, Normalize: router.SumPlus}, 328),
			banks: []bank{r.bank(2, 328, 520, t), r.bank(2, 328, 264, t)},
		}
	}},
}

// bigAndSmall has a pool and a width for each token type.
func bigAndSmall(r *rig, t experts.Type) model {
	return model{
		hidden: 128, pools: r.unequalPools(6, 4, 2, 128),
		banks: []bank{r.bank(6, 128, 96, t), r.bank(4, 128, 32, t)}, shared: r.bank(1, 128, 64, t),
	}
}

// withIdentity has one pool, in which identity banks lie between the others.
func withIdentity(r *rig, t experts.Type) model {
	return model{
		hidden: 64, pools: r.pool(router.Router{Experts: 20, TopK: 6, Scale: 6, CorrectionBias: r.values(experts.F32, 20, 0.02)}, 64),
		banks: []bank{r.bank(12, 64, 48, t), {identity: 2}, r.bank(3, 64, 16, t), {identity: 3}},
	}
}

func mixed(r *rig, first, second []experts.Type) model {
	reversed := slices.Clone(second)
	slices.Reverse(reversed)
	return model{
		hidden: 80, pools: r.pool(router.Router{Experts: 8, TopK: 3, Normalize: router.SumPlus}, 80),
		banks: []bank{r.bank(5, 80, 72, first...), r.bank(3, 80, 40, reversed...)}, shared: r.bank(1, 80, 24, first...),
	}
}

// manyTokens returns the size of the largest batches. Their plan does not depend on the type, so one pays for it.
func manyTokens(t experts.Type) int {
	if t == experts.BF16 {
		return 2500
	}
	return 300
}

// tokenCounts runs batches on either side of the sizes at which a device changes its plan.
func tokenCounts(r *rig, l bothForms) {
	counts := []int{0, 1, 2, 5, 8, 9, 33, 300}
	switch {
	case testing.Short():
		counts = []int{0, 2, 70}
	case l.hidden > 256:
		counts = []int{0, 1, 2, 5, 8, 9, 33, 140}
	case !slices.Contains(l.forms[0].types, experts.F16) && !slices.Contains(l.forms[0].types, experts.F32):
		counts = append(counts, manyTokens(experts.BF16))
	}
	start := r.rng.IntN(36)
	for i, tokens := range counts {
		r.forward(l, request{tokens: tokens, with: withTypes, hideSlots: i%4 == 3}.varied(start+i))
	}
}

// fusedGrid is the fused rows of ggml's grid. The row of 128 experts has its full size among the large cases.
func fusedGrid(r *rig, t experts.Type) {
	for _, s := range []struct {
		n, k, hidden, width int
		biases              bool
		tokens              []int
	}{
		{16, 16, 32, 32, false, []int{32}},
		{16, 8, 256, 32, false, []int{1}},
		{16, 8, 256, 32, true, []int{1}},
		{128, 8, 128, 48, false, []int{1, 4, size(512, 20)}},
	} {
		if !r.sampled(3) {
			continue
		}
		r.run(fmt.Sprintf("E%d,U%d,H%d,W%d,biases_%t", s.n, s.k, s.hidden, s.width, s.biases), func(r *rig) {
			b := r.bank(s.n, s.hidden, s.width, t)
			if s.biases {
				b = r.withBiases(b)
			}
			l := r.layer(model{hidden: s.hidden, pools: r.pool(router.Router{Experts: s.n, TopK: s.k}, s.hidden), banks: []bank{b}})
			for _, tokens := range s.tokens {
				r.forward(l, request{tokens: tokens}, request{tokens: tokens, replay: s.k},
					request{tokens: tokens, replay: s.k, replayIDs: filled[int32](tokens*s.k, -1)})
			}
		})
	}
}

// layerOutputs crosses the types of input and output with adding and with working in place. Identity
// experts and the shared one read the input late.
func layerOutputs(r *rig, t experts.Type) {
	m := withIdentity(r, t)
	m.shared, m.sharedGate = r.bank(1, m.hidden, 24, t), r.values(experts.F32, m.hidden, 0.2)
	l := r.layer(m)
	for _, tokens := range []int{3, 70} {
		for i := range 24 {
			q := request{tokens: tokens, accumulate: i%2 == 1}.varied(i / 2)
			if q.inPlace = i >= 18; r.sampled(7) || q.inPlace && r.turn%5 == 0 {
				r.forward(l, q)
			}
		}
	}
	r.forward(l, request{tokens: size(manyTokens(t), 9), inPlace: true, accumulate: true, in: experts.BF16},
		request{tokens: 40, accumulate: true, with: withKeep}, request{tokens: 40, inPlace: true, with: withKeep})
}

func layerMasks(r *rig, t experts.Type) {
	m := bigAndSmall(r, t)
	m.banks[1] = r.withBiases(r.bank(3, m.hidden, 32, t))
	m.banks = append(m.banks, bank{identity: 1})
	l := r.layer(m)
	r.forward(l, r.maskedRequests(6, 70)...)
	r.forward(l,
		request{tokens: size(manyTokens(t), 130), with: withTypes | withKeep | withTable | withCapacity, hideSlots: true},
		request{tokens: 7}, request{tokens: 7, replay: 1}, request{tokens: 3, replay: router.MaxTopK, with: withTypes},
		request{tokens: 4, keep: make([]int32, 4)}, request{tokens: 80, keep: make([]int32, 80)},
		request{tokens: 81, table: filled[int32](10, -1)}, request{tokens: 82, table: filled[int32](10, 7)})
}

func layerHomes(r *rig, t experts.Type) {
	for _, shape := range [][2]int{{128, 72}, {67, 33}} {
		hidden, width := shape[0], shape[1]
		m := model{
			hidden: hidden, pools: r.pool(router.Router{Experts: 4, TopK: 2, Normalize: router.SumPlus}, hidden),
			banks: []bank{r.bank(4, hidden, width, t)}, shared: r.bank(1, hidden, width, t),
		}
		for _, m.home = range homes {
			if r.sampled(5) {
				r.run(fmt.Sprintf("%v,H%d,W%d", m.home, hidden, width), func(r *rig) {
					r.forward(r.layer(m), request{tokens: 2}, request{tokens: 75, in: experts.BF16})
				})
			}
		}
	}
}

func layerErrors(r *rig, t experts.Type) {
	l := r.layer(bigAndSmall(r, t))
	for _, tokens := range []int{3, 70} {
		for pair := range slices.Chunk(badRequests(tokens), 2) {
			if r.sampled(3) {
				r.forward(l, pair...)
			}
		}
	}
}

// steady returns experts of width 64 that, for a token of 64 ones, give these values of gate and up, and
// return their activation times down[e].
func steady(t experts.Type, gate, up float32, down ...float32) bank {
	share := func(v float32) float32 { return v / 64 }
	return bank{
		gate: constant(t, 64, 64, filled(len(down), share(gate))...),
		up:   constant(t, 64, 64, filled(len(down), share(up))...),
		down: constant(t, 64, 64, mapped(down, share)...),
	}
}

// returning returns experts that turn a token of 64 ones into the given values: silu(32)/32 is 1 to 14 digits.
func returning(t experts.Type, values ...float32) bank { return steady(t, 32, 1.0/32, values...) }

// known runs one token, alone and in batches, whose slots and result are worked out by hand.
func (r *rig) known(name string, m model, x, logits []float32, want choice, y []float32) {
	m.hidden = len(x)
	r.run(name, func(r *rig) {
		l, one := r.layer(m), request{tokens: 1, x: x, logits: logits, y: y, want: want}
		for _, n := range []int{1, 64, 512}[:size(3, 2)] {
			r.forward(l, one.stretched(n))
		}
	})
}

func knownLayers(r *rig, t experts.Type) {
	ones := filled[float32](64, 1)
	for _, rule := range []router.Router{{}, {Score: router.Sigmoid, Normalize: router.SumPlus}} {
		rule.Experts, rule.TopK, rule.Scale = 2, 2, 2.5
		r.known(fmt.Sprintf("scale_once,normalize%d", rule.Normalize), model{pools: pools{rule}, banks: []bank{returning(t, 1, 1)}, shared: returning(t, 10)},
			ones, []float32{1, 1}, choice{ids: []int32{0, 1}, weights: []float32{1.25, 1.25}}, filled[float32](64, 12.5))
	}
	zero := pools{{Experts: 4, TopK: 2, Scale: 6, CorrectionBias: []float32{0, 0, 1, 1}}}
	for i, used := range []bank{returning(t, 1, 1), steady(t, nan, nan, nan, nan)} {
		r.known([]string{"identity_is_scaled", "identity_runs_no_expert"}[i], model{pools: zero, banks: []bank{used, {identity: 2}}},
			ramp(64, 1), logs(0.25, 0.25, 0.3, 0.2), choice{ids: []int32{2, 3}, weights: []float32{1.8, 1.2}}, ramp(64, 3))
	}
	single, only := pools{{Experts: 1, TopK: 1}}, choice{ids: []int32{0}, weights: []float32{1}}
	r.known("limit_in_both", model{pools: single, banks: []bank{steady(t, 20, -20, 1)}, shared: steady(t, 20, -20, 2), activation: experts.Activation{Limit: 10}},
		ones, []float32{0}, only, filled[float32](64, 3*-99.99546))
	// A weight of 1/2 on the input gives silu(32)·2; on the output it would give silu(64)·4/2.
	r.known("weight_on_input", model{pools: pools{{Experts: 1, TopK: 1, Score: router.Sigmoid}}, banks: []bank{steady(t, 64, 4, 1)}, weightInput: true},
		ones, []float32{0}, choice{ids: []int32{0}, weights: []float32{0.5}}, filled[float32](64, 64))
	layerBeyondF16(r, bank{gate: constant(t, 64, 256, 0x1p-10), up: constant(t, 64, 256, 0x1p-10), down: constant(t, 256, 64, 0x1p-10)})
}

// layerBeyondF16 takes one expert of width 64 whose weights are all 2^-10. Gate and up are x/1024, and the
// result is their product over 16.
func layerBeyondF16(r *rig, b bank) {
	m, only := model{pools: pools{{Experts: 1, TopK: 1}}, banks: []bank{b}}, choice{ids: []int32{0}, weights: []float32{1}}
	r.known("input_beyond_f16", m, spikes(1, 256, 1e5), []float32{0}, only, filled[float32](256, 596.04645))
	r.known("activation_beyond_f16", m, spikes(1, 256, 0x1p21), []float32{0}, only, filled[float32](256, 0x1p18))
}

// padding holds real tokens to the same bits whether the tokens after them are zero or NaN.
func padding(r *rig, t experts.Type) {
	const used = 5
	l := r.layer(bigAndSmall(r, t))
	p := r.prepare(l.model, request{tokens: used})
	for _, tokens := range []int{8, 128} {
		for _, f := range l.forms {
			r.run(fmt.Sprintf("T%d/%s", tokens, f.name), func(r *rig) {
				var results [][]float32
				for _, fill := range []float32{0, nan} {
					q := p
					q.tokens, q.x = tokens, slices.Concat(p.x, filled((tokens-used)*l.hidden, fill))
					s := r.stagePass(l.model, q)
					r.ranLayer(f, r.finish(f.Forward(r.Context(), r.stream, s.Batch), nil))
					results = append(results, r.readFloats("Output", s.output)[:len(p.y)])
					r.near(fmt.Sprintf("padded with %g: Output", fill), s.Output, results[len(results)-1], p.y, f.limit(r.dev.Kind()), nil)
				}
				r.sameBits("padded with NaN", []int{used, l.hidden}, results[1], results[0])
			})
		}
	}
}

// layerReruns sums slots of 2^27, 1 and -2^27, so that any change in their order shows.
// The three types make a hundred runs between them.
func layerReruns(r *rig, t experts.Type) {
	l := r.layer(model{hidden: 64, pools: pools{{Experts: 8, TopK: 8}}, banks: []bank{steady(t, 64, 64, 0x1p15, 0x1p-12, -0x1p15, 1, 0x1p-12, 0x1p14, 0x1p-10, -0x1p14)}})
	for _, tokens := range []int{4, 64} {
		q := trial{request: request{
			tokens: tokens, in: experts.F32, out: experts.F32, x: filled[float32](tokens*64, 1),
			replay: 8, replayIDs: r.ids(tokens, 8, 8), replayWeights: filled[float32](tokens*8, 1),
		}}
		for _, f := range l.forms {
			r.run(fmt.Sprintf("T%d/%s", tokens, f.name), func(r *rig) {
				s := r.stagePass(l.model, q)
				var first []float32
				for run := range size(34, 3) {
					r.reset(s.output)
					r.finish(f.Forward(r.Context(), r.stream, s.Batch), nil)
					got := r.readFloats("Output", s.output)
					if run == 0 {
						first = got
						// The sum is 4102, and each of seven float32 additions may be off by 8.
						r.near("Output", s.Output, got, filled[float32](len(got), 4102), 56.0/4102, nil)
					}
					r.sameBits(fmt.Sprintf("run %d", run+1), s.Output.Shape(), got, first)
				}
			})
		}
	}
}

// layersOnOneStream queues passes of two layers, which share the stream's scratch, and only then waits.
func layersOnOneStream(r *rig, t experts.Type) {
	layers := []bothForms{r.layer(bigAndSmall(r, t)), r.layer(withIdentity(r, t))}
	var jobs []job
	for form := range 2 {
		for i, tokens := range []int{1, size(400, 40), 3, 2, 90, 1, 5, 33}[:size(8, 3)] {
			l := cycle(layers, i)
			jobs = append(jobs, r.job(l, l.forms[form], request{tokens: tokens, with: withTypes}.varied(i)))
		}
	}
	report := r.finish(r.queue(r.stream, jobs), nil)
	r.checkJobs(jobs, report)
}

func layerOnManyStreams(r *rig, t experts.Type) {
	l := r.layer(bigAndSmall(r, t))
	streams := make([]*experts.Stream, size(4, 2))
	jobs := make([][]job, len(streams))
	for i := range streams {
		var err error
		streams[i], err = r.dev.NewStream()
		r.own(streams[i], err)
		for j, tokens := range []int{1 + i, 100 + i, 100 - i, 2 + i}[:size(4, 2)] {
			jobs[i] = append(jobs[i], r.job(l, cycle(l.forms, i+j), request{tokens: tokens, with: withTypes}))
		}
	}
	r.finish(nil, nil) // the other streams do not wait for this one's uploads
	var running sync.WaitGroup
	errs, reports := make([]error, len(streams)), make([]experts.Report, len(streams))
	for i, stream := range streams {
		running.Go(func() {
			err := r.queue(stream, jobs[i])
			reports[i], errs[i] = stream.Sync()
			errs[i] = errors.Join(err, errs[i])
		})
	}
	running.Wait()
	r.ok(errors.Join(errs...))
	for i, report := range reports {
		r.run(fmt.Sprint("stream", i), func(r *rig) { r.checkJobs(jobs[i], report) })
	}
}

// job is a pass that is ready to be queued.
type job struct {
	form   form
	pass   trial
	staged staged
}

func (r *rig) job(l bothForms, f form, q request) job {
	p := r.prepare(l.model, q)
	return job{f, p, r.stagePass(l.model, p)}
}

func (r *rig) queue(stream *experts.Stream, jobs []job) (err error) {
	for _, j := range jobs {
		err = errors.Join(err, j.form.Forward(r.Context(), stream, j.staged.Batch))
	}
	return err
}

func (r *rig) checkJobs(jobs []job, report experts.Report) {
	for i, j := range jobs {
		r.run(fmt.Sprintf("pass%d,%s,%v", i, j.form.name, j.pass.request), func(r *rig) { r.checkPass(j.form, j.staged, j.pass, report) })
	}
	r.ranLayer(jobs[len(jobs)-1].form, report)
}
