// Package backendtest is what the tests of this module's own back ends need beside the conformance suite.
// Only tests import it.
package backendtest

import (
	"flag"
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

// Fixtures returns the module's testdata folder. It searches up from the working directory, since a test
// binary may run far from where it was built.
func Fixtures(t testing.TB) fs.FS {
	t.Helper()
	dir, err := os.Getwd()
	require.NoError(t, err)
	for ; ; dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "go.mod")); err == nil {
			return os.DirFS(filepath.Join(dir, "testdata"))
		}
		require.NotEqual(t, dir, filepath.Dir(dir), "no go.mod lies above the working directory")
	}
}

// LongSoak reports whether MOE_SOAK asks for the whole soak, which needs the machine to itself.
func LongSoak() bool { return os.Getenv("MOE_SOAK") == "1" && !testing.Short() }

// full reports whether MOE_FULL asks for the suites that take minutes.
func full() bool { return os.Getenv("MOE_FULL") == "1" }

// SkipUnlessFull leaves a slow test to runs with MOE_FULL=1, such as that of .ci/run.
func SkipUnlessFull(t *testing.T) {
	t.Helper()
	if !full() {
		t.Skip("it is slow, and needs MOE_FULL=1")
	}
}

// ShortUnlessFull runs the rest of a test, which must not be a parallel one, as -short does, unless MOE_FULL is 1.
func ShortUnlessFull(t *testing.T) {
	t.Helper()
	if !full() && !testing.Short() {
		require.NoError(t, flag.Set("test.short", "true"))
		t.Cleanup(func() { require.NoError(t, flag.Set("test.short", "false")) })
	}
}
