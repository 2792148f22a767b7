package disk

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/mapped"
)

// storeOf returns a store with room for so many sectors, and a use of an expert of each size in sectors.
// Every byte of an expert holds its number.
func storeOf(t *testing.T, room int, sizes ...int) (*Store, []Use) {
	t.Helper()
	var content []byte
	for i, size := range sizes {
		content = append(content, bytes.Repeat([]byte{byte(i)}, size*mapped.Sector)...)
	}
	path := filepath.Join(t.TempDir(), "experts")
	require.NoError(t, os.WriteFile(path, content, 0o600))
	file, err := mapped.Open(path)
	require.NoError(t, err)
	var all []*Expert
	var uses []Use
	data := file.Bytes()
	for i, size := range sizes {
		weights, err := experts.WrapBytes(experts.F32, data[:size*mapped.Sector], size, mapped.Sector/4)
		require.NoError(t, err)
		all, data = append(all, NewExpert(experts.Expert{Up: experts.Matrix{Weights: weights}})), data[size*mapped.Sector:]
		uses = append(uses, Use{all[i], 1})
	}
	s, err := NewStore(all, 1, room*mapped.Sector)
	require.NoError(t, err)
	t.Cleanup(func() {
		assert.NoError(t, s.Close())
		assert.Zero(t, s.used)
		assert.NoError(t, file.Close())
	})
	return s, uses
}

func TestTheNextExpertsAreBeingReadWhileOneIsInUse(t *testing.T) {
	s, uses := storeOf(t, 4, 1, 1, 1, 1, 1, 1, 1, 1)
	r := s.Begin(uses, 1)
	for i := range uses {
		_, err := r.Take(t.Context(), 1)
		require.NoError(t, err)
		for _, next := range r.list[i:min(i+LeastAhead, len(uses))] {
			assert.NotNil(t, next.filling, "while expert %d is in use", i)
		}
	}
	require.NoError(t, r.End())
	assert.Equal(t, Stats{Reads: 8, Bytes: 8 * mapped.Sector}, s.Stats())
}

func TestExpertsOfManySizesTakeTurnsWithinTheRoom(t *testing.T) {
	const room = 45
	sizes := []int{20, 3, 17, 1, 40, 16, 3, 20, 9}
	s, uses := storeOf(t, room, sizes...)
	for range 3 {
		r := s.Begin(uses, 1)
		for i, size := range sizes {
			taken, err := r.Take(t.Context(), 1)
			require.NoError(t, err)
			got, err := taken[0].Up.Weights.Bytes()
			require.NoError(t, err)
			require.True(t, bytes.Equal(bytes.Repeat([]byte{byte(i)}, size*mapped.Sector), got), "expert %d", i)
			require.LessOrEqual(t, s.used, room*mapped.Sector)
		}
		require.NoError(t, r.End())
	}
	assert.Equal(t, uses[0].frameBytes, uses[5].frameBytes, "experts of similar sizes can exchange frames")
}

func TestAShortageOfMemoryDoesNotOutlastItsReading(t *testing.T) {
	s, uses := storeOf(t, 8, 1, 8)
	s.room = mapped.Sector // as allocate leaves it
	r := s.Begin(uses[1:], 1)
	_, err := r.Take(t.Context(), 1)
	require.NoError(t, errors.Join(err, r.End()))
}
