package cuda

import (
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/moe/moe/cuda/driver"
)

// stallingGPU is a fake whose streams can stay busy.
type stallingGPU struct {
	*fakeGPU
	stalled bool
}

func (g *stallingGPU) Idle(driver.Stream) (bool, error) { return !g.stalled, nil }
func (*stallingGPU) Pin([]byte) (driver.Pointer, error) { return 1, nil }
func (*stallingGPU) Unpin([]byte) error                 { return nil }

func TestSyncReturnsTheFailureOfAWatchEvenIfTheStreamNeverFinishes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		gpu := &stallingGPU{fakeGPU: newFakeGPU(h100)}
		d := open(t, Options{Driver: fakeDriver{gpu: gpu.fakeGPU}})
		d.backend.gpu = gpu
		var failure error
		s, stop := must(d.NewStream()), d.backend.Watch(func() error { return failure })
		sync := func() (time.Duration, error) {
			start := time.Now()
			_, err := s.Sync()
			return time.Since(start), err
		}
		_, err := sync()
		require.NoError(t, err)

		failure = errors.New("a rank is lost")
		took, err := sync()
		assert.ErrorIs(t, err, failure)
		assert.Zero(t, took)

		gpu.stalled = true
		took, err = sync()
		assert.ErrorIs(t, err, failure)
		assert.InDelta(t, drainGrace, took, float64(10*time.Millisecond))

		stop()
		_, err = sync()
		assert.NoError(t, err)
	})
}

func TestRecordingsShareScratchMemory(t *testing.T) {
	gpu := newFakeGPU(h100)
	d := open(t, Options{Driver: fakeDriver{gpu: gpu}})
	s := must(d.NewStream())
	record := func() {
		must(d.backend.Record(s.Queue(), func() error {
			_, err := s.Scratch(8 << 20)
			return err
		}))
	}
	record()
	used := gpu.used
	record()
	assert.Equal(t, used, gpu.used)
	require.NoError(t, d.Close())
	assert.Equal(t, []bool{true, true}, gpu.gone, "closing the device destroys them")
	assert.Zero(t, gpu.used)
}
