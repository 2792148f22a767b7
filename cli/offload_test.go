package cli

import (
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/moe/moe/internal/testkit/gputest"
)

func TestRunMatchesTheFixturesUnderAnyBudget(t *testing.T) {
	gputest.Driver(t)
	for _, model := range []string{ernieVL, longcat} {
		want := readTensors(t, caseOf(model))
		for _, size := range []string{"0%", "50%", "1GB"} {
			got, report := runOn(t, "cuda", model, caseOf(model), "--gpu-memory", size)
			assertOutput(t, "cuda", want, got)
			assert.Equal(t, want["ids"], got["ids"])
			assert.Equal(t, size == "1GB", report.Offload == nil, size)
		}
	}
	assert.Regexp(t, `offload +room for 0 of 8 experts: 0 slots hit, 32 ran on the CPU, and 0 waited`, succeed(t, "run", ernieVL, "--device", "cuda", "--gpu-memory", "0%"))
	refuse(t, statusFailure, "the budget is 1.0 KiB of GPU memory", "run", ernieVL, "--device", "cuda", "--gpu-memory", "1KiB")
}

func TestBenchReplaysATraceInEveryWay(t *testing.T) {
	gputest.Driver(t)
	trace := scratch(t, "trace.csv")
	require.NoError(t, os.WriteFile(trace, []byte("layer,expert\n0,7\n0,1\n1,6\n0,7\n"), 0o600))
	assert.Regexp(t, `^moe,64x32x8x2/25%,bf16,1,.*\non-demand,64x32x8x2/25%,bf16,1,.*\nresident,64x32x8x2,.*\ncpu,64x32x8x2,.*\n$`,
		succeed(t, "bench", "--device", "cuda", "--shape", "64x32x8x2", "--gpu-memory", "25%", "--trace", trace, "--csv"))
}

func TestABudgetNeedsASizeAndAGPU(t *testing.T) {
	refuse(t, statusUsage, `"lots" is neither a size`, "run", ernieVL, "--gpu-memory", "lots")
	refuse(t, statusFailure, "--gpu-memory needs a cuda device, not cpu", "run", ernieVL, "--device", "cpu", "--gpu-memory", "1GB")
	bench := func(flags ...string) []string {
		return append([]string{"bench", "--device", "cpu", "--shape", "64x32x8x2"}, flags...)
	}
	refuse(t, statusFailure, "--gpu-memory needs a cuda device, not cpu", bench("--gpu-memory", "1GB,5%")...)
	refuse(t, statusUsage, "--trace needs --gpu-memory", bench("--trace", "t.csv")...)
	refuse(t, statusUsage, "--trace gives the slots", bench("--gpu-memory", "5%", "--trace", "t.csv", "--tokens", "1")...)
	refuse(t, statusUsage, "--gpu-memory does not go with", bench("--gpu-memory", "5%", "--op", "mulmat")...)
}

func TestRunStreamsFromDiskUnderABudgetOfHostMemory(t *testing.T) {
	want := readTensors(t, caseOf(longcat))
	for _, size := range []string{"0%", "50%", "1GB"} {
		got, report := runOn(t, "cpu", longcat, caseOf(longcat), "--host-memory", size)
		assertOutput(t, "cpu", want, got)
		assert.Equal(t, want["ids"], got["ids"])
		assert.Equal(t, size == "1GB", report.Offload == nil, size)
	}
	assert.Regexp(t, `disk +read 2 of 8 experts \(.*\) within .* of host memory`, succeed(t, "run", ernieVL, "--device", "cpu", "--tokens", "1", "--host-memory", "25%"))
	refuse(t, statusFailure, "the budget is 1.0 KiB of host memory", "run", ernieVL, "--device", "cpu", "--host-memory", "1KiB")
	refuse(t, statusUsage, "neither --quantize nor --parallel", "run", ernieVL, "--host-memory", "25%", "--quantize", "q8_0")
}
