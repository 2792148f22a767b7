package synthetic

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/moe/moe/experts"
)

func TestMatrixHasItsDeviation(t *testing.T) {
	for _, typ := range experts.Types() {
		m, err := Matrix(1, 0.02, typ, 512, 1024)
		if typ == experts.I32 {
			require.Error(t, err)
			continue
		}
		require.NoError(t, err)
		values, err := m.Float32s()
		require.NoError(t, err)
		var mean, square float64
		for _, v := range values {
			mean, square = mean+float64(v)/float64(len(values)), square+float64(v*v)/float64(len(values))
		}
		assert.InDelta(t, 0, mean, 0.001, typ)
		assert.InDelta(t, 0, math.Log2(math.Sqrt(square)/0.02), 0.5, typ)
	}
	_, err := Matrix(1, 1, experts.Q4_K, 3, 100)
	assert.ErrorContains(t, err, "blocks of 256")
}
