//go:build gorgoniacu && cgo

package gorgoniacu

import (
	"gorgonia.org/cu"

	"github.com/moe/moe/cuda/driver"
	"github.com/moe/moe/cuda/internal/libcuda"
)

func (g *gpu) NewStream() (driver.Stream, error) {
	return create[driver.Stream](g, libcuda.StreamCreate, func() (cu.Stream, error) { return cu.MakeStream(cu.NonBlocking) })
}

func (g *gpu) DestroyStream(s driver.Stream) error {
	stream := cast[cu.Stream](s)
	return g.in(libcuda.StreamDestroy, stream.Destroy)
}

func (g *gpu) SyncStream(s driver.Stream) error {
	return g.in(libcuda.StreamSynchronize, cast[cu.Stream](s).Synchronize)
}

func (g *gpu) NewEvent() (driver.Event, error) {
	return create[driver.Event](g, libcuda.EventCreate, func() (cu.Event, error) { return cu.MakeEvent(cu.DefaultEvent) })
}

func (g *gpu) NewFence() (driver.Event, error) {
	return create[driver.Event](g, libcuda.EventCreate, func() (cu.Event, error) { return cu.MakeEvent(cu.DisableTiming) })
}

func (g *gpu) DestroyEvent(e driver.Event) error {
	event := cast[cu.Event](e)
	return g.in(libcuda.EventDestroy, func() error { return cu.DestroyEvent(&event) })
}

func (g *gpu) Record(e driver.Event, s driver.Stream) error {
	return g.in(libcuda.EventRecord, func() error { return cast[cu.Event](e).Record(cast[cu.Stream](s)) })
}

func (g *gpu) Await(s driver.Stream, e driver.Event) error {
	return g.in(libcuda.StreamWaitEvent, func() error { return cast[cu.Stream](s).Wait(cast[cu.Event](e), 0) })
}

func (g *gpu) SyncEvent(e driver.Event) error {
	return g.in(libcuda.EventSynchronize, cast[cu.Event](e).Synchronize)
}

func (g *gpu) Elapsed(start, end driver.Event) (float32, error) {
	if err := g.SyncEvent(end); err != nil {
		return 0, err
	}
	var milliseconds float64
	err := g.in(libcuda.EventElapsedTime, func() (err error) {
		milliseconds, err = cast[cu.Event](start).Elapsed(cast[cu.Event](end))
		return err
	})
	return float32(milliseconds), err
}
