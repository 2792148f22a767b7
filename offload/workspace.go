package offload

import (
	"errors"
	"math/bits"
	"unsafe"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/disk"
	"github.com/moe/moe/internal/paging"
	"github.com/moe/moe/router"
)

// workspace is the memory and the fences that the calls of a cache use, one call at a time.
//
// Kernels read and write the pinned areas directly. A copy would wait behind the uploads, and take longer anyway.
type workspace struct {
	ids, weights, pinnedFactors, nans, x, y, tables  pinnedArea
	gpuIDs, gpuWeights, gpuTable, gpuTotal, gpuSteps deviceArea

	routed paging.Fence    // reached when the current call's ids are known
	done   paging.Fence    // reached when the latest call is complete
	last   *experts.Stream // the stream of the latest call
	waves  [wavesInFlight]wave
	turn   int // counts the parts that all calls so far have queued on the device
	widest int // the most ids that a layer has

	hostStream   *experts.Stream
	hostIDs      []int32
	uses         [1 + router.MaxExperts]int // the current call's slots with the id -1, and with each other id
	hits, misses []*expert

	reading   *disk.Reading // of the experts that are being uploaded, or nil
	scratch   streamScratch
	hostSteps area
}

func (w *workspace) free() error {
	w.scratch = streamScratch{}
	err := w.hostSteps.free()
	for _, a := range []*deviceArea{&w.gpuIDs, &w.gpuWeights, &w.gpuTable, &w.gpuTotal, &w.gpuSteps} {
		err = errors.Join(err, a.free(), a.spill.free())
	}
	for _, a := range []*pinnedArea{&w.ids, &w.weights, &w.pinnedFactors, &w.nans, &w.x, &w.y, &w.tables} {
		err = errors.Join(err, a.free())
	}
	return err
}

// area is memory for a matrix of 4-byte values, which grows as needed.
type area struct{ memory experts.Memory }

// pinnedArea is an area in host memory that kernels reach too.
type pinnedArea struct {
	area
	bytes []byte
}

// deviceArea is an area in the device's memory. A matrix for which the device has no room goes to spill.
type deviceArea struct {
	area
	spill pinnedArea
}

func (a *area) holds(bytes int) bool { return a.memory != nil && a.memory.Size() >= bytes }

func (a *area) free() error {
	old := a.memory
	if a.memory = nil; old == nil {
		return nil
	}
	return old.Free()
}

// grown returns the size of an area that must hold so many bytes. The room to spare, up to a quarter, keeps
// batches that grow slowly from allocating in every call.
func grown(bytes int) int {
	step := max(1<<bits.Len(uint(bytes))/8, 4096)
	return max((bytes+step-1)/step, 1) * step
}

// view returns the start of an area as a matrix. To grow, it waits for the previous call, and loses the area's contents.
func (c *pagedCall) view(a *area, t experts.Type, rows, cols int, alloc func(bytes int) (experts.Memory, error)) experts.Buffer {
	if need := t.Bytes(rows * cols); !a.holds(need) {
		c.queue(func(experts.Queue) (err error) {
			if err := errors.Join(c.done.Wait(), a.free()); err != nil {
				return err
			}
			a.memory, err = alloc(grown(need))
			return err
		})
	}
	return c.Buffer(func() (experts.Buffer, error) { return experts.NewBuffer(a.memory, t, rows, cols) })
}

// onDevice returns a matrix for kernels. It takes at most half of what is free on the device, so that the back end still finds
// scratch memory. A larger matrix lies in pinned memory, which is slower but lets any batch run.
func (c *pagedCall) onDevice(a *deviceArea, t experts.Type, rows, cols int) experts.Buffer {
	if need := t.Bytes(rows * cols); !a.holds(need) {
		var free int
		c.queue(func(experts.Queue) (err error) {
			free, err = c.backend.FreeBytes()
			return err
		})
		if grown(need) > free/2 {
			return c.pinned(&a.spill, t, rows, cols)
		}
	}
	return c.view(&a.area, t, rows, cols, c.device.Backend().Alloc)
}

func (c *pagedCall) pinned(a *pinnedArea, t experts.Type, rows, cols int) experts.Buffer {
	return c.view(&a.area, t, rows, cols, func(bytes int) (memory experts.Memory, err error) {
		a.bytes, memory, err = c.backend.Pin(bytes)
		return memory, err
	})
}

// onHost returns the host's side of a view.
func (a *pinnedArea) onHost(t experts.Type, rows, cols int) (experts.Buffer, error) {
	return experts.WrapBytes(t, a.bytes[:t.Bytes(rows*cols)], rows, cols)
}

func (a *pinnedArea) float32s() []float32 {
	return unsafe.Slice((*float32)(unsafe.Pointer(unsafe.SliceData(a.bytes))), len(a.bytes)/4)
}

func (a *pinnedArea) int32s() []int32 {
	return unsafe.Slice((*int32)(unsafe.Pointer(unsafe.SliceData(a.bytes))), len(a.bytes)/4)
}
