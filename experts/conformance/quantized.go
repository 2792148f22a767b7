package conformance

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/moe/moe/experts"
)

func testQuantized(r *rig) {
	for _, t := range experts.Types() {
		if r.refuses(t) {
			r.family(t.String()+"/Refused", func(r *rig) { refusedType(r, t) })
		} else if t.Quantized() {
			r.family(t.String(), func(r *rig) {
				for _, part := range quantizedParts {
					if part.types == nil || slices.Contains(part.types, t) {
						r.run(part.name, func(r *rig) { part.test(r, t) })
					}
				}
			})
		}
	}
	r.family("MixedProjections", mixedProjections)
	r.family("MixedBanks", mixedBanks)
	r.family("FP8Activations", fp8Activations)
	r.family("Files", func(r *rig) {
		for _, path := range r.fixtures("mulmat/*.gguf") {
			productFile(r, path)
		}
	})
}

// quantizedParts are the cases of each type. Those that list no types are for all.
var quantizedParts = []struct {
	name  string
	test  func(*rig, experts.Type)
	types []experts.Type
}{
	{"EachWeight", eachWeight, nil},
	{"Grid", shortGrid, nil},
	{"Shapes", blockShapes, nil},
	{"RowsPerExpert", tileWidths, nil},
	{"Homes", quantizedHomes, nil},
	{"Layer", quantizedLayer, nil},
	{"Decode", decodeBatches, nil},
	{"MassiveProducts", massiveProducts, nil},
	{"MassiveLayer", massiveLayer, nil},
	{"Activations", quantizedActivations, nil},
	{"NaN", quantizedNaN, nil},
	{"Extremes", extremeBlocks, nil},
	{"Scales", scalesBeside, []experts.Type{experts.F8E4M3, experts.U4, experts.U8}},
	{"Groups", groupsOf128, []experts.Type{experts.Int4G128}},
	{"OneScale", oneScale, []experts.Type{experts.F8E4M3, experts.NVFP4}},
	{"EveryCode", everyE4M3, []experts.Type{experts.F8E4M3}},
	{"NaNCodes", nanCodes, []experts.Type{experts.F8E4M3}},
	{"ZeroOffCentre", zeroOffCentre, []experts.Type{experts.U4, experts.U8}},
	{"ZerosUnderHugeScale", zerosUnderHugeScale, []experts.Type{experts.MXFP4}},
	{"TailRows", tailRows, []experts.Type{experts.Q4_K, experts.MXFP4}},
	{"OneOutput", oneOutput, []experts.Type{experts.U4, experts.Int4G128}},
	{"ManyExperts", everyBatchSize, []experts.Type{experts.Q8_0}},
	{"ManySlots", manySlots, []experts.Type{experts.Q4_0}},
	{"Ones", quantizedOnes, []experts.Type{experts.Q4_0, experts.MXFP4, experts.U4}},
	{"BeyondF16", quantizedBeyondF16, []experts.Type{experts.Q8_0}},
}

// exact and exactHomes leave no slack around any buffer.
var (
	exact      = [3]layout{bare, bare, bare}
	exactHomes = []home{{false, bare}, {true, bare}}
)

// unit is the step between the values of K that every fast path should take.
func unit(t experts.Type) int { return max(t.Block(), 32) }

// fitted rounds n up to whole units.
func fitted(t experts.Type, n int) int { return (n + unit(t) - 1) / unit(t) * unit(t) }

// oddUnits rounds n up to an odd number of units.
func oddUnits(t experts.Type, n int) int { return (fitted(t, n)/unit(t) | 1) * unit(t) }

// picks returns tokens, each of which has the next run of values and is otherwise zero.
func picks(tokens int, values []float32) []float32 {
	x := make([]float32, tokens*len(values))
	for k, v := range values {
		x[k*tokens/len(values)*len(values)+k] = v
	}
	return x
}

// eachWeight reads the columns one by one, so that no sum hides a weight that is decoded wrongly.
func eachWeight(r *rig, t experts.Type) {
	const cols = 256
	r.multiply("", r.load(r.stack(t, 1, size(72, 16), cols), home{}), mulmat{tokens: cols, slots: 1, rows: 1, b: picks(cols, filled[float32](cols, 1))})
}

// shortGrid is ggml's short grid and its case of three blocks.
func shortGrid(r *rig, t experts.Type) {
	w := r.load(r.stack(t, 4, size(512, 128), 256), home{})
	three := r.load(r.stack(t, 4, 64, 3*t.Block()), home{})
	for _, skip := range everySkip {
		for _, c := range []struct {
			w      projection
			tokens int
		}{{w, 1}, {w, 32}, {three, 16}} {
			if r.sampled(2) {
				r.multiply("", c.w, mulmat{tokens: c.tokens, slots: 2, rows: 2, skip: skip, views: [3]layout{1: padded}})
			}
		}
	}
}

// blockShapes has M that end inside a tile, and K of one block, of an odd number, and of more than a ring of stages holds.
func blockShapes(r *rig, t experts.Type) {
	shapes := [][2]int{{23, oddUnits(t, 2100)}, {263, t.Block()}, {size(300, 41), oddUnits(t, 260)}, {70, 4352}, {9, 0}}
	for i, shape := range shapes[:size(5, 3)] {
		w := r.stack(t, 3, shape[0], shape[1])
		if i%2 == 0 {
			w = r.biased(w)
		}
		loaded := r.load(w, home{})
		for j, c := range []mulmat{{tokens: 1, slots: 3, rows: 3}, {tokens: size(40, 20), slots: 2, rows: 1, skip: some}, {tokens: 5, slots: 2, rows: 1, skip: some}}[:size(3, 2)] {
			c.in, c.out = cycle([]experts.Type{experts.F32, experts.BF16}, i+j), cycle([]experts.Type{experts.F32, experts.BF16, experts.BF16, experts.F16}, i+2*j)
			c.views = cycle([][3]layout{{}, exact, {padded, skewed, skewed}}, i+j)
			r.multiply("", loaded, c)
		}
	}
}

// tileWidths gives the experts of one call the loads that reach each width of tile, and more than the widest holds.
func tileWidths(r *rig, t experts.Type) {
	counts := []int{1, 16, 17, 47, 0, 64, 65, 90, 112, 113, 143, 160, 161, 330}
	for i, shape := range [][2]int{{size(40, 8), size(oddUnits(t, 260), unit(t))}, {136, 256}}[:size(2, 1)] {
		ids := r.loaded(4, counts...)
		w := r.load(r.biased(r.stack(t, len(counts), shape[0], shape[1])), home{})
		r.multiply("", w, mulmat{tokens: len(ids) / 4, slots: 4, rows: 1, ids: ids, in: floats[2*i], out: floats[2*i], reruns: i})
	}
	if !testing.Short() {
		ids := r.loaded(2, 150, 75)
		r.multiply("", r.load(r.stack(t, 2, 24, 2304), home{}), mulmat{tokens: len(ids) / 2, slots: 2, rows: 1, ids: ids})
	}
}

// quantizedHomes takes strided weights and scales from the host, and weights that are already on the device.
func quantizedHomes(r *rig, t experts.Type) {
	w := r.biased(r.stack(t, 3, 20, oddUnits(t, 130)))
	for _, h := range []home{{false, skewed}, {false, padded}, {true, bare}, {true, shifted}, {true, skewed}} {
		if r.sampled(2) {
			loaded := r.load(w, h)
			for _, tokens := range []int{2, 30} {
				r.multiply(h.String()+",", loaded, mulmat{tokens: tokens, slots: 2, rows: 2, skip: some})
			}
		}
	}
}

// normalizer returns the power of two that brings a value other than 0 to between 1/2 and 1.
func normalizer(v float64) float32 {
	_, exponent := math.Frexp(v)
	return float32(math.Ldexp(1, -exponent))
}

// extremeBlocks takes ggml's own large, tiny, outlying and zero blocks. Then it makes an expert of each 256 weights.
func extremeBlocks(r *rig, t experts.Type) {
	file, name := r.caseFile(r.onDisk("blocks.gguf")), strings.ToUpper(t.String())
	if !file.Has(name) {
		return // it is not one of ggml's types
	}
	all := file.weights(name)
	r.levelled("", r.load(r.stored(r.split(all)...), home{}), 16, experts.F32)
	w := r.load(r.stored(r.split(r.buffer(all.Reshape(all.Len()/256, 1, 256)))...), home{})
	for _, tokens := range []int{1, 24} {
		r.levelled("apart,", w, tokens, experts.BF16)
	}
}

// levelled runs every expert on inputs that bring all their results to one size. A row here is one large sum, which
// may cancel by chance; only among rows of its own size is it then measured against a fair length.
func (r *rig) levelled(label string, w projection, tokens int, in experts.Type) {
	c := mulmat{tokens: tokens, slots: w.n, rows: w.n, ids: r.ids(tokens, w.n, w.n), in: in}
	for _, id := range c.ids {
		matrix := w.matrix(int(id))
		scale := normalizer(math.Sqrt(dot(matrix, wide(matrix))))
		c.b = append(c.b, mapped(r.values(in, w.cols, 1), func(v float32) float32 { return v * scale })...)
	}
	r.multiply(label, w, c)
}

// fewAndMany runs a stack at a few slots and at many.
func (r *rig) fewAndMany(label string, w stack, h home) {
	loaded := r.load(w, h)
	for _, tokens := range []int{2, 40} {
		r.multiply(label, loaded, mulmat{tokens: tokens, slots: 2, rows: 1, skip: some, views: exact})
	}
}

// scalesBeside crosses the kinds of block with matrices that end inside one.
func scalesBeside(r *rig, t experts.Type) {
	odd := 131 * t.Block() // an odd number of bytes
	for i, c := range []struct {
		rows, cols int
		block      [2]int
	}{
		{136, 288, [2]int{128, 128}}, {40, 160, [2]int{1, 32}}, {40, 160, [2]int{1, 64}}, {40, 416, [2]int{1, 128}},
		{72, 256, [2]int{1, 0}}, {72, 256, [2]int{}}, {257, 384, [2]int{128, 128}}, {40, 512, [2]int{1, 128}},
		{40, 224, [2]int{7, 96}}, {40, 128, [2]int{0, 32}}, {40, 96, [2]int{16, 1000}}, {40, 2208, [2]int{24, 256}},
		{130, odd, [2]int{128, 128}}, {33, odd, [2]int{1, 32}}, {33, odd, [2]int{1, odd}}, {33, t.Block(), [2]int{1, 0}},
	} {
		if s := (scaling{c.block, cycle(floats, i+i/3)}); r.sampled(3) {
			label := fmt.Sprintf("%v_scales_%dx%d,", s.typ, c.block[0], c.block[1])
			r.fewAndMany(label, r.biased(r.scaled(t, 3, c.rows, c.cols, s)), cycle([]home{{}, {false, skewed}, {false, bare}}, i))
		}
	}
}

// groupsOf128 is scalesBeside for a type that takes no smaller blocks. Its rows end at every kind of place in a group.
// Its last matrices have scales far outside the range of F16.
func groupsOf128(r *rig, t experts.Type) {
	for i, c := range []struct {
		cols  int
		block [2]int
	}{
		{64, [2]int{1, 128}}, {192, [2]int{1, 128}}, {320, [2]int{7, 128}}, {448, [2]int{1, 256}}, {262, [2]int{1, 128}}, {704, [2]int{1, 0}}, {256, [2]int{}},
	} {
		s := scaling{c.block, cycle(floats, i)}
		r.fewAndMany(fmt.Sprintf("%v_scales_%dx%d,", s.typ, c.block[0], c.block[1]), r.biased(r.scaled(t, 3, 40, c.cols, s)), home{})
	}
	for _, factor := range []float32{0x1p-60, 0x1p50} {
		stretched := mapped(r.scaled(t, 3, 40, 256, scaling{[2]int{1, 128}, experts.F32}).stored, func(m experts.Matrix) experts.Matrix {
			scales, err := m.Scales.Float32s()
			require.NoError(r, err)
			m.Scales = r.buffer(experts.Wrap(mapped(scales, func(s float32) float32 { return s * factor }), m.Scales.Shape()...))
			return m
		})
		r.levelled(fmt.Sprintf("times_%g,", factor), r.load(r.stored(stretched...), home{}), 16, experts.F32)
	}
}

// oneScale has no scale beside the weights, then one in each type, and then one for gate and another for up.
func oneScale(r *rig, t experts.Type) {
	r.fewAndMany("no_scale,", r.unscaled(r.stack(t, 3, 40, 192)), home{})
	for _, scaleType := range floats {
		r.fewAndMany(scaleType.String()+"_scale,", r.scaled(t, 3, 40, 192, scaling{typ: scaleType}), home{})
	}
	gateAndUpScales(r, t)
}

// everyE4M3 has each code but NaN on the diagonal, and an input that brings them all to one size.
func everyE4M3(r *rig, t experts.Type) {
	const n = 256
	codes := make([]byte, n*n)
	for code := range n {
		if code&0x7f != 0x7f {
			codes[code*n+code] = byte(code)
		}
	}
	w := r.load(r.stored(experts.Matrix{Weights: r.buffer(experts.WrapBytes(t, codes, n, n))}), home{})
	x := mapped(w.apply(0, filled(n, 1.0)), normalizer)
	for _, tokens := range []int{8, n} {
		r.multiply("", w, mulmat{tokens: tokens, slots: 1, rows: 1, b: picks(tokens, x)})
	}
}

// oneOutput has a single, long row of scales and offsets, in a tile that is otherwise empty.
func oneOutput(r *rig, t experts.Type) {
	w := r.stack(t, 1, 1, 16384)
	for _, h := range exactHomes {
		r.multiply(h.String()+",", r.load(w, h), mulmat{tokens: 17, slots: 1, rows: 1, views: exact})
	}
}

// everyBatchSize ends the input at every place in a device's last tile. Host devices have no such tiles.
func everyBatchSize(r *rig, t experts.Type) {
	const tokens, slots = 140, 10
	w := r.load(r.stack(t, size(512, 64), 64, 256), home{layout: bare})
	c := r.drawProduct(w.stack, mulmat{tokens: tokens, slots: slots, rows: 1, in: experts.F32})
	want, step := c.expected(w.stack, c.ids), size(1, 46)
	if r.dev.OnHost() {
		step = 46
	}
	for n := 1; n <= tokens; n += step {
		r.multiply("", w, mulmat{tokens: n, slots: slots, rows: 1, ids: c.ids[:n*slots], b: c.b[:n*w.cols], want: want[:n*slots*w.rows], views: exact})
	}
}

func quantizedOnes(r *rig, t experts.Type) {
	for _, h := range exactHomes {
		r.run(h.String(), func(r *rig) {
			sumsOfOnes(r, func(k int) projection { return r.load(r.uniform(t, 2, 64, k), h) })
		})
	}
}

func quantizedBeyondF16(r *rig, t experts.Type) {
	beyondF16(r, r.load(r.uniform(t, 1, 32, 256), home{layout: bare}))
	layerBeyondF16(r, bank{gate: r.uniform(t, 1, 64, 256), up: r.uniform(t, 1, 64, 256), down: r.uniform(t, 1, 256, 64)})
}
