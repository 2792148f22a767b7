package cli

import (
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/moe/moe"
	"github.com/moe/moe/cli/internal/parity"
	"github.com/moe/moe/experts"
	"github.com/moe/moe/models/tensorfile"
	"github.com/moe/moe/router"
)

// checked returns the stages ids, weights and output, having held the exit status to them.
func checked(t *testing.T, model, dump string, flags ...string) []parity.Stage {
	t.Helper()
	o := invoke(t, append([]string{"check", model, dump, "--json"}, flags...)...)
	r := decode[checkReport](t, o.out)
	faulty := slices.ContainsFunc(r.Stages, func(s parity.Stage) bool { return s.Verdict == parity.Fault })
	assert.Equal(t, !faulty, r.OK)
	assert.Equal(t, map[bool]int{true: statusFailure}[faulty], o.status, o.err)
	require.Len(t, r.Stages, 3)
	return r.Stages
}

func verdicts(stages []parity.Stage) []parity.Verdict {
	return []parity.Verdict{stages[0].Verdict, stages[1].Verdict, stages[2].Verdict}
}

var allMatch = []parity.Verdict{parity.Match, parity.Match, parity.Match}

// port is an implementation of a fixture's layer that a test spoils.
type port struct {
	t    *testing.T
	spec experts.Spec
	in   moe.Input
	dump tensors
}

func newPort(t *testing.T, model string) *port {
	t.Helper()
	layer, err := layerFlags{}.load(model)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, layer.Close()) })
	p := &port{t: t, spec: layer.spec, dump: readTensors(t, caseOf(model))}
	p.in.X = p.dump.floats(t, "input")
	if _, ok := p.dump["token_type"]; ok {
		p.in.Types = p.dump.ints(t, "token_type")
	}
	return p
}

func (p *port) run() *moe.Result {
	layer, err := moe.New(nil, p.spec)
	require.NoError(p.t, err)
	r, err := layer.Run(p.t.Context(), p.in)
	require.NoError(p.t, err)
	require.NoError(p.t, layer.Close())
	return r
}

// finish runs the port and returns its dump.
func (p *port) finish() tensors {
	r := p.run()
	p.dump["input"] = tensorfile.FromFloat32s("input", p.in.X, r.Tokens, p.spec.Hidden)
	p.dump["output"] = tensorfile.FromFloat32s("output", r.Y, r.Tokens, p.spec.Hidden)
	p.dump["ids"] = tensorfile.FromInt32s("ids", r.IDs, r.Tokens, r.Slots)
	p.dump["weights"] = tensorfile.FromFloat32s("weights", r.Weights, r.Tokens, r.Slots)
	return p.dump
}

// reslot replays the router's choice after a change to each slot.
func (p *port) reslot(change func(id *int32, weight *float32)) {
	r := p.run()
	for i := range r.IDs {
		change(&r.IDs[i], &r.Weights[i])
	}
	p.in.ReplayIDs, p.in.ReplayWeights = r.IDs, r.Weights
}

func (p *port) router() *router.Router { return &p.spec.Routers[0] }

// leakBias weights each slot by its score plus its bias.
func (p *port) leakBias() {
	right := *p.router()
	p.router().Normalize, p.router().Scale = router.Unnormalized, 1
	p.reslot(func(id *int32, weight *float32) { *weight += right.CorrectionBias[*id] })
	for weights := range slices.Chunk(p.in.ReplayWeights, right.TopK) {
		var sum float32
		for _, w := range weights {
			sum += w
		}
		for i := range weights {
			weights[i] *= right.Scale / map[bool]float32{true: 1, false: sum}[right.Normalize == router.Unnormalized]
		}
	}
}

func (p *port) eachExpert(change func(*experts.Expert)) {
	for i := range p.spec.Banks[0].Experts {
		change(&p.spec.Banks[0].Experts[i])
	}
}

func TestCheckPassesTheFixturesWithSlotsInAnyOrder(t *testing.T) {
	onEachDevice(t, func(t *testing.T, device string) {
		for _, model := range []string{ernieVL, longcat, fixture("deepseek_v3")} {
			dump := readTensors(t, caseOf(model))
			ids, weights, slots := dump.ints(t, "ids"), dump.floats(t, "weights"), dump["ids"].Shape[1]
			for i := 0; i < len(ids); i += slots {
				slices.Reverse(ids[i : i+slots])
				slices.Reverse(weights[i : i+slots])
			}
			dump.setInts("ids", ids)
			dump.setFloats("weights", weights)
			assert.Equal(t, allMatch, verdicts(checked(t, model, dump.save(t), "--device", device)))
			assert.Equal(t, []parity.Verdict{parity.Absent, parity.Match, parity.Absent}, verdicts(checked(t, model, dump.save(t, "ids", "output"), "--device", device)))
		}
	})
}

func TestCheckRecognisesPortingMistakes(t *testing.T) {
	const ids, weights, output = 0, 1, 2
	for _, test := range []struct {
		model string
		stage int
		cause string
		spoil func(*port)
	}{
		{"deepseek_v3", ids, "correction bias is left out", func(p *port) { p.router().CorrectionBias = nil }},
		{"deepseek_v3", ids, "added to the logits", func(p *port) { p.router().LogitBias, p.router().CorrectionBias = p.router().CorrectionBias, nil }},
		{"deepseek_v3", ids, "groups are ignored", func(p *port) { p.router().Groups = router.Groups{} }},
		{"deepseek_v3", ids, "ranked by their best score", func(p *port) { p.router().Groups.Top = 1 }},
		{"deepseek_v2", ids, "ranked by the sum", func(p *port) {
			p.router().Groups.Top = 2
			p.in, _ = randomInput(p.spec, 64, 1) // the fixture's few tokens rank their groups alike either way
		}},
		{"deepseek_v3", ids, "scores are a softmax", func(p *port) { p.router().Score = router.Softmax }},
		{"ernie4_5_moe", ids, "scores are sigmoids", func(p *port) { p.router().Score = router.Sigmoid }},
		{"gpt_oss", ids, "router's product is left out", func(p *port) { p.router().LogitBias = nil }},
		{"ernie4_5_vl_moe", ids, "token types are ignored", func(p *port) { p.in.Types = nil }},

		{"deepseek_v3", weights, "bias leaks into the weights", (*port).leakBias},
		{"longcat_flash", weights, "bias leaks into the weights", (*port).leakBias},
		{"mixtral", weights, "normalisation is missing", func(p *port) { p.router().Normalize = router.Unnormalized }},
		{"olmoe", weights, "normalisation is wrong: the chosen scores are divided by their sum", func(p *port) { p.router().Normalize = router.SumAtLeast }},
		{"mixtral", weights, "normalisation is wrong: the chosen scores are put through a softmax", func(p *port) { p.router().Normalize = router.SoftmaxOfChosen }},
		{"olmoe", weights, "come from the logits", func(p *port) { p.router().Score = router.Logit }},
		{"mixtral", weights, "come from sigmoids", func(p *port) { p.router().Score = router.Sigmoid }},
		{"longcat_flash", weights, "scale of 6 is missing", func(p *port) { p.router().Scale = 1 }},
		{"longcat_flash", weights, "scale of 6 is applied twice", func(p *port) { p.router().Scale = 36 }},

		{"ernie4_5_vl_moe", output, "shared expert is left out", func(p *port) { p.spec.Shared = nil }},
		{"qwen2_moe", output, "shared expert's gate is left out", func(p *port) { p.spec.SharedGate = nil }},
		{"llama4", output, "belong on their inputs", func(p *port) { p.spec.WeightInput = false }},
		{"qwen2_moe", output, "belong on their outputs", func(p *port) { p.spec.WeightInput = true }},
		{"gpt_oss", output, "limit is not applied", func(p *port) { p.spec.Activation.Limit = 0 }},
		{"gpt_oss", output, "plain SwiGLU", func(p *port) { p.spec.Activation = experts.Activation{} }},
		{"gpt_oss", output, "biases are left out", func(p *port) {
			p.eachExpert(func(e *experts.Expert) { e.Gate.Bias, e.Up.Bias, e.Down.Bias = nil, nil, nil })
		}},
		{"mixtral", output, "gate and up are swapped", func(p *port) { p.eachExpert(func(e *experts.Expert) { e.Gate, e.Up = e.Up, e.Gate }) }},
	} {
		t.Run(test.model+" "+test.cause, func(t *testing.T) {
			p := newPort(t, fixture(test.model))
			test.spoil(p)
			dump := p.finish()
			stages := checked(t, fixture(test.model), dump.save(t))
			assert.Equal(t, allMatch[:test.stage], verdicts(stages)[:test.stage])
			assert.Contains(t, stages[test.stage].Cause, test.cause)
			assert.Contains(t, checked(t, fixture(test.model), dump.save(t, "ids", "weights"))[output].Cause, test.cause, "from the output alone")
		})
	}
}

func TestCheckRecognisesMistakesAfterRightRouting(t *testing.T) {
	reslotted := func(change func(id *int32, weight *float32)) func(*port) []float32 {
		return func(p *port) []float32 {
			p.reslot(change)
			return p.run().Y
		}
	}
	plus := func(factor float32, term func(*port) []float32) func(*port) []float32 {
		return func(p *port) []float32 {
			y := p.run().Y
			for i, v := range term(p) {
				y[i] += factor * v
			}
			return y
		}
	}
	shared := reslotted(func(id *int32, _ *float32) { *id = -1 })
	identityTimes := func(factor float32) func(*port) []float32 {
		return reslotted(func(id *int32, w *float32) { *w *= map[bool]float32{true: factor, false: 1}[*id >= 8] })
	}
	for cause, test := range map[string]struct {
		model  string
		output func(*port) []float32
	}{
		"identity slots are left out":     {longcat, identityTimes(0)},
		"scale misses the identity slots": {longcat, identityTimes(1.0 / 6)},
		"scale of 6 is applied twice":     {longcat, reslotted(func(_ *int32, w *float32) { *w *= 6 })},
		"weights are not applied":         {mixtral, reslotted(func(_ *int32, w *float32) { *w = 1 })},
		"shared expert is added twice":    {ernieVL, plus(1, shared)},
		"applied to the shared expert":    {fixture("deepseek_v3"), plus(1.5, shared)},
		"residual":                        {mixtral, plus(1, func(p *port) []float32 { return p.in.X })},
	} {
		p := newPort(t, test.model)
		p.dump.setFloats("output", test.output(p))
		stages := checked(t, test.model, p.dump.save(t))
		assert.Equal(t, []parity.Verdict{parity.Match, parity.Match, parity.Fault}, verdicts(stages), cause)
		assert.Contains(t, stages[2].Cause, cause)
	}
}

func TestCheckNamesTwoMistakesInTheWeights(t *testing.T) {
	p := newPort(t, fixture("deepseek_v3"))
	p.router().Normalize, p.router().Scale = router.Unnormalized, 1
	assert.Regexp(t, "normalisation is missing.*, and the scale of 2.5 is missing", checked(t, fixture("deepseek_v3"), p.finish().save(t))[1].Cause)
}

func TestCheckRecognisesOtherNumberings(t *testing.T) {
	local := inPools(t).save(t)
	assert.Equal(t, allMatch, verdicts(checked(t, ernieVL, local, "--pool-ids")))
	assert.Contains(t, checked(t, ernieVL, local)[0].Cause, "pass --pool-ids")
	assert.Contains(t, checked(t, ernieVL, caseOf(ernieVL), "--pool-ids")[0].Cause, "leave out --pool-ids")

	p := newPort(t, longcat)
	p.reslot(func(id *int32, _ *float32) { *id = map[bool]int32{true: -1, false: *id}[*id >= 8] })
	assert.Contains(t, checked(t, longcat, p.finish().save(t))[0].Cause, "identity experts are masked")

	p = newPort(t, mixtral)
	p.router().TopK = 3
	assert.Equal(t, "top-k is 3, but the model's is 2", checked(t, mixtral, p.finish().save(t))[0].Cause)
}

func TestCheckNamesTheFirstTokenAndInventsNoCause(t *testing.T) {
	for stage, name := range []string{"ids", "weights", "output"} {
		dump := readTensors(t, caseOf(mixtral))
		width := dump[name].Shape[1]
		if name == "ids" {
			ids := dump.ints(t, name)
			ids[4*width], ids[7*width] = math.MinInt32, ids[7*width+1]
			dump.setInts(name, ids)
		} else {
			values := dump.floats(t, name)
			values[4*width], values[7*width] = float32(math.NaN()), 50
			dump.setFloats(name, values)
		}
		got := checked(t, mixtral, dump.save(t))[stage]
		assert.Equal(t, []int{4, 7}, got.Tokens, name)
		assert.Empty(t, got.Cause, name)
		o := invoke(t, "check", mixtral, dump.save(t))
		assert.Regexp(t, name+` +fault +in 2 of \d+ tokens; first token 4: `, o.out)
		assert.Contains(t, o.err, "first fault in "+name+", at token 4")
	}
}

func TestCheckTellsANearTieFromAFault(t *testing.T) {
	// A tiny input makes all the scores nearly equal, and this port takes the third expert instead of the second.
	dumpAt := func(size float32) tensors {
		p := newPort(t, mixtral)
		for i := range p.in.X {
			p.in.X[i] *= size
		}
		p.router().Banned = []int{int(p.run().IDs[1])}
		p.in.X = p.in.X[:p.spec.Hidden]
		return p.finish()
	}
	tied := dumpAt(1e-6)
	stages := checked(t, mixtral, tied.save(t))
	assert.Equal(t, []parity.Verdict{parity.NearTie, parity.Match, parity.Match}, verdicts(stages))
	assert.Equal(t, []int{0}, stages[0].Tokens)
	assert.Equal(t, []parity.Verdict{parity.NearTie, parity.Absent, parity.Match}, verdicts(checked(t, mixtral, tied.save(t, "ids", "weights"))))

	apart := dumpAt(1e-2).save(t)
	assert.Equal(t, parity.Fault, checked(t, mixtral, apart)[0].Verdict)
	assert.Equal(t, parity.NearTie, checked(t, mixtral, apart, "--tie", "0.01")[0].Verdict)
}

func TestCheckAllowsForTheRoundingOfSixteenBitWeights(t *testing.T) {
	dump := readTensors(t, caseOf(mixtral))
	weights := dump.floats(t, "weights")
	rounded := tensorfile.Tensor{Name: "weights", DType: "BF16", Shape: dump["weights"].Shape, Data: make([]byte, 2*len(weights))}
	require.NoError(t, experts.BF16.Encode(rounded.Data, weights))
	dump["weights"] = rounded
	assert.Equal(t, allMatch, verdicts(checked(t, mixtral, dump.save(t))))

	dump.setFloats("weights", dump.floats(t, "weights"))
	assert.Equal(t, allMatch, verdicts(checked(t, mixtral, dump.save(t))), "the values show the type, whatever they are stored as")
}

func TestCheckRefusesDumpsThatItCannotCompare(t *testing.T) {
	dump := readTensors(t, caseOf(mixtral))
	refuse(t, statusFailure, "none of the tensors", "check", mixtral, dump.save(t, "ids", "weights", "output"))
	refuse(t, statusFailure, `no tensor "input"`, "check", mixtral, dump.save(t, "input"))
	dump["weights"] = tensorfile.FromFloat32s("weights", []float32{1}, 1, 1)
	refuse(t, statusFailure, `"weights" has the shape [1 1]`, "check", mixtral, dump.save(t))
	empty := tensors{"input": tensorfile.FromFloat32s("input", nil, 0, 96), "ids": tensorfile.FromInt32s("ids", nil, 0, 2)}
	refuse(t, statusFailure, "no tokens", "check", ernieVL, empty.save(t))
}
