//go:build unix

package main

import (
	"context"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// asCommand makes the test binary stand in for the command.
const asCommand = "MOE_TEST_AS_COMMAND"

func TestMain(m *testing.M) {
	if os.Getenv(asCommand) != "" {
		main()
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
		path := writeFile(t, "out.svg", "old")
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
		assert.Regexp(t, "writing .*out.svg: .*file too large", string(out))
	})
}

func TestAnInterruptedCommandWritesNothing(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	keepsTheOldOutput(t, func(args []string) {
		assert.Equal(t, statusFailure, execute(ctx, args, console{out: io.Discard, err: io.Discard}), args)
	})
}
