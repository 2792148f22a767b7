package offload

import (
	"errors"
	"math/bits"
	"unsafe"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/paging"
	"github.com/moe/moe/router"
)

// workspace is what one call at a time uses.
//
// Kernels read and write the pinned areas directly. A copy would wait behind the uploads, and take longer anyway.
type workspace struct {
	ids, weights, x, y, tables             pinnedArea
	gpuIDs, gpuWeights, gpuTable, gpuTotal deviceArea

	routed paging.Fence    // the call's slots are known
	done   paging.Fence    // the latest call is complete
	last   *experts.Stream // its stream
	waves  [wavesInFlight]wave
	turn   int // the waves so far, of all calls
	widest int // the most ids that a layer has

	hostStream   *experts.Stream
	hostIDs      []int32
	uses         [1 + router.MaxExperts]int // of -1, and of each id
	hits, misses []*expert
}

func (w *workspace) free() (err error) {
	for _, a := range []*deviceArea{
		&w.gpuIDs, &w.gpuWeights, &w.gpuTable, &w.gpuTotal,
		&w.ids.deviceArea, &w.weights.deviceArea, &w.x.deviceArea, &w.y.deviceArea, &w.tables.deviceArea,
	} {
		err = errors.Join(err, a.free())
	}
	return err
}

// deviceArea is memory for a matrix of 4-byte values, which grows as needed.
type deviceArea struct{ memory experts.Memory }

// pinnedArea is such memory that the host reaches too.
type pinnedArea struct {
	deviceArea
	bytes []byte
}

func (a *deviceArea) free() error {
	old := a.memory
	if a.memory = nil; old == nil {
		return nil
	}
	return old.Free()
}

// view returns the start of an area as a matrix. Growing loses the contents, after waiting for the call before.
func (p *pass) view(a *deviceArea, t experts.Type, rows, cols int, alloc func(bytes int) (experts.Memory, error)) experts.Buffer {
	if need := t.Bytes(rows * cols); a.memory == nil || a.memory.Size() < need {
		p.queue(func(experts.Queue) (err error) {
			if err := errors.Join(p.done.Wait(), a.free()); err != nil {
				return err
			}
			a.memory, err = alloc(1 << bits.Len(uint(max(need, 4096)-1)))
			return err
		})
	}
	return p.Buffer(func() (experts.Buffer, error) { return experts.NewBuffer(a.memory, t, rows, cols) })
}

func (p *pass) onDevice(a *deviceArea, t experts.Type, rows, cols int) experts.Buffer {
	return p.view(a, t, rows, cols, p.device.Backend().Alloc)
}

func (p *pass) pinned(a *pinnedArea, t experts.Type, rows, cols int) experts.Buffer {
	return p.view(&a.deviceArea, t, rows, cols, func(bytes int) (memory experts.Memory, err error) {
		a.bytes, memory, err = p.backend.Pin(bytes)
		return memory, err
	})
}

// onHost returns the host's side of a view.
func (a *pinnedArea) onHost(t experts.Type, rows, cols int) (experts.Buffer, error) {
	return experts.WrapBytes(t, a.bytes[:t.Bytes(rows*cols)], rows, cols)
}

func (a *pinnedArea) int32s() []int32 {
	return unsafe.Slice((*int32)(unsafe.Pointer(unsafe.SliceData(a.bytes))), len(a.bytes)/4)
}
