//go:build unix

package cli

import (
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/moe/moe/internal/accuracy"
	"github.com/moe/moe/internal/testkit/gputest"
	"github.com/moe/moe/internal/testkit/mpitest"
	"github.com/moe/moe/models/tensorfile"
)

// ranks returns the arguments of mpirun that start a rank for each model.
func ranks(models []string, flags ...string) (args []string) {
	for _, model := range models {
		args = append(append(args, ":", "-n", "1", "env", asCommand+"=1", os.Args[0], "run", model), flags...)
	}
	return args[1:]
}

// runRanks holds the output file and the report of a run under mpirun to those of one process.
func runRanks(t *testing.T, device, model string, launch func(flags ...string) []string, flags ...string) runReport {
	t.Helper()
	out := scratch(t, "out.safetensors")
	flags = append(flags, "--device", device, "--json", "--output", out)
	single := decode[runReport](t, succeed(t, append([]string{"run", model}, flags...)...))
	want := readTensors(t, out)
	require.NoError(t, os.Remove(out))

	text, notes, err := mpitest.Run(t, launch(flags...)...)
	require.NoError(t, err, notes)
	got, report := readTensors(t, out), decode[runReport](t, text)
	assert.Equal(t, want["ids"], got["ids"])
	assert.InDeltaSlice(t, want.floats(t, "weights"), got.floats(t, "weights"), 1e-6)
	if device == "cuda" {
		assertOutput(t, device, want, got)
	} else { // only the order of the sum differs
		_, err = accuracy.Check(got.floats(t, "output"), want.floats(t, "output"), want["output"].Shape[1], 1e-6)
		assert.NoError(t, err)
	}
	single.Ranks, single.timing = report.Ranks, report.timing
	single.Routing = nil // ranks do not measure it
	assert.Equal(t, single, report)
	return report
}

func over(transport string, models []string, more ...string) func(...string) []string {
	return func(flags ...string) []string {
		return ranks(models, slices.Concat(flags, more, []string{"--parallel", transport})...)
	}
}

// withOnly returns a copy of a fixture in which the weights of every other routed expert are NaN.
func withOnly(t *testing.T, model string, own []int) string {
	all := readTensors(t, filepath.Join(model, "model.safetensors"))
	spoilt := 0
	for name, tensor := range all {
		var id int
		if _, err := fmt.Sscanf(name, "model.layers.1.mlp.experts.%d.", &id); err == nil && !slices.Contains(own, id) {
			for pair := range slices.Chunk(tensor.Data, 2) {
				binary.LittleEndian.PutUint16(pair, 0x7fc0)
			}
			spoilt++
		}
	}
	require.Equal(t, 3*(8-len(own)), spoilt)
	dir := t.TempDir()
	require.NoError(t, os.CopyFS(dir, os.DirFS(model)))
	require.NoError(t, os.Rename(all.save(t), filepath.Join(dir, "model.safetensors")))
	return dir
}

func TestRanksMatchOneProcessWithOnlyTheirOwnExperts(t *testing.T) {
	for _, c := range []struct {
		model  string
		shares [][]int
		bytes  int
	}{
		{ernieVL, [][]int{{0, 1, 4, 5}, {2, 3, 6, 7}}, 3104 + 2*3*96*(128+2*64+2*32)},
		{ernieVL, [][]int{{0, 4}, {1, 5}, {2, 6}, {3, 7}}, 3104 + 2*3*96*(128+64+32)},
		{longcat, [][]int{{0, 1, 2, 3}, {4, 5, 6, 7}}, 3120 + 2*3*64*4*32},
		{longcat, [][]int{{0, 1}, {2, 3}, {4, 5}, {6, 7}}, 3120 + 2*3*64*2*32},
	} {
		t.Run(fmt.Sprint(filepath.Base(c.model), ",", len(c.shares)), func(t *testing.T) {
			var models []string
			for _, own := range c.shares {
				models = append(models, withOnly(t, c.model, own))
			}
			report := runRanks(t, "cpu", c.model, over("mpi", models), "--input", caseOf(c.model))
			require.Len(t, report.Ranks, len(c.shares))
			for rank, use := range report.Ranks {
				assert.Equal(t, c.shares[rank], use.Experts)
				assert.Equal(t, c.bytes, use.Bytes)
				assert.InDelta(t, float64(report.Tokens)/float64(len(c.shares)), use.Tokens, 0.99)
			}
		})
	}
}

func TestRanksOutnumberReplayedTokens(t *testing.T) {
	in := tensors{
		"input":   tensorfile.FromFloat32s("input", readTensors(t, caseOf(longcat)).floats(t, "input")[:2*64], 2, 64),
		"ids":     tensorfile.FromInt32s("ids", []int32{7, -1, 9, 0, 3, 3, 4, 1}, 2, 4),
		"weights": tensorfile.FromFloat32s("weights", []float32{1, 2, 3, 4, 5, 6, 7, 8}, 2, 4),
	}
	for _, bound := range [][]string{nil, {"--rank-tokens", "1"}} {
		report := runRanks(t, "cpu", longcat, over("mpi", slices.Repeat([]string{longcat}, 3), bound...), "--input", in.save(t), "--replay", "--ban-after", "1")
		assert.Zero(t, report.Ranks[0].Tokens)
	}
}

func TestRanksUnderABoundMatchOneProcess(t *testing.T) {
	runRanks(t, "cpu", ernieVL, over("mpi", slices.Repeat([]string{ernieVL}, 4), "--rank-tokens", "300", "--per-machine", "2"), "--input", caseOf(ernieVL))
}

func TestBalanceEvensOutTheSlotsThatStatsCounted(t *testing.T) {
	flags := []string{"--tokens", "200", "--ban", "4,5,6,7"}
	loads := writeFile(t, "loads.json", succeed(t, append([]string{"stats", longcat, "--json"}, flags...)...))
	uses := runRanks(t, "cpu", longcat, over("mpi", []string{longcat, longcat}, "--balance", loads), flags...).Ranks
	assert.InEpsilon(t, uses[0].Slots, uses[1].Slots, 0.2, "an even split leaves rank 1 idle")
	assert.Len(t, uses[0].Experts, 4)
}

func TestRanksShareOneGPU(t *testing.T) {
	gputest.Driver(t)
	t.Run("mpi", func(t *testing.T) {
		runRanks(t, "cuda", longcat, over("mpi", []string{longcat, longcat}), "--input", caseOf(longcat))
	})
	t.Run("nccl", func(t *testing.T) {
		if os.Getenv("MOE_REQUIRE_NCCL") != "1" {
			t.Skip("MOE_REQUIRE_NCCL is not set")
		}
		// NCCL lets ranks share a GPU only if they claim to be on different hosts.
		runRanks(t, "cuda", ernieVL, func(flags ...string) (args []string) {
			for _, host := range []string{"first", "second", "third", "fourth"} {
				args = append(args, ":", "-n", "1", "env", "NCCL_HOSTID="+host, "NCCL_SOCKET_IFNAME=lo", "NCCL_NET=Socket")
				args = append(args, over("nccl", []string{ernieVL}, "--rank-tokens", "64")(flags...)[2:]...)
			}
			return args[1:]
		}, "--input", caseOf(ernieVL))
	})
}

func TestAFailedRankFailsTheRunAndLeavesNoOutput(t *testing.T) {
	out := scratch(t, "out.safetensors")
	differing := func(more ...string) func(...string) []string {
		return func(flags ...string) []string {
			return append(over("mpi", []string{longcat, longcat})(flags...), more...)
		} // for the last rank
	}
	for cause, launch := range map[string]func(...string) []string{
		"rank 1: .*nowhere":                over("mpi", []string{longcat, "nowhere"}),
		"runs another layer":               over("mpi", []string{longcat, ernieVL}),
		"runs another layer or placement":  differing("--top-k", "1"),
		"rank 1 has other tokens":          differing("--tokens", "8"),
		"rank 1 has other tokens or":       differing("--seed", "1"),
		"rank 1 has other tokens or masks": differing("--ban-after", "1"),
		"9 tokens on 2 ranks, one gets 5":  over("mpi", []string{longcat, longcat}, "--tokens", "9", "--rank-tokens", "4"),
		"has no loads for layer 1":         over("mpi", []string{longcat}, "--balance", writeFile(t, "empty.json", `{"layers": []}`)),
		"no header with the columns layer": over("mpi", []string{longcat}, "--balance", writeFile(t, "loads.txt", "1 2 3")),
	} {
		text, notes, err := mpitest.Run(t, launch("--device", "cpu", "--output", out)...)
		assert.Error(t, err)
		assert.Empty(t, text)
		assert.Regexp(t, "moe: .*"+cause, notes)
		assert.NoFileExists(t, out)
	}
}

func TestParallelRefusesWrongUsage(t *testing.T) {
	for line, cause := range map[string]string{
		"--parallel tcp":                  "mpi or nccl",
		"--balance B":                     "need --parallel",
		"--rank-timeout 1s":               "need --parallel",
		"--parallel mpi --rank-timeout 0": "positive",
		"--parallel mpi --rank-tokens 0":  "positive",
		"--parallel mpi --per-machine 2":  "needs --rank-tokens",
		"--parallel nccl --device cpu":    "--device cuda",
		"--parallel mpi --capacity 2":     "--capacity",
		"--parallel mpi --quantize q8_0":  "--quantize",
		"--parallel mpi --gpu-memory 1GB": "--gpu-memory",
	} {
		refuse(t, statusUsage, cause, strings.Fields("run M "+line)...)
	}
}
