package bench

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/moe/moe/cuda/driver"
)

// ledger is a GPU that knows only how much of its memory is free.
type ledger struct {
	driver.GPU
	free int
}

func (l *ledger) MemoryInfo() (free, total int, err error) { return l.free, l.free, nil }

func TestFreeingWeightsLeavesTheDriverTimeToClearThem(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		gpu := &ledger{free: 1e8}
		weights := holdings{func() error {
			gpu.free += 1e9
			return nil
		}}
		b, start := &Bench{Options: Options{GPU: &GPU{GPU: gpu}}}, time.Now()
		require.NoError(t, b.freeWeights(&weights))
		assert.Equal(t, 20*time.Millisecond, time.Since(start))
	})
}
