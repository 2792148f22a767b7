package main

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestImagesAreCurrent(t *testing.T) {
	require.NoError(t, current("../.."))
}

func TestEditedHeaderMakesItsUsersStale(t *testing.T) {
	root := t.TempDir()
	require.NoError(t, os.CopyFS(root, os.DirFS("../..")))
	require.NoError(t, writeManifest(root))
	require.NoError(t, os.WriteFile(filepath.Join(root, "src", "hopper.cuh"), nil, 0o644))

	outdated, err := stale(root)
	require.NoError(t, err)
	require.Equal(t, []image{{"grouped_hopper", "bf16", "hopper"}, {"grouped_hopper", "f16", "hopper"}}, outdated)
}

func TestMissingImageIsStale(t *testing.T) {
	root := t.TempDir()
	require.NoError(t, os.CopyFS(root, os.DirFS("../..")))
	require.NoError(t, os.Remove(filepath.Join(root, "built", "plan.portable.fatbin")))
	require.ErrorContains(t, current(root), "plan.portable.fatbin is stale")
}
