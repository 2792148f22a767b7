//go:build unix

package cli

import (
	"context"
	"errors"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/moe/moe/models/tensorfile"
)

// asCommand makes the test binary stand in for the command.
const asCommand = "MOE_TEST_AS_COMMAND"

func TestMain(m *testing.M) {
	if os.Getenv(asCommand) != "" {
		Main()
	}
	m.Run()
}

// keepsTheOldOutput has each command that writes a file fail over an earlier one.
func keepsTheOldOutput(t *testing.T, fail func(args []string)) {
	for _, args := range [][]string{
		{"run", mixtral, "--device", "cpu", "--output"},
		{"mulmat", products, "--device", "cpu", "--output"},
		{"stats", caseOf(mixtral), "--plot"},
	} {
		path := writeFile(t, "out"+map[string]string{"--plot": ".svg"}[args[len(args)-1]], "old")
		fail(append(args, path))
		content, err := os.ReadFile(path)
		require.NoError(t, err)
		assert.Equal(t, "old", string(content), args)
		entries, err := os.ReadDir(filepath.Dir(path))
		require.NoError(t, err)
		assert.Len(t, entries, 1, args)
	}
}

func TestAFullDiskLeavesNoPartialOutput(t *testing.T) {
	keepsTheOldOutput(t, func(args []string) {
		cmd := exec.CommandContext(t.Context(), "sh", append([]string{"-c", `ulimit -f 1 && exec "$0" "$@"`, os.Args[0]}, args...)...)
		cmd.Env = append(os.Environ(), asCommand+"=1")
		out, err := cmd.CombinedOutput()
		assert.EqualError(t, err, "exit status 1")
		assert.Regexp(t, "writing .*out.*: .*file too large", string(out))
	})
}

func TestAJobThatOutgrowsUlimitIsRefusedInOneLine(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("only Linux enforces these limits")
	}
	for _, limit := range []string{"-v", "-d"} {
		script := "ulimit " + limit + ` 3145728 && exec "$0" "$@"`
		cmd := exec.CommandContext(t.Context(), "sh", "-c", script, os.Args[0], "run", mixtral, "--tokens", "10000000")
		cmd.Env = append(os.Environ(), asCommand+"=1", "GOMAXPROCS=2") // each thread takes address space
		out, err := cmd.CombinedOutput()
		assert.EqualError(t, err, "exit status 1")
		assert.Regexp(t, `^moe: 10000000 tokens: it needs .* leaves .*\n$`, string(out))
	}
}

func TestAnOutputNeverMixesWithWhatIsPrinted(t *testing.T) {
	log := writeFile(t, "log", "earlier\n")
	run := func(output string) (string, error) {
		cmd := exec.CommandContext(t.Context(), "sh", "-c", `"$0" run "$1" --device cpu --output `+output, os.Args[0], mixtral, log)
		cmd.Env = append(os.Environ(), asCommand+"=1")
		said, err := cmd.CombinedOutput()
		return string(said), err
	}
	for _, output := range []string{"/dev/stdout", "/dev/stderr", `/dev/stdout >>"$2"`, `"$2" >>"$2"`} {
		said, err := run(output)
		assert.EqualError(t, err, "exit status 1", output)
		assert.Contains(t, said, "prints its report or its errors there", output)
	}
	content, err := os.ReadFile(log)
	require.NoError(t, err)
	assert.Equal(t, "earlier\n", string(content))
	_, err = run("/dev/null >/dev/null")
	assert.NoError(t, err)
}

func TestOutputsObeyTheUmask(t *testing.T) {
	defer syscall.Umask(syscall.Umask(0o027))
	for name, args := range map[string][]string{"out": {"run", mixtral, "--output"}, "out.svg": {"stats", caseOf(mixtral), "--plot"}} {
		path := scratch(t, name)
		succeed(t, append(args, path)...)
		info, err := os.Stat(path)
		require.NoError(t, err)
		assert.Equal(t, os.FileMode(0o640), info.Mode(), args)
	}
}

func TestAnInterruptedCommandWritesNothing(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	keepsTheOldOutput(t, func(args []string) {
		var said strings.Builder
		assert.Equal(t, statusFailure, execute(ctx, args, console{out: io.Discard, err: &said}), args)
		assert.Contains(t, said.String(), "moe: interrupted\n")
	})
}

// stoppedWhileWriting starts a command and stops it while a temporary file lies beside its output, if it is quick enough.
func stoppedWhileWriting(t *testing.T, input, output string) (cmd *exec.Cmd, caught bool) {
	cmd = exec.CommandContext(t.Context(), os.Args[0], "mulmat", input, "--device", "cpu", "--output", output)
	cmd.Env = append(os.Environ(), asCommand+"=1")
	require.NoError(t, cmd.Start())
	writing := func() bool {
		entries, err := os.ReadDir(filepath.Dir(output))
		if err != nil || len(entries) == 0 || entries[0].Name() == filepath.Base(output) {
			return false
		}
		info, err := entries[0].Info()
		return err == nil && info.Size() > 0 // an empty one only tests that the folder can be written
	}
	require.Eventually(t, func() bool {
		_, err := os.Stat(output)
		return writing() || err == nil
	}, time.Minute, 200*time.Microsecond)
	require.NoError(t, cmd.Process.Signal(syscall.SIGSTOP))
	var status syscall.WaitStatus
	_, err := syscall.Wait4(cmd.Process.Pid, &status, syscall.WUNTRACED, nil)
	require.NoError(t, err)
	return cmd, status.Stopped() && writing()
}

func TestASignalDuringAWriteLeavesAWholeFileAndNoOther(t *testing.T) {
	const tokens, outputs = 512, 1 << 14
	input := tensors{
		"weights": tensorfile.FromFloat32s("weights", make([]float32, outputs), 1, outputs, 1),
		"input":   tensorfile.FromFloat32s("input", make([]float32, tokens), tokens, 1, 1),
		"ids":     tensorfile.FromInt32s("ids", slices.Repeat([]int32{-1}, tokens), tokens, 1),
	}.save(t)
	for _, signal := range []syscall.Signal{syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP} {
		for attempt, caught := 0, false; !caught; attempt++ {
			require.Less(t, attempt, 20, "every write ended too soon")
			output := scratch(t, "out.safetensors")
			var cmd *exec.Cmd
			cmd, caught = stoppedWhileWriting(t, input, output)
			err := errors.Join(cmd.Process.Signal(signal), cmd.Process.Signal(syscall.SIGCONT))
			ended := cmd.Wait()
			if caught {
				require.NoError(t, err)
				entries, err := os.ReadDir(filepath.Dir(output))
				require.NoError(t, err)
				assert.Len(t, entries, 1, "%v, then %v", signal, ended)
				assert.Equal(t, []int{tokens, 1, outputs}, readTensors(t, output)["output"].Shape)
			}
		}
	}
}

func TestAFullDiskLeavesNoPartOfAPrunedCheckpoint(t *testing.T) {
	folder := t.TempDir()
	cmd := exec.CommandContext(t.Context(), "sh", "-c", `ulimit -f 8 && exec "$0" "$@"`, os.Args[0], "prune", mixtral, "--remove", "1", "--output", folder+"/out")
	cmd.Env = append(os.Environ(), asCommand+"=1")
	out, err := cmd.CombinedOutput()
	assert.EqualError(t, err, "exit status 1")
	assert.Regexp(t, "writing .*out: .*file too large", string(out))
	entries, err := os.ReadDir(folder)
	require.NoError(t, err)
	assert.Empty(t, entries)
}
