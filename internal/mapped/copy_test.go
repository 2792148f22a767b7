//go:build unix

package mapped_test

import (
	"bytes"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/moe/moe/internal/mapped"
)

func copyBuffer(t *testing.T) []byte {
	buffer, err := mapped.Anonymous(3 * mapped.Sector)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, buffer.Unmap()) })
	return buffer
}

func TestACopyHasTheBytesOfAnyPart(t *testing.T) {
	const size = 50*mapped.Sector + 7
	contents, path, buffer := make([]byte, size), filepath.Join(t.TempDir(), "file"), copyBuffer(t)
	_, _ = rand.NewChaCha8([32]byte{}).Read(contents)
	require.NoError(t, os.WriteFile(path, contents, 0o600))
	f, err := mapped.Open(path)
	require.NoError(t, err)
	defer func() { assert.NoError(t, f.Close()) }()

	places := []int{0, 1, mapped.Sector - 1, mapped.Sector, 30 * mapped.Sector, 30*mapped.Sector + 1, size - 1, size}
	for _, direct := range []bool{false, true} {
		if direct {
			require.NoError(t, f.ReadDirect(buffer, 0))
		}
		for i, start := range places {
			for _, end := range places[i:] {
				for _, source := range [][]byte{f.Bytes(), contents} {
					var got bytes.Buffer
					require.NoError(t, mapped.Copy(&got, source[start:end], buffer))
					assert.True(t, bytes.Equal(contents[start:end], got.Bytes()), "bytes %d to %d, direct: %v", start, end, direct)
				}
			}
		}
	}
}

func TestACopyFailsIfEitherSideDoes(t *testing.T) {
	f, path := open(t)
	reader, writer := io.Pipe()
	require.NoError(t, reader.Close())
	assert.ErrorIs(t, mapped.Copy(writer, f.Bytes(), copyBuffer(t)), io.ErrClosedPipe)

	require.NoError(t, os.Truncate(path, 1<<17))
	assert.ErrorContains(t, mapped.Copy(io.Discard, f.Bytes(), copyBuffer(t)), "read "+path+": EOF")
}
