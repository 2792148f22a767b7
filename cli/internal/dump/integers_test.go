package dump_test

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/moe/moe/cli/internal/dump"
	"github.com/moe/moe/models/tensorfile"
)

func TestFloatsAreIntegersOnlyIfTheyAreExact(t *testing.T) {
	values, err := dump.Integers(tensorfile.FromFloat32s("ids", []float32{-1, 0, 767}, 3))
	require.NoError(t, err)
	assert.Equal(t, []int32{-1, 0, 767}, values)

	for _, value := range []float32{0.5, 1 << 24, float32(math.NaN()), float32(math.Inf(-1))} {
		_, err := dump.Integers(tensorfile.FromFloat32s("ids", []float32{0, value}, 2))
		assert.ErrorContains(t, err, "at position 1", value)
	}
	// These are 255 and 256, which 257 rounds to as well.
	_, err = dump.Integers(tensorfile.Tensor{Name: "ids", DType: "BF16", Shape: []int{2}, Data: []byte{0x7f, 0x43, 0x80, 0x43}})
	assert.ErrorContains(t, err, "256 at position 1")
}
