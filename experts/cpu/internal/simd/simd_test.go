package simd

import (
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/experts/internal/host"
	"github.com/moe/moe/internal/accuracy"
	"github.com/moe/moe/internal/synthetic"
)

// maxRows is the most that any tile has.
const maxRows = 16

var weightTypes = slices.DeleteFunc(experts.Types(), func(t experts.Type) bool { return t == experts.I32 })

func gaussian(seed uint64, n int) []float32 {
	random, values := synthetic.Source(seed, 0), make([]float32, n)
	for i := range values {
		values[i] = float32(random.NormFloat64())
	}
	return values
}

// swiglu makes gate what lies between a layer's products.
func swiglu(gate, up []float32) {
	for i, v := range gate {
		gate[i] *= up[i] / float32(1+math.Exp(float64(-v)))
	}
}

// inputOf prepares rows of values, and lists them.
func inputOf(s *Scratch, forms Forms, cols int, values []float32) (in *Input, rows []int32) {
	in = &Input{}
	return in, fill(in, s, forms, cols, values)
}

func fill(in *Input, s *Scratch, forms Forms, cols int, values []float32) (rows []int32) {
	in.Reserve(len(values)/cols, cols, forms)
	for x := range slices.Chunk(values, cols) {
		copy(in.Row(len(rows), cols), x)
		in.Prepare(s, len(rows), cols, forms)
		rows = append(rows, int32(len(rows)))
	}
	return rows
}

// weightsOf returns a random matrix with a bias, and its values.
func weightsOf(t testing.TB, level *Level, typ experts.Type, rows, cols int) (m Matrix, values []float32) {
	w, err := synthetic.Matrix(1, 1, typ, rows, cols)
	require.NoError(t, err)
	w.Bias = gaussian(3, rows)
	m, err = level.Load(w)
	require.NoError(t, err)
	values, err = w.Float32s()
	require.NoError(t, err)
	return m, values
}

func product(t *testing.T, m Matrix, x []float32) []float32 { return productOf(t, &Input{}, m, x) }

// productOf multiplies all of m, and checks that nothing between the rows of the result is written.
func productOf(t *testing.T, in *Input, m Matrix, x []float32) (y []float32) {
	var s Scratch
	rows := fill(in, &s, m.Forms(), m.Cols, x)
	out := slices.Repeat([]float32{7}, len(rows)*(m.Rows+1))
	for group := range slices.Chunk(rows, MaxGroup) {
		Panel{&m, 0, m.Rows}.Multiply(&s, out[int(group[0])*(m.Rows+1):], m.Rows+1, in, group, Panel{&m, 0, 1})
	}
	for row := range slices.Chunk(out, m.Rows+1) {
		require.Equal(t, float32(7), row[m.Rows])
		y = append(y, row[:m.Rows]...)
	}
	return y
}

func exactProduct(m Matrix, w, x []float32) (y []float32) {
	for token := range slices.Chunk(x, m.Cols) {
		for r, bias := range m.bias {
			sum := float64(bias)
			for k, v := range token {
				sum += float64(v) * float64(w[r*m.Cols+k])
			}
			y = append(y, float32(sum))
		}
	}
	return y
}

func eachKernel(t *testing.T, test func(*testing.T, *Level, experts.Type)) {
	for _, level := range testedLevels {
		for _, typ := range weightTypes {
			if !level.rowwise && typ != experts.BF16 && (typ != experts.Q4_K || level.unit != nil) {
				continue // plain Go decodes them all alike
			}
			t.Run(level.Name+"/"+typ.String(), func(t *testing.T) { test(t, level, typ) })
		}
	}
}

// precision is what rounding the input to each layout may cost, which is less than a device promises.
var precision = [layouts]float64{floats: 2e-6, pairs: 3e-3, splitPairs: 1e-5, words: 1e-4, bytes: 6e-3, zippedBytes: 6e-3}

func TestEveryTileGivesTheSameAccurateBits(t *testing.T) {
	eachKernel(t, func(t *testing.T, level *Level, typ experts.Type) {
		const rows, cols, tokens = maxRows + 7, run + 768, 2*unitTokens + 3
		m, w := weightsOf(t, level, typ, rows, cols)
		assert.Equal(t, level.Name == "go", m.Decoded())
		x := gaussian(2, tokens*cols)
		all := product(t, m, x)
		_, err := accuracy.Check(all, exactProduct(m, w, x), rows, precision[m.kernel.layout])
		require.NoError(t, err)
		for _, n := range []int{1, 2, 3, 4, 5, 6, 7, maxTokens, unitTokens + 1} {
			for _, m.streams = range []bool{false, true} {
				require.Equal(t, all[n*rows:][:n*rows], product(t, m, x[n*cols:][:n*cols]), "%d tokens", n)
			}
		}
	})
}

func TestInputOfAnySizeKeepsItsPrecision(t *testing.T) {
	eachKernel(t, func(t *testing.T, level *Level, typ experts.Type) {
		m, w := weightsOf(t, level, typ, 2*maxRows, 256)
		clear(m.bias)
		for _, size := range []float32{0, 1e-30, 1e5, 1e30} {
			x := gaussian(2, m.Cols)
			for i := range x {
				x[i] *= size
			}
			_, err := accuracy.Check(product(t, m, x), exactProduct(m, w, x), m.Rows, precision[m.kernel.layout])
			require.NoError(t, err, "input of size %g", size)
		}
	})
}

// The outliers meet weights of zero, so the result is all in the small values.
func TestOutliersLeaveTheOtherValuesTheirPrecision(t *testing.T) {
	eachKernel(t, func(t *testing.T, level *Level, typ experts.Type) {
		const cols = 1024
		m, w := weightsOf(t, level, typ, maxRows+1, cols)
		for r := range m.Rows {
			clear(w[r*cols:][:256])
			clear(m.data[r*m.stride:][:typ.Bytes(256)])
			if typ == experts.Int4G128 { // whose code for zero is 8
				copy(m.data[r*m.stride:], slices.Repeat([]byte{0x88}, typ.Bytes(256)))
			}
			if m.offsets.data != nil {
				clear(m.offsets.data[r*m.offsets.stride:][:m.offsets.typ.Bytes(256/m.block[1])])
			}
		}
		var x []float32
		for outlier := float32(10); outlier < 2e6; outlier *= 1.5 {
			token := gaussian(uint64(outlier), cols)
			token[3], token[200] = outlier, -outlier/3
			x = append(x, token...)
			for i := range 256 { // and then a quarter of the row
				token[i] *= min(outlier, 1e5) / max(1, float32(math.Abs(float64(token[i]))))
			}
			x = append(x, token...)
		}
		y, want := product(t, m, x), exactProduct(m, w, x)
		for token := range len(x) / cols {
			_, err := accuracy.Check(y[token*m.Rows:][:m.Rows], want[token*m.Rows:][:m.Rows], m.Rows, accuracy.MulMatIDLimit("cpu", typ))
			require.NoError(t, err, "an outlier of %g", x[token*cols+3])
		}
	})
}

// Trained models have channels that are large in every token, and whose weights are as much smaller.
func TestManyModerateOutliersKeepTheLimit(t *testing.T) {
	const rows, cols, tokens = 64, 1024, 8
	check := func(activated bool, every int, factor float32) {
		x, values := gaussian(1, tokens*cols), gaussian(2, rows*cols)
		if activated {
			swiglu(x, gaussian(3, len(x)))
		}
		for col := 0; col < cols; col += every {
			for i := col; i < len(values); i += cols {
				if values[i] /= factor; i < len(x) {
					x[i] *= factor
				}
			}
		}
		packed, err := experts.Encode(experts.Q4_0, values, rows, cols)
		require.NoError(t, err)
		w := experts.Matrix{Weights: packed, Bias: make([]float32, rows)}
		values, err = w.Float32s()
		require.NoError(t, err)
		for _, level := range testedLevels {
			m, err := level.Load(w)
			require.NoError(t, err)
			got := productOf(t, &Input{Activated: activated}, m, x)
			_, err = accuracy.Check(got, exactProduct(m, values, x), rows, accuracy.MulMatIDLimit("cpu", experts.Q4_0))
			assert.NoError(t, err, "%s, activated %v: one channel in %d is %g times as large", level.Name, activated, every, factor)
		}
	}
	for _, every := range []int{128, 32, 16, 7, 3, 2} {
		for _, factor := range []float32{3, 6, 15, 40} {
			check(false, every, factor)
			check(true, every, factor)
		}
	}
}

func TestTheLargestInputGivesFiniteResults(t *testing.T) {
	eachKernel(t, func(t *testing.T, level *Level, typ experts.Type) {
		w, err := synthetic.Matrix(1, 0.01, typ, maxRows, 256)
		require.NoError(t, err)
		m, err := level.Load(w)
		require.NoError(t, err)
		if m.kernel.layout == pairs {
			t.Skip("BF16 rounds it to infinity")
		}
		x := make([]float32, m.Cols)
		x[5] = math.MaxFloat32
		for r, v := range product(t, m, x) {
			require.LessOrEqual(t, math.Abs(float64(v)), math.MaxFloat32/10, "row %d", r)
		}
	})
}

func TestOnlyUnevenRowsTakeMoreParts(t *testing.T) {
	if !Levels[0].rowwise {
		t.Skip("plain Go does not round its input")
	}
	const cols = 2048
	x := gaussian(1, 3*cols)
	swiglu(x[cols:][:cols], gaussian(2, cols))
	clear(x[2*cols:][:256])
	x = append(x, x[:cols]...)
	for i := range faintBlock {
		x[3*cols+i] /= 300
	}
	x = append(x, x[:cols]...)
	x[4*cols] = 200 // takes the bits of its neighbours in bytes
	x = append(x, x[:cols]...)
	x[5*cols] = 1e5
	for _, k := range Levels[0].kernels {
		if k.layout < words {
			continue
		}
		in, _ := inputOf(&Scratch{}, 1<<k.layout, cols, x)
		in.Activated = true
		in.Prepare(&Scratch{}, 1, cols, 1<<k.layout)
		var parts []int
		for _, scales := range in.coded[k.layout].scales {
			parts = append(parts, len(slices.DeleteFunc(scales[:], func(scale float32) bool { return scale == 0 })))
		}
		want := []int{1, 1, 1, 2, 2, 3}
		if k.layout == words {
			want = []int{1, 1, 1, 2, 1, 2}
		}
		require.Equal(t, want, parts, "layout %d", k.layout)
	}
}

func TestInputThatIsNotFiniteReachesItsOwnResultsAlone(t *testing.T) {
	eachKernel(t, func(t *testing.T, level *Level, typ experts.Type) {
		m, _ := weightsOf(t, level, typ, maxRows, 256)
		x := gaussian(2, 3*m.Cols)
		want := product(t, m, x)
		x[77], x[2*m.Cols+255] = float32(math.NaN()), float32(math.Inf(-1))
		for i, v := range product(t, m, x) {
			if i/m.Rows == 1 {
				require.Equal(t, want[i], v)
			} else {
				require.False(t, math.Abs(float64(v)) <= math.MaxFloat32, "result %d is %g", i, v)
			}
		}
	})
}

func TestActivateMatchesPlainGo(t *testing.T) {
	gates := []float32{0, 1e-20, 176, -176, 178, -178, 400, -400, 1e30, -1e30, float32(math.Inf(1)), float32(math.NaN()), 1, -1, 2, 3}
	for v := float32(-40); v < 40; v += 0.125 {
		gates = append(gates, v)
	}
	ups := gaussian(1, len(gates))
	ups[15] = float32(math.NaN())
	check := func(a experts.Activation, plain func(values []float32), vector func(l *Level, values []float32)) {
		want := slices.Clone(gates)
		plain(want)
		for _, level := range Levels {
			got := slices.Clone(gates)
			vector(level, got)
			for i, w := range want {
				tolerance := 1e-6
				if a.Function == experts.GELU || a.Function == experts.GELUTanh { // far in their tails, they magnify the rounding of g²
					tolerance *= max(1, math.Pow(min(float64(gates[i]), 0)/4, 2))
				}
				near := got[i] == w || math.Abs(float64(got[i]-w)) <= tolerance*math.Abs(float64(w))+1e-30
				require.True(t, near || math.IsNaN(float64(w)) && math.IsNaN(float64(got[i])), "%s, %+v: gate %g gives %g, want %g", level.Name, a, gates[i], got[i], w)
			}
		}
	}
	gated := []experts.Activation{
		{Alpha: 1.702, Limit: 7, Offset: 1}, {Alpha: -1, Limit: 0.5}, {Limit: 3, LimitAfter: true}, {GateCap: 4, UpCap: 25},
		{Function: experts.GELU, Limit: 9, GateCap: 1e4, UpCap: 0.5, Offset: 2},
	}
	for _, f := range experts.Functions() {
		a := experts.Activation{Function: f}
		check(a, func(v []float32) { host.ActivateUngated(a, 0.5, v) }, func(l *Level, v []float32) { l.ActivateUngated(a, 0.5, v) })
		if f != experts.Sigmoid {
			gated = append(gated, a)
		}
	}
	for _, a := range gated {
		check(a, func(v []float32) { host.Activate(a, 0.5, v, ups) }, func(l *Level, v []float32) { l.Activate(a, 0.5, v, slices.Clone(ups)) })
	}
}
