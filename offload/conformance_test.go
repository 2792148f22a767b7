package offload_test

import (
	"errors"
	"io"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/moe/moe"
	"github.com/moe/moe/cuda"
	"github.com/moe/moe/experts"
	"github.com/moe/moe/experts/conformance"
	"github.com/moe/moe/experts/cpu"
	"github.com/moe/moe/internal/testkit/gputest"
	"github.com/moe/moe/internal/testkit/mock"
	"github.com/moe/moe/offload"
)

// alone is a layer that has a cache to itself.
type alone struct {
	*moe.Layer
	cache *offload.Cache
}

func (a alone) Close() error { return a.cache.Close() }

// conform gives each layer room for half of its experts.
func conform(t *testing.T, s conformance.Subject) {
	with := func(options offload.Options) conformance.Subject {
		s.Load = func(dev *experts.Device, spec experts.Spec) (_ conformance.Layer, err error) {
			specs, options := []experts.Spec{spec}, options
			if options.Memory, err = budget(dev, specs, 1, 2); err != nil {
				return nil, err
			}
			cache, err := offload.New(dev, specs, options)
			if err != nil {
				return nil, err
			}
			return alone{cache.Layers()[0], cache}, nil
		}
		return s
	}
	t.Run("Default", func(t *testing.T) { conformance.Properties(t, with(offload.Options{})) })
	t.Run("Uploaded", func(t *testing.T) { conformance.Properties(t, with(ways["uploaded"])) })
	t.Run("Soak", func(t *testing.T) { conformance.Soak(t, with(offload.Options{})) })
	assert.Zero(t, s.Held())
}

func TestConformanceOnTheMock(t *testing.T) {
	ration := -1
	backend := &mock.Backend{FastBus: true, Fail: func() error {
		if ration == 0 {
			return errors.New("the ration is spent: OUT_OF_MEMORY")
		}
		if ration > 0 {
			ration--
		}
		return nil
	}}
	conform(t, conformance.Subject{
		Open: func() (*experts.Device, error) { return backend.Open(), nil },
		Held: backend.Held, Ration: func(n int) { ration = n },
	})
}

func TestConformanceOnTheGPU(t *testing.T) {
	meter := gputest.NewMeter(t)
	conform(t, conformance.Subject{
		Open: func() (*experts.Device, error) { return cuda.Open(cuda.Options{Driver: meter}) },
		Held: meter.Held, Ration: meter.Ration,
	})
}

// streamed is a layer that has a file to itself too.
type streamed struct {
	alone
	file io.Closer
}

func (s streamed) Close() error { return errors.Join(s.alone.Close(), s.file.Close()) }

func TestConformanceFromDisk(t *testing.T) {
	var count atomic.Int64
	conformance.Properties(t, conformance.Subject{
		Open: func() (*experts.Device, error) { return cpu.Open(cpu.Options{Threads: 1}) },
		Load: func(dev *experts.Device, spec experts.Spec) (conformance.Layer, error) {
			spec, file := moveToFile(t, spec)
			specs := []experts.Spec{spec, spec, spec, spec} // so that they outgrow the budget, however few experts each has
			least, most, err := offload.HostNeed(specs)
			if err != nil {
				return nil, errors.Join(err, file.Close())
			}
			cache, err := offload.New(dev, specs, offload.Options{HostMemory: max(least, most/16)})
			if err != nil {
				return nil, errors.Join(err, file.Close())
			}
			if cache.HostMemory() > 0 {
				count.Add(1)
			}
			return streamed{alone{cache.Layers()[0], cache}, file}, nil
		},
	})
	t.Cleanup(func() { assert.Positive(t, count.Load()) })
}
