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
	require.NoError(t, writeManifest(root, nil))
	require.NoError(t, os.WriteFile(filepath.Join(root, "src", "formats", "q8_0.cuh"), nil, 0o644))

	outdated, err := stale(root)
	require.NoError(t, err)
	require.Equal(t, []image{{"products", "q8_0", "hopper"}, {"products", "q8_0", "portable"}}, outdated)

	require.NoError(t, os.WriteFile(filepath.Join(root, "src", "ptx.cuh"), nil, 0o644))
	outdated, err = stale(root)
	require.NoError(t, err)
	require.Equal(t, images(root), outdated, "every source includes that header, most of them through others")
}

func TestMissingImageIsStale(t *testing.T) {
	root := t.TempDir()
	require.NoError(t, os.CopyFS(root, os.DirFS("../..")))
	require.NoError(t, os.Remove(filepath.Join(root, "built", "plan.portable.fatbin.gz")))
	require.ErrorContains(t, current(root), "plan.portable.fatbin.gz is stale")
}
