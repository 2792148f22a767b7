package tensorfile_test

import (
	"bytes"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/moe/moe/models/tensorfile"
)

func TestRewriteKeepsTheChosenRunsOfALargeTensor(t *testing.T) {
	values := make([]int32, 1<<20+3)
	for i := range values {
		values[i] = int32(i)
	}
	source, expected := filepath.Join(t.TempDir(), "source"), filepath.Join(t.TempDir(), "expected")
	kept := slices.Concat(values[1:400_000], values[500_000:500_002], values[600_001:])
	require.NoError(t, tensorfile.Write(source, tensorfile.FromInt32s("a", values, len(values))))
	require.NoError(t, tensorfile.Write(expected, tensorfile.FromInt32s("b", kept, len(kept))))
	f, err := tensorfile.Open(source)
	require.NoError(t, err)
	defer func() { assert.NoError(t, f.Close()) }()
	a, _ := f.Tensor("a")

	var got bytes.Buffer
	runs := [][2]int{{4, 4 * 400_000}, {4 * 500_000, 4 * 500_002}, {4 * 600_001, len(a.Data)}}
	require.NoError(t, f.Rewrite(&got, []tensorfile.Excerpt{{Name: "b", Shape: []int{len(kept)}, From: a, Runs: runs}}, nil))
	want, err := os.ReadFile(expected)
	require.NoError(t, err)
	assert.True(t, bytes.Equal(want, got.Bytes()), "the file differs from one that is written from the kept values")
}
