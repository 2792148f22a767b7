package driver

import (
	"errors"
	"unsafe"

	"github.com/moe/moe/cuda/internal/libcuda"
)

func (g *gpu) NewStream() (s Stream, err error) {
	err = g.context.Call(libcuda.StreamCreate, uintptr(unsafe.Pointer(&s)), libcuda.StreamNonBlocking)
	return s, err
}

func (g *gpu) DestroyStream(s Stream) error { return g.context.Do(libcuda.StreamDestroy, uintptr(s)) }

func (g *gpu) SyncStream(s Stream) error { return g.context.Do(libcuda.StreamSynchronize, uintptr(s)) }

func (g *gpu) NewEvent() (Event, error) { return g.newEvent(libcuda.EventDefault) }

func (g *gpu) NewFence() (Event, error) { return g.newEvent(libcuda.EventDisableTiming) }

func (g *gpu) newEvent(flags uintptr) (e Event, err error) {
	err = g.context.Call(libcuda.EventCreate, uintptr(unsafe.Pointer(&e)), flags)
	return e, err
}

func (g *gpu) DestroyEvent(e Event) error { return g.context.Do(libcuda.EventDestroy, uintptr(e)) }

func (g *gpu) Record(e Event, s Stream) error {
	return g.context.Do(libcuda.EventRecord, uintptr(e), uintptr(s))
}

func (g *gpu) Await(s Stream, e Event) error {
	return g.context.Do(libcuda.StreamWaitEvent, uintptr(s), uintptr(e), 0)
}

func (g *gpu) SyncEvent(e Event) error { return g.context.Do(libcuda.EventSynchronize, uintptr(e)) }

func (g *gpu) Reached(e Event) (bool, error) { return g.query(libcuda.EventQuery, uintptr(e)) }

func (g *gpu) Idle(s Stream) (bool, error) { return g.query(libcuda.StreamQuery, uintptr(s)) }

func (g *gpu) query(e *libcuda.Entry, handle uintptr) (done bool, err error) {
	err = g.context.Do(e, handle)
	if errors.Is(err, libcuda.ErrNotReady) {
		return false, nil
	}
	return err == nil, err
}

func (g *gpu) Elapsed(start, end Event) (milliseconds float32, err error) {
	if err := g.SyncEvent(end); err != nil {
		return 0, err
	}
	err = g.context.Call(libcuda.EventElapsedTime, uintptr(unsafe.Pointer(&milliseconds)), uintptr(start), uintptr(end))
	return milliseconds, err
}

func (g *gpu) BeginCapture(s Stream) error {
	return g.context.Do(libcuda.StreamBeginCapture, uintptr(s), libcuda.CaptureRelaxed)
}

func (g *gpu) Capturing(s Stream) (bool, error) {
	_, capturing, err := g.CaptureID(s)
	if errors.Is(err, libcuda.ErrCaptureSpoiled) {
		return true, nil
	}
	return capturing, err
}

func (g *gpu) CaptureID(s Stream) (id uint64, capturing bool, err error) {
	return g.context.CaptureID(uintptr(s))
}

func (g *gpu) WatchGraph(s Stream) (gone func() bool, err error) {
	return g.context.WatchGraph(uintptr(s))
}

func (g *gpu) EndCapture(s Stream) (graph Graph, err error) {
	var recorded uintptr // CUgraph
	if err := g.context.Call(libcuda.StreamEndCapture, uintptr(s), uintptr(unsafe.Pointer(&recorded))); err != nil {
		return 0, err
	}
	err = g.context.Call(libcuda.GraphInstantiate, uintptr(unsafe.Pointer(&graph)), recorded, 0)
	return graph, errors.Join(err, g.context.Do(libcuda.GraphDestroy, recorded))
}

func (g *gpu) LaunchGraph(graph Graph, s Stream) error {
	return g.context.Do(libcuda.GraphLaunch, uintptr(graph), uintptr(s))
}

func (g *gpu) DestroyGraph(graph Graph) error {
	return g.context.Do(libcuda.GraphExecDestroy, uintptr(graph))
}
