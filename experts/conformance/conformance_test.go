package conformance_test

import (
	"flag"
	"os"
	"os/exec"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/experts/conformance"
	"github.com/moe/moe/experts/cpu"
	"github.com/moe/moe/experts/reference"
	"github.com/moe/moe/internal/testkit/backendtest"
)

var (
	fault = flag.String("fault", "", "run the suite on a distant device with this fault, or with none")
	large = flag.Bool("large", false, "run the cases of many gigabytes on the host devices, or with -fault on the distant one")
)

// TestDistant is the process that the other tests start, since a failed suite fails whatever test ran it.
func TestDistant(t *testing.T) {
	if *fault == "" {
		t.Skip("it needs -fault")
	}
	dev := must(distantSubject(*fault).Open())
	var paths sync.Map
	conformance.Run(t, dev, conformance.Options{
		Large: *large, AllFeatures: *fault != "core_only", Fixtures: backendtest.Fixtures(t),
		Ran: func(_ *testing.T, weights experts.Type, path string) { paths.Store(weights, path) },
	})
	for _, weights := range []experts.Type{experts.F32, experts.F16, experts.BF16} {
		if path, ok := paths.Load(weights); ok {
			t.Logf("%v ran on %v", weights, path)
		}
	}
	require.NoError(t, dev.Close())
}

func TestLargeCasesOnTheHost(t *testing.T) {
	if !*large {
		t.Skip("it needs -large, and 40 GB")
	}
	for _, dev := range []*experts.Device{must(onCPU.Open()), reference.Open()} {
		t.Run(dev.Kind(), func(t *testing.T) {
			conformance.Run(t, dev, conformance.Options{Large: true, Groups: []string{"MulMatID", "Layer"}})
		})
		require.NoError(t, dev.Close())
	}
}

func runSuite(t *testing.T, fault, cases string) (string, error) {
	t.Helper()
	return runTests(t, fault, "^TestDistant$/"+cases)
}

func runTests(t *testing.T, fault, tests string) (string, error) {
	t.Helper()
	args := []string{"-test.short", "-test.v", "-test.run=" + tests, "-fault=" + fault}
	log, err := exec.CommandContext(t.Context(), os.Args[0], args...).CombinedOutput()
	return string(log), err
}

func TestSuiteAssumesNothingOfTheHost(t *testing.T) {
	log, err := runSuite(t, "none", "")
	require.NoError(t, err, "see go test -short -run TestDistant -fault none")
	assert.Regexp(t, `(?s)f32 ran on cpu.* f16 ran on cpu.*bf16 ran on cpu`, log)
}

func TestFeaturesThatADeviceLacksAreRefusedByName(t *testing.T) {
	log, err := runSuite(t, "core_only", "(Layer|Router|Elementwise)/(Features|Activate|Normalize)")
	require.NoError(t, err, "see go test -short -run TestDistant -fault core_only")
	for _, feature := range []experts.Feature{experts.GELU.Feature(), experts.UngatedExperts, experts.Norms, experts.TokenRouting, experts.ScoredReplay} {
		assert.Regexp(t, "refused, as it should be: .*distant does not run "+string(feature), log)
	}
}

func TestOnlyTheChosenGroupsRun(t *testing.T) {
	dev, err := cpu.Open(cpu.Options{})
	require.NoError(t, err)
	var ran atomic.Bool
	conformance.Run(t, dev, conformance.Options{Fixtures: backendtest.Fixtures(t), Groups: []string{"Mask", "Fixtures"}, Ran: func(t *testing.T, _ experts.Type, _ string) {
		assert.Contains(t, t.Name(), "/Fixtures/")
		ran.Store(true)
	}})
	assert.True(t, ran.Load())
	require.NoError(t, dev.Close())
}

func TestSuiteFindsFaults(t *testing.T) {
	for _, c := range []struct{ fault, cases, message string }{
		{"unwritten_skip", "MulMatID/Skips/bf16", `token 0, slot 1 \(expert -1\), column 0: got NaN, want 0;.* 1 of 4 rows`},
		{"negative_zero", "MulMatID/Skips/f16", `token 0, slot 1 \(expert -1\), column 0: got -0, want \+0`},
		{"tail_write", "MulMatID/TailRows/bf16", `dst f32\[1 2 70\] was written outside its view, first at column 70 of token 0, slot 1`},
		{"rounds_for_f32", "MulMatID/Types/f32/f32_to_bf16", `dst bf16.*limit 1e-05`},
		{"lost_error", "MulMatID/BadIDs/f32", `token 2, slot 1 holds the bad id 4`},
		{"ties_go_up", "Router/KnownValues/^ties", `ids: token 0, slot 0: got 383, want 0`},
		{"no_capacity", "Mask/KnownValues", `ids: token 1, slot 1: got 1, want -1`},
		{"first_scales", "Quantized/f8_e4m3/Scales", `\(expert [12]\), column \d+: got .*limit 0.01`},
		{"only_silu", "Layer/Features/.*/^gelu$", `Output .*limit`},
		{"hides_nan", "Layer/NaN/bf16/plain", `token 0, column 0: got 0, want NaN`},
		{"no_limit", "Layer/KnownValues/bf16/limit", `Output f32\[1 64\]: token 0, column 0: got -1200, want -299.98`},
	} {
		t.Run(c.fault, func(t *testing.T) {
			log, err := runSuite(t, c.fault, c.cases)
			require.Error(t, err)
			assert.Regexp(t, c.message, log)
		})
	}
}

func TestDrawnCasesAloneFindFaults(t *testing.T) {
	t.Setenv("MOE_DRAWS", "40")
	for _, c := range []struct{ fault, group, message string }{
		{"unwritten_skip", "MulMatID", `\(expert -1\), column 0: got NaN`},
		{"tail_write", "MulMatID", "was written outside its view"},
		{"range_too_wide", "Mask", `ids: token \d+, slot \d+: got \d+, want -1`},
		{"ties_go_up", "Router", `ids: token \d+, slot \d+: got`},
		{"no_limit", "Layer", "Output .*limit"},
	} {
		log, err := runSuite(t, c.fault, c.group+"/Drawn")
		require.Error(t, err, c.fault)
		assert.Regexp(t, c.message, log)
	}
}

func TestTheExampleBackEndPassesWithoutFixtures(t *testing.T) {
	backendtest.SkipUnlessFull(t)
	log, err := runTests(t, "example", "^TestExampleBackEnd$")
	require.NoError(t, err, "see go test -short -run TestExampleBackEnd -fault example")
	assert.Contains(t, log, "it needs Options.Fixtures")
}

// TestExampleBackEnd has a process of its own, so that it is always short.
func TestExampleBackEnd(t *testing.T) {
	if *fault != "example" {
		t.Skip("it needs -fault example")
	}
	dev := openPlain()
	conformance.Run(t, dev, conformance.Options{})
	require.NoError(t, dev.Close())
}
