package experts_test

import (
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/accuracy"
	"github.com/moe/moe/internal/synthetic"
	"github.com/moe/moe/router"
)

// gaussianError is that of ggml's quantizers on normal values, to three digits; FP8's is that of its three bits.
var gaussianError = map[experts.Type]float64{
	experts.Q8_0: 0.00535, experts.Q4_0: 0.0859, experts.Q4_K: 0.0714, experts.MXFP4: 0.114, experts.F8E4M3: 0.027,
}

// floatLayer has one expert, an identity expert and a shared expert whose down is already quantized.
func floatLayer(hidden, width int) experts.Spec {
	matrix := func(seed uint64, t experts.Type, rows, cols int) experts.Matrix {
		return must(synthetic.Matrix(seed, 0.02, t, rows, cols))
	}
	e := experts.Expert{Gate: matrix(1, experts.F32, width, hidden), Up: matrix(2, experts.F32, width, hidden), Down: matrix(3, experts.F32, hidden, width)}
	e.Up.Bias = make([]float32, width)
	return experts.Spec{
		Hidden: hidden, Routers: []router.Router{{Experts: 2, TopK: 1}},
		Banks:  []experts.Bank{{Name: "experts", Experts: []experts.Expert{e}}, {Identity: 1}},
		Shared: &experts.Expert{Gate: matrix(4, experts.BF16, 32, hidden), Up: matrix(5, experts.F16, 32, hidden), Down: matrix(6, experts.Q5_0, hidden, 32)},
	}
}

func TestQuantizeIsAsCloseAsGGML(t *testing.T) {
	spec := floatLayer(512, 256)
	for typ, limit := range gaussianError {
		q := must(spec.Quantize(typ))
		require.NoError(t, q.Validate())
		before, after := spec.Banks[0].Experts[0], q.Banks[0].Experts[0]
		values := func(e experts.Expert) []float32 {
			return slices.Concat(must(e.Gate.Float32s()), must(e.Up.Float32s()), must(e.Down.Float32s()))
		}
		off, err := accuracy.Check(values(after), values(before), 256, limit)
		require.NoError(t, err, typ)
		t.Logf("%v: %.5f", typ, off)
		assert.Equal(t, before.Up.Bias, after.Up.Bias)
		assert.Equal(t, []experts.Type{typ, typ, experts.Q5_0, experts.F32, experts.BF16}, []experts.Type{
			after.Down.Weights.Type(), q.Shared.Up.Weights.Type(), q.Shared.Down.Weights.Type(), before.Gate.Weights.Type(), spec.Shared.Gate.Weights.Type(),
		})
	}
}

func TestQuantizeGivesEachFP8BlockItsScale(t *testing.T) {
	spec := floatLayer(160, 130)
	values := make([]float32, 130*160)
	values[0], values[1], values[128], values[129*160+159] = 448, 1, -0x1p-20*448, 896
	spec.Banks[0].Experts[0].Gate.Weights = must(experts.Wrap(values, 130, 160))
	gate := must(spec.Quantize(experts.F8E4M3)).Banks[0].Experts[0].Gate
	assert.Equal(t, []float32{1, 0x1p-20, 0, 2}, must(gate.Scales.Float32s()))
	assert.Equal(t, values, must(gate.Float32s()))
}

func TestQuantizersTakeAwkwardBlocks(t *testing.T) {
	for name, value := range map[string]func(i int) float32{
		"zero":     func(int) float32 { return 0 },
		"constant": func(int) float32 { return 3 },
		"negative": func(int) float32 { return -0.75 },
		"positive": func(i int) float32 { return 1 + float32(i%32)/32 },
		"outlier":  func(i int) float32 { return []float32{1e-3, 6000}[i/255] },
		"large":    func(i int) float32 { return 5e5 * float32(i%7-3) / 3 },
		"small":    func(i int) float32 { return 1e-4 * float32(i%7-3) },
	} {
		values := make([]float32, 256)
		for i := range values {
			values[i] = value(i)
		}
		for _, typ := range []experts.Type{experts.Q8_0, experts.Q4_0, experts.Q4_K, experts.MXFP4} {
			_, err := accuracy.Check(must(must(experts.Encode(typ, values, 256)).Float32s()), values, 256, 1.5*gaussianError[typ])
			assert.NoError(t, err, "%s in %v", name, typ)
		}
	}
}

func TestQuantizersStayFiniteAtTheEndsOfTheirRange(t *testing.T) {
	for typ, largest := range map[experts.Type]float32{
		experts.Q8_0: 127 * 65504, experts.Q4_0: 8 * 65504, experts.Q4_K: 32 * 65504, experts.MXFP4: math.MaxFloat32,
	} {
		for _, v := range []float32{largest, -largest, 1e-30, math.SmallestNonzeroFloat32} {
			values := slices.Repeat([]float32{v, -v, 0, v / 2}, 64)
			for i, got := range must(must(experts.Encode(typ, values, 256)).Float32s()) {
				require.InDelta(t, values[i], got, 0.26*math.Abs(float64(v))+1e-30, "%v of %g", typ, v)
			}
		}
	}
}

func TestQuantizeNamesWhatItRefuses(t *testing.T) {
	with := func(v float32, typ experts.Type) error {
		spec, values := floatLayer(256, 256), make([]float32, 256*256)
		values[300] = v
		spec.Banks[0].Experts[0].Up.Weights = must(experts.Wrap(values, 256, 256))
		_, err := spec.Quantize(typ)
		return err
	}
	for typ := range gaussianError {
		require.ErrorContains(t, with(float32(math.NaN()), typ), "bank 0 (experts): expert 0: up: value 300 is NaN")
		require.ErrorContains(t, with(float32(math.Inf(-1)), typ), "value 300 is -Inf, which "+typ.String()+" cannot hold")
	}
	require.ErrorContains(t, with(1e6, experts.Q4_0), "value 300 is 1e+06")
	for _, typ := range []experts.Type{experts.Q6_K, experts.BF16, experts.I32, 0, 200} {
		require.ErrorContains(t, with(0, typ), "only for q4_0, q8_0, q4_K, mxfp4, f8_e4m3")
	}
	_, err := floatLayer(256, 96).Quantize(experts.Q4_K)
	require.ErrorContains(t, err, "down: a row: 96 values are not a whole number of q4_K's blocks of 256")
}
