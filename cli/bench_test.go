package cli

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/moe/moe/cli/internal/bench"
	"github.com/moe/moe/experts"
)

func TestBench(t *testing.T) {
	onEachDevice(t, func(t *testing.T, device string) {
		run := func(args ...string) string {
			return succeed(t, append([]string{"bench", "--device", device, "--cache-kib", "8"}, args...)...)
		}
		const shape = "64x32x8x2"
		assert.Regexp(t, `^moe,64x32x8x2,f16,1,\d+\.\d\nmoe,64x32x8x2,f16,20,\d+\.\d\n$`, run("--shape", shape, "--type", "F16", "--tokens", "1,20", "--csv"))
		assert.Regexp(t, `^moe,64x32x8x2/mulmat,bf16,9,\d+\.\d\nclear,64x32x8x2/mulmat,bf16,9,\d+\.\d\n$`, run("--shape", shape, "--tokens", "9", "--op", "mulmat", "--masked", "1", "--csv"))
		assert.Regexp(t, `µs +GB/s +TFLOP/s +path +error\n64x32x8x2 +f32 +9 .* `+device+`\S* +\d\.\de[-+]\d+\n$`, run("--shape", shape, "--type", "f32", "--tokens", "9"))

		rows := decode[benchReport](t, run("--shape", shape, "--tokens", "64", "--masked", "0.5", "--json")).Rows
		require.Len(t, rows, 1)
		assert.InDelta(t, 4*3*64*32*2, rows[0].TouchedBytes, 1e-6)

		rows = decode[benchReport](t, run(ernieVL, "--layer", "1", "--tokens", "1", "--json")).Rows
		require.Len(t, rows, 1)
		assert.Equal(t, "ernie4_5_vl_moe", rows[0].Shape)
		assert.InDelta(t, (2*64+128)*3*96*2, rows[0].TouchedBytes, 1e-6, "two text experts and the shared one")
	})
}

func TestBenchRefusesWhatCannotFit(t *testing.T) {
	refuse(t, statusFailure, "it needs", "bench", "--device", "cpu", "--shape", "2048x2048x4x2", "--tokens", "2000000000")
}

func TestBenchFailsOnAMismatchAndWithholdsItsTime(t *testing.T) {
	wrong := bench.Row{Shape: "qwen3", Type: "q4_K", Tokens: 8, Mismatch: "row 2 is NaN"}
	r := &benchReport{Op: "layer", Rows: []bench.Row{{}, wrong}}
	assert.Empty(t, r.csvLines(wrong))
	assert.Contains(t, r.tableLines(wrong), "MISMATCH: row 2 is NaN")
	assert.EqualError(t, r.mismatch(), "1 of 2 results differ from the reference; first qwen3 in q4_K at 8 tokens: row 2 is NaN")
}

func TestBenchTakesEveryWeightType(t *testing.T) {
	onDevicesOfEveryType(t, func(t *testing.T, device string) {
		args := []string{"bench", "--device", device, "--cache-kib", "1", "--tokens", "1"}
		assert.Regexp(t, `^moe,256x256x2x1,q4_K,1,.*\nmoe,256x256x2x1,mxfp4,1,.*\nmoe,256x256x2x1,f8_e4m3,1,.*\n$`,
			succeed(t, append(args, "--shape", "256x256x2x1", "--type", "Q4_k,MXFP4,f8_e4m3", "--fp8-activations", "--csv")...))

		o := invoke(t, append(args, "--shape", "256x256x2x1,96x32x2x1", "--type", "all", "--json")...)
		require.Zero(t, o.status, o.err)
		types := map[string][]string{}
		for _, row := range decode[benchReport](t, o.out).Rows {
			types[row.Shape] = append(types[row.Shape], row.Type)
		}
		assert.Len(t, types["256x256x2x1"], len(experts.Types())-1)
		assert.Contains(t, types["96x32x2x1"], "q8_0")
		assert.NotContains(t, types["96x32x2x1"], "q6_K")
		assert.Contains(t, o.err, "passing over q6_K")
	})
	refuse(t, statusUsage, "rows of 2880, which are not whole q4_K blocks of 256", "bench", "--shape", "gpt-oss", "--type", "q4_K")
	refuse(t, statusUsage, "--op layer", "bench", "--shape", "qwen3", "--op", "mulmat", "--fp8-activations")
}

func TestBenchComparesVariants(t *testing.T) {
	onEachDevice(t, func(t *testing.T, device string) {
		run := func(args ...string) string {
			return succeed(t, append([]string{"bench", "--device", device, "--cache-kib", "8", "--tokens", "1", "--brief"}, args...)...)
		}
		rows := decode[benchReport](t, run("--shape", "64x32x8x2", "--type", "bf16,q8_0", "--shared", "96", "--versus", "--skew", "1", "--batch-invariant", "--no-shared", "--json")).Rows
		require.Len(t, rows, 8)
		for i, variant := range []string{"", "skew=1", "batch-invariant", "no-shared"} {
			assert.Equal(t, variant, rows[i].Variant)
		}
		assert.InDelta(t, 3*64*96*2, rows[0].TouchedBytes-rows[3].TouchedBytes, 1e-6)
		assert.InDelta(t, 3*64*96*2, rows[0].FLOPs-rows[3].FLOPs, 1e-6)

		assert.Regexp(t, `^moe,ernie4_5_vl_moe,bf16,1,.*\nfloor,ernie4_5_vl_moe,bf16,1,147.5\nmoe,.*\nfloor,ernie4_5_vl_moe/no-shared,bf16,1,73.7\n$`,
			run(ernieVL, "--layer", "1", "--versus", "--no-shared", "--csv", "--floor", "--ceilings", "0.001,1"))
		assert.Regexp(t, `µs +floor µs +host µs +allocs +scratch MiB +GB/s`, run("--shape", "64x32x8x2", "--floor", "--overhead"))
	})
	refuse(t, statusFailure, "has no shared expert", "bench", fixture("olmoe"), "--no-shared")
	for cause, args := range map[string][]string{
		"--input-type takes": {"--input-type", "q4_0"},
		"--skew must":        {"--skew", "NaN"},
		"--ceilings takes":   {"--ceilings", "3,0"},
		"--versus needs":     {"--versus"},
		"--no-shared needs":  {"--no-shared"},
		"--op layer":         {"--op", "mulmat", "--batch-invariant"},
		"not for --csv":      {"--overhead", "--csv"},
		"rows of 100":        {"--shared", "100", "--type", "q8_0"},
	} {
		refuse(t, statusUsage, cause, append([]string{"bench", "--shape", "qwen3"}, args...)...)
	}
}

func TestBenchMakesFewCopiesOfVeryManyTinyExperts(t *testing.T) {
	o := invoke(t, "bench", "--device", "cpu", "--shape", "1x1x8192x1", "--tokens", "9", "--brief")
	assert.Zero(t, o.status)
	assert.Contains(t, o.err, "too small to outgrow the cache at 9 tokens, even in 16 copies")
}
