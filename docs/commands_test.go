//go:build unix

package docs_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// TestCommands gives each sh block to bash in a folder of its own, after testdata/shell.sh, which says what is not run in full.
func TestCommands(t *testing.T) {
	for _, program := range []string{"bash", "go"} {
		if _, err := exec.LookPath(program); err != nil {
			t.Skip(err)
		}
	}
	root, err := filepath.Abs("..")
	require.NoError(t, err)
	bin := t.TempDir()
	printed(t, exec.Command("go", "build", "-o", bin, "../cmd/moe"))

	run := func(t *testing.T, b block) {
		notes := filepath.Join(t.TempDir(), "notes")
		require.NoError(t, os.WriteFile(notes, nil, 0o600))
		shell := exec.CommandContext(t.Context(), "bash", "-c", read(t, "docs/testdata/shell.sh")+b.code)
		shell.Dir = t.TempDir()
		shell.Env = append(shell.Environ(), "root="+root, "bin="+bin, "notes="+notes)
		assert.Contains(t, printed(t, shell), b.output)

		noted, err := os.ReadFile(notes)
		require.NoError(t, err)
		if t.Logf("\n%s%s", b.code, noted); strings.Contains(string(noted), "skipped:") {
			t.SkipNow()
		}
	}
	eachBlock(t, "sh", run)
	eachBlock(t, "python", func(t *testing.T, b block) {
		run(t, block{code: "cat >script.py <<'EOF'\n" + b.code + "EOF\npython3 script.py\n"})
	})

	t.Run("the page on commands has every flag, and no other", func(t *testing.T) {
		help := ""
		for _, command := range regexp.MustCompile(`(?m)^  (\w+) .*\[flags\]$`).FindAllStringSubmatch(printed(t, exec.Command(bin+"/moe", "--help")), -1) {
			help += printed(t, exec.Command(bin+"/moe", command[1], "--help"))
		}
		assert.ElementsMatch(t, flagsIn(help), flagsIn(read(t, "docs/commands.md")))
	})
}

func printed(t *testing.T, cmd *exec.Cmd) string {
	t.Helper()
	out, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", out)
	return string(out)
}

func flagsIn(text string) []string {
	return slices.Compact(slices.Sorted(slices.Values(regexp.MustCompile(`--\w[\w-]*`).FindAllString(text, -1))))
}
