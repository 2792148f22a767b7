package cuda

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/kernels"
	"github.com/moe/moe/mask"
	"github.com/moe/moe/router"
)

var (
	hopper = hardware{kernels.Hopper, 132, defaultTuning}
	ampere = hardware{kernels.Portable, 108, defaultTuning}
)

// unread is memory that nothing may touch. It stands for weights and buffers of any size.
func unread(t experts.Type, shape ...int) experts.Buffer {
	block := &memory{pointer: 1 << 20}
	block.size.Store(maxInt)
	return must(experts.NewBuffer(block, t, shape...))
}

// sketch describes a layer and a batch.
type sketch struct {
	hidden, width, experts, topK int
	gate, up, down               experts.Type // no gate if 0
	rank                         int          // of an update to each quantized matrix
	plan                         func(*experts.Plan)

	tokens int
	input  experts.Type
	batch  func(*experts.Batch)
}

var qwen3 = sketch{hidden: 2048, width: 768, experts: 128, topK: 8, gate: experts.BF16, up: experts.BF16, down: experts.BF16, input: experts.BF16}

func (k sketch) group(count int) experts.Group {
	e := experts.Expert{Up: experts.Matrix{Weights: unread(k.up, k.width, k.hidden)}, Down: experts.Matrix{Weights: unread(k.down, k.hidden, k.width)}}
	if k.gate != 0 {
		e.Gate.Weights = unread(k.gate, k.width, k.hidden)
	}
	for _, m := range []*experts.Matrix{&e.Gate, &e.Up, &e.Down} {
		if k.rank > 0 && m.Weights.Type().Quantized() {
			m.LowRank = &experts.LowRank{A: unread(experts.BF16, k.rank, m.Weights.Dim(1)), B: unread(experts.BF16, m.Weights.Dim(0), k.rank)}
		}
	}
	return experts.Group{Experts: slices.Repeat([]experts.Expert{e}, count)}
}

func (k sketch) call(h *hardware) layerCall {
	routed := k.group(k.experts)
	routed.IDs = mask.Range{Hi: int32(k.experts)}
	plan := experts.Plan{Hidden: k.hidden, IDs: k.experts, Routers: []router.Router{{Experts: k.experts, TopK: k.topK}}, Groups: []experts.Group{routed}}
	if k.plan != nil {
		k.plan(&plan)
	}
	f, _ := outlineLayer(plan)
	f.routing.hidden = k.hidden
	for p, span := range f.projections() {
		p.table = pointer(1 + span.projection)
	}
	batch := experts.Batch{Input: unread(k.input, k.tokens, k.hidden), Output: unread(experts.F32, k.tokens, k.hidden)}
	if k.batch != nil {
		k.batch(&batch)
	}
	return h.layerCall(f, new(viewsOf(&batch, &f.routing, k.tokens)))
}

// scheduled returns the launches of a call's last part.
func scheduled(h *hardware, c *layerCall, scratchBytes int) *schedule {
	tokens, needed := c.cut(scratchBytes, c.need)
	first := (c.tokens - 1) / tokens * tokens
	s := &schedule{hardware: h, scratch: needed.place(1 << 30)}
	c.schedule(s, part{first, c.tokens - first})
	return s
}

func (s *schedule) String() string {
	var names []string
	for _, l := range s.launches {
		names = append(names, l.kernel.name)
	}
	return strings.Join(names, " ")
}

func arguments[P any](s *schedule, launch int) *P {
	return (*P)(unsafe.Pointer(&s.params[s.launches[launch].firstWord]))
}

func withShared(k sketch, change func(*experts.Group)) func(*experts.Plan) {
	return func(p *experts.Plan) {
		shared := k.group(1)
		shared.Always = true
		change(&shared)
		p.Groups = append(p.Groups, shared)
	}
}

func withNorms(routerEpsilon float32) func(*sketch) {
	return func(k *sketch) {
		k.plan = func(p *experts.Plan) {
			p.RouterNorm, p.Before = &experts.Norm{Epsilon: routerEpsilon}, []experts.Step{{Norm: &experts.Norm{Epsilon: 1e-6}}}
		}
	}
}

func replay(k *sketch, weights bool) {
	k.batch = func(b *experts.Batch) {
		if b.ReplayIDs = unread(experts.I32, b.Input.Dim(0), k.topK); weights {
			b.ReplayWeights = unread(experts.F32, b.Input.Dim(0), k.topK)
		}
	}
}

func TestALayerTakesTheseLaunches(t *testing.T) {
	quantized := func(k *sketch) { k.gate, k.up, k.down = experts.Q4_K, experts.Q4_K, experts.Q4_K }
	updated := func(k *sketch) { quantized(k); k.rank = 16 }
	const one, few, narrow, grouped = oneLaunchName, "cuda/few-tokens", "cuda/grouped-narrow", "cuda/grouped-hopper"
	for _, c := range []struct {
		name       string
		gpu        *hardware
		tokens     int
		change     func(*sketch)
		path, want string
	}{
		{"decode", &hopper, 1, nil, one, "one_launch"},
		{"four tokens", &hopper, 4, nil, one, "one_launch"},
		{"too many weights for one launch", &hopper, 5, nil, narrow, "logits_16x8 select_experts sort_slots grouped_narrow combine_rows"},
		{"prefill", &hopper, 4096, nil, grouped, "logits_64x64x6 select_experts count_slots sort_slots grouped_pairs combine_rows"},
		{"quantized prefill", &hopper, 4096, quantized, grouped, "logits_64x64x6 select_experts count_slots sort_slots grouped combine_rows"},
		{"float32 prefill", &hopper, 4096, func(k *sketch) { k.input = experts.F32 }, grouped,
			"logits_split_128x32x7 select_experts count_slots sort_slots grouped_pairs combine_rows"},
		{"portable decode", &ampere, 1, nil, few, "logits_16x8 few_product few_sum"},
		{"portable batch", &ampere, 64, nil, "cuda/grouped-portable", "logits_16x8 select_experts sort_slots grouped grouped combine_rows"},
		{"quantized decode", &hopper, 1, quantized, few, "logits_16x8 few_product few_sum"},
		{"decode with updates", &hopper, 1, updated, few, "logits_16x8 select_experts reduce_thin few_product reduce_thin few_sum"},
		{"batch with updates", &hopper, 64, updated, narrow,
			"logits_16x8 select_experts sort_slots reduce_thin grouped_narrow reduce_thin grouped_narrow combine_rows"},
		{"prefill with updates", &hopper, 4096, updated, grouped,
			"logits_64x64x6 select_experts count_slots sort_slots reduce_tiles grouped reduce_tiles grouped combine_rows"},
		{"f16 decode", &hopper, 1, func(k *sketch) { k.gate, k.up, k.down = experts.F16, experts.F16, experts.F16 }, one, "one_launch_any"},
		{"f16 down alone", &hopper, 1, func(k *sketch) { k.down = experts.F16 }, few, "logits_16x8 few_product stage_rows few_sum"},
		{"float32 input", &hopper, 1, func(k *sketch) { k.input = experts.F32 }, one, "one_launch_any"},
		{"portable float32 input", &ampere, 1, func(k *sketch) { k.input = experts.F32 }, few, "logits_any_16x8 few_product few_sum"},
		{"float32 down", &hopper, 1, func(k *sketch) { k.down = experts.F32 }, "cuda/plain", "logits_16x8 few_product sort_slots plain combine_rows"},
		{"f16 needs scaled rows", &hopper, 200, func(k *sketch) { k.gate, k.up, k.down, k.input = experts.F16, experts.F16, experts.F16, experts.F16 }, grouped,
			"logits_any_16x8 select_experts count_slots sort_slots grouped stage_rows grouped combine_rows"},
		{"but not in narrow items", &hopper, 64, func(k *sketch) { k.gate, k.up, k.down, k.input = experts.F16, experts.F16, experts.F16, experts.F16 }, narrow,
			"logits_any_16x8 select_experts sort_slots grouped_narrow combine_rows"},
		{"gate and up of two types", &hopper, 64, func(k *sketch) { k.gate = experts.Q8_0 }, narrow,
			"logits_16x8 select_experts sort_slots grouped_narrow sort_slots grouped_narrow activate_rows sort_slots grouped_narrow combine_rows"},
		{"ungated decode", &hopper, 1, func(k *sketch) { k.gate = 0 }, one, "one_launch_any"},
		{"gelu decode", &hopper, 1, func(k *sketch) { k.plan = func(p *experts.Plan) { p.Groups[0].Activation.Function = experts.GELU } }, one, "one_launch_any"},
		{"capped logits", &hopper, 1, func(k *sketch) { k.plan = func(p *experts.Plan) { p.Routers[0].LogitCap = 30 } }, one, "one_launch_any"},
		{"decode of replayed ids alone", &hopper, 1, func(k *sketch) { replay(k, false) }, one, "one_launch_any"},
		{"ungated batch", &hopper, 64, func(k *sketch) { k.gate = 0 }, narrow, "logits_16x8 select_experts sort_slots grouped_narrow combine_rows"},
		{"a like shared expert", &hopper, 1, func(k *sketch) { k.plan = withShared(*k, func(*experts.Group) {}) }, one, "one_launch"},
		{"a shared expert with its own activation", &hopper, 1, func(k *sketch) { k.plan = withShared(*k, func(g *experts.Group) { g.Activation.Limit = 7 }) }, few,
			"logits_16x8 few_product few_product few_product few_product combine_rows"},
		{"a shared expert alone gets every token", &hopper, 100, func(k *sketch) {
			replay(k, true)
			k.plan = func(p *experts.Plan) { withShared(*k, func(*experts.Group) {})(p); *p = p.Subset(p.Groups[1]) }
		}, grouped, "select_experts sort_slots grouped combine_rows"},
		{"two norms", &hopper, 1, withNorms(1e-6), one, "normalize_rows logits_16x8 one_launch"},
		{"two norms with two epsilons", &hopper, 64, withNorms(1e-5), narrow,
			"normalize_rows normalize_rows logits_16x8 select_experts sort_slots grouped_narrow combine_rows"},
		{"capacity", &hopper, 1, func(k *sketch) { k.batch = func(b *experts.Batch) { b.Capacity = 1 } }, few,
			"logits_16x8 select_experts mask_capacity few_product few_sum"},
		{"batch invariance", &hopper, 1, func(k *sketch) { k.plan = func(p *experts.Plan) { p.BatchInvariant = true } }, grouped,
			"logits_16x8 select_experts sort_slots grouped combine_rows"},
		{"replayed slots", &ampere, 1, func(k *sketch) { replay(k, true) }, few, "few_product few_sum"},
		{"replayed ids alone", &ampere, 1, func(k *sketch) { replay(k, false) }, few, "logits_16x8 select_experts few_product few_sum"},
		{"no routers", &ampere, 1, func(k *sketch) {
			replay(k, true)
			k.plan = func(p *experts.Plan) { p.Routers = nil }
		}, few, "few_product few_sum"},
	} {
		k := qwen3
		if k.tokens = c.tokens; c.change != nil {
			c.change(&k)
		}
		call := k.call(c.gpu)
		assert.Equal(t, c.path, call.pathName, c.name)
		assert.Equal(t, c.want, scheduled(c.gpu, &call, maxInt).String(), c.name)
	}
}

func TestAPartKeepsItsBatchsPathAndStartsAtItsOwnRows(t *testing.T) {
	k := qwen3
	k.tokens = 9
	c := k.call(&hopper)
	s := scheduled(&hopper, &c, new(c.need(2)).total())
	require.Equal(t, "logits_16x8 select_experts sort_slots grouped_narrow combine_rows", s.String())
	selection, sum := arguments[selectParams](s, 1), arguments[combineParams](s, 4)
	assert.Equal(t, [2]int32{8, 1}, [2]int32{selection.firstToken, selection.slots.tokens})
	assert.Equal(t, c.batch.input.data+8*2*2048, arguments[groupedParams](s, 3).products[0].in.data)
	assert.Equal(t, c.batch.output.data+8*4*2048, sum.out.data)
	assert.True(t, sum.factors.present())
	assert.Equal(t, selection.factors, sum.factors)
}

func TestPartsTakeTheWholeBatchsLogitsKernel(t *testing.T) {
	k := qwen3
	for _, k.tokens = range []int{300, 4096, 20000} {
		c := k.call(&hopper)
		assert.Same(t, scheduled(&hopper, &c, maxInt).launches[0].kernel, scheduled(&hopper, &c, leastScratch).launches[0].kernel, k.tokens)
	}
}

func randomSketch(random *rand.Rand) sketch {
	pick := func(values ...int) int { return values[random.IntN(len(values))] }
	k := sketch{
		hidden: pick(33, 64, 256, 7168), width: pick(1, 20, 256, 16384), experts: pick(1, 8, 8, 8, 40, 40, 40, 400),
		tokens: pick(1, 1, 2, 4, 6, 7, 200, 5000, 1<<22), input: experts.Type(pick(int(experts.F32), int(experts.F16), int(experts.BF16))),
	}
	k.topK = min(k.experts, pick(1, 2, 8, 33))
	types := []experts.Type{experts.F32, experts.F16, experts.BF16, experts.BF16}
	if k.hidden%256 == 0 && k.width%256 == 0 {
		types = append(types, experts.Q4_K, experts.Q8_0, experts.F8E4M3, experts.F8E4M3)
	}
	retype := func(k *sketch) {
		k.up = types[random.IntN(len(types))]
		k.gate, k.down = k.up, k.up
		switch other := types[random.IntN(len(types))]; random.IntN(6) {
		case 0:
			k.gate = 0
		case 1:
			k.gate = other
		case 2:
			k.down = other
		}
	}
	retype(&k)
	k.rank = pick(0, 0, 0, 24)
	shared, flags := k, random.Uint64()
	retype(&shared)
	flag := func(i int) bool { return flags>>(2*i)&3 == 0 }
	k.plan = func(p *experts.Plan) {
		p.BatchInvariant, p.FP8Activations, p.Groups[0].WeightInput = flag(0), flag(1), flag(2)
		if flag(3) {
			p.Routers[0].Score = router.SqrtSoftplus
		}
		if flag(4) {
			withShared(shared, func(g *experts.Group) { g.Gate = make([]float32, k.hidden) })(p)
		} else if flag(7) {
			p.RouterNorm, p.Before = &experts.Norm{Epsilon: 1}, []experts.Step{{Norm: &experts.Norm{Epsilon: 1, WeightsFirst: flag(8)}}}
		}
	}
	if flag(5) {
		replay(&k, flag(6))
	} else if flag(6) {
		k.batch = func(b *experts.Batch) { b.Capacity = 3 }
	}
	return k
}

// checkProduct fails if a product lacks memory that its kernel reads or writes.
func checkProduct(t *testing.T, p product, f format, what string) {
	require.True(t, p.first != 0 && p.in.present() && p.out.present(), what)
	require.Equal(t, p.lowRank > 0, p.low != 0, what)
	if !f.plain() {
		require.Equal(t, [2]int32{int32(f.operand()), 1}, [2]int32{p.in.typ, p.in.aligned}, what)
	}
}

func TestEveryLaunchIsWithinItsKernelsLimits(t *testing.T) {
	random, seen := rand.New(rand.NewPCG(1, 2)), map[*kernel]bool{}
	modules := map[kernels.Target][]string{hopper.target: must(kernels.Modules(hopper.target)), ampere.target: must(kernels.Modules(ampere.target))}
	for range 1000 {
		k, h := randomSketch(random), []*hardware{&hopper, &ampere}[random.IntN(2)]
		c, bytes := k.call(h), 1<<(22+random.IntN(10))
		tokens, needed := c.cut(bytes, c.need)
		require.True(t, tokens == 1 || needed.total() <= bytes)
		require.LessOrEqual(t, tokens*c.slotsPerToken, maxPartSlots)
		s := scheduled(h, &c, bytes)
		what := fmt.Sprintf("%+v on %s: %v", k, h.target, s)
		for i, l := range s.launches {
			seen[l.kernel] = true
			require.True(t, l.blocks > 0 && l.threads > 0 && l.threads%32 == 0 && l.threads <= l.kernel.threads, what)
			require.LessOrEqual(t, l.sharedBytes, l.kernel.sharedBytes, what)
			require.True(t, slices.Contains(modules[h.target], l.kernel.moduleFor(l.weights)), what)
			switch l.kernel {
			case groupedHopper, groupedPairs, groupedFP8, groupedPortable, plainProduct:
				g := arguments[groupedParams](s, i)
				for _, p := range g.products[g.begin:g.end] {
					checkProduct(t, p, l.weights, what)
				}
			case groupedNarrow:
				g := arguments[groupedParams](s, i)
				for _, p := range g.products[g.begin:g.end] {
					if p.in.typ == int32(experts.BF16) { // the kernel converts it for F16 weights
						p.in.typ = int32(l.weights.operand())
					}
					checkProduct(t, p, l.weights, what)
					require.LessOrEqual(t, g.list.tileSlots<<p.split, int32(narrowTileSlots), what)
				}
			case fewProduct, fewProductHopper:
				p := arguments[fewParams](s, i)
				checkProduct(t, p.product, l.weights, what)
				require.LessOrEqual(t, p.slots.count(), fewSlots, what)
				require.True(t, p.selection.pools == 0 || p.selection.inRegisters == 1, what)
			case countSlots:
				require.LessOrEqual(t, 4*l.blocks*int(arguments[sortParams](s, i).experts), needed[regionCounts], what)
			}
		}
	}
	for _, k := range []*kernel{oneLaunch, oneLaunchAny, fewSum, fewProduct, fewProductHopper, groupedHopper, groupedPortable, plainProduct, groupedNarrow, groupedFP8, stageE4M3, countSlots, activateRows, maskCapacity, reduceThin, reduceTiles} {
		assert.True(t, seen[k], "no case took %s", k.name)
	}
}

func BenchmarkSchedule(b *testing.B) {
	for _, tokens := range []int{1, 64} {
		b.Run(fmt.Sprint(tokens, " tokens"), func(b *testing.B) {
			k := qwen3
			k.tokens = tokens
			first, s := k.call(&hopper), &schedule{hardware: &hopper}
			for b.Loop() {
				c := hopper.layerCall(first.layer, first.batch)
				_, needed := c.cut(maxInt, c.need)
				s.scratch = needed.place(1 << 30)
				c.schedule(s, part{0, tokens})
				s.clear()
			}
		})
	}
}

func TestInvariantRoutingKeepsOneOrderOfSums(t *testing.T) {
	r, gpu := newFakeRig(t, h100)
	const tokens = 5000
	routers, batch := must(r.LoadRouters(smallSpec().Routers...)), r.blank(tokens)
	batch.IDs, batch.Weights = must(r.Alloc(experts.I32, tokens, topK)), must(r.Alloc(experts.F32, tokens, topK))
	for _, batch.Invariant = range []bool{false, true} {
		var first string
		gpu.launched = func(name string, _ *kernels.Launch) { first = cmp.Or(first, name) }
		require.NoError(t, r.stream.Route(routers, batch))
		assert.Equal(t, batch.Invariant, slices.ContainsFunc(logitsTiles, func(tile logitsTile) bool { return tile.kernel.name == first }), first)
	}
}
