package driver

import (
	"errors"
	"fmt"
	"runtime"
	"unsafe"

	"github.com/moe/moe/cuda/internal/libcuda"
	"github.com/moe/moe/cuda/internal/strided"
)

func (g *gpu) MemoryInfo() (free, total int, err error) {
	err = g.context.Call(libcuda.MemGetInfo, uintptr(unsafe.Pointer(&free)), uintptr(unsafe.Pointer(&total)))
	return free, total, err
}

func (g *gpu) Alloc(bytes int) (p Pointer, err error) {
	if bytes <= 0 {
		return 0, checkSize(bytes)
	}
	err = g.context.Call(libcuda.MemAlloc, uintptr(unsafe.Pointer(&p)), uintptr(bytes))
	return p, err
}

func checkSize(bytes int) error {
	if bytes < 0 {
		return fmt.Errorf("a size of %d bytes is negative", bytes)
	}
	return nil
}

func (g *gpu) Free(p Pointer) error {
	if p == 0 {
		return nil
	}
	return g.context.Do(libcuda.MemFree, uintptr(p))
}

func (g *gpu) Pin(host []byte) (p Pointer, err error) {
	start := unsafe.Pointer(unsafe.SliceData(host))
	if err := g.context.Call(libcuda.MemHostRegister, uintptr(start), uintptr(len(host)), libcuda.HostRegisterDeviceMap); err != nil {
		return 0, err
	}
	if err := g.context.Call(libcuda.MemHostGetDevicePointer, uintptr(unsafe.Pointer(&p)), uintptr(start), 0); err != nil {
		return 0, errors.Join(err, g.Unpin(host))
	}
	return p, nil
}

func (g *gpu) Unpin(host []byte) error {
	return g.context.Call(libcuda.MemHostUnregister, uintptr(unsafe.Pointer(unsafe.SliceData(host))))
}

// Extent asks for neither the pointer's context, which memory from a pool or from cuMemMap lacks, nor for
// cuMemGetAddressRange, which ends at the first of the mappings under one of PyTorch's expandable segments.
func (g *gpu) Extent(p Pointer) (int, error) {
	var (
		memoryType, ordinal int32
		start, size         uintptr
	)
	attributes := [...]int32{libcuda.PointerMemoryType, libcuda.PointerOrdinal, libcuda.PointerRangeStart, libcuda.PointerRangeSize}
	values := [...]unsafe.Pointer{unsafe.Pointer(&memoryType), unsafe.Pointer(&ordinal), unsafe.Pointer(&start), unsafe.Pointer(&size)}
	err := g.context.Call(libcuda.PointerGetAttributes,
		uintptr(len(attributes)), uintptr(unsafe.Pointer(&attributes)), uintptr(unsafe.Pointer(&values)), uintptr(p))
	switch {
	case err != nil:
		return 0, fmt.Errorf("address %#x: %w", p, err)
	case memoryType != libcuda.MemoryDevice || uintptr(p)-start >= size:
		return 0, fmt.Errorf("address %#x is not in GPU memory", p)
	case int(ordinal) != g.ordinal:
		return 0, fmt.Errorf("address %#x is on GPU %d, not GPU %d", p, ordinal, g.ordinal)
	}
	return int(start + size - uintptr(p)), nil
}

func (g *gpu) MemsetAsync(s Stream, dst Pointer, value byte, bytes int) error {
	if bytes <= 0 {
		return checkSize(bytes)
	}
	return g.context.Do(libcuda.MemsetD8Async, uintptr(dst), uintptr(value), uintptr(bytes), uintptr(s))
}

// Upload waits for the stream. The driver usually stages pageable memory before it returns, but does not
// promise to, and reads pinned memory later.
func (g *gpu) Upload(s Stream, dst Pointer, src []byte, rows Rows) error {
	if err := g.copy(s, onDevice(dst), onHost(src), rows); err != nil {
		return err
	}
	return g.finish(s, src)
}

func (g *gpu) Download(s Stream, dst []byte, src Pointer, rows Rows) error {
	if err := g.copy(s, onHost(dst), onDevice(src), rows); err != nil {
		return err
	}
	return g.finish(s, dst)
}

func (g *gpu) CopyAsync(s Stream, dst, src Pointer, rows Rows) error {
	return g.copy(s, onDevice(dst), onDevice(src), rows)
}

// finish waits for the stream, which may still be using the slice.
func (g *gpu) finish(s Stream, host []byte) error {
	defer runtime.KeepAlive(host)
	return g.SyncStream(s)
}

// side is one end of a copy.
type side struct {
	libcuda.Side
	length int
}

func onDevice(p Pointer) side {
	return side{libcuda.Side{MemoryType: libcuda.MemoryDevice, Device: uintptr(p)}, strided.Device}
}

func onHost(b []byte) side {
	return side{libcuda.Side{MemoryType: libcuda.MemoryHost, Host: unsafe.Pointer(unsafe.SliceData(b))}, len(b)}
}

func (g *gpu) copy(s Stream, dst, src side, rows Rows) error {
	r, err := strided.Rows(rows).Plan(dst.length, src.length)
	if err != nil {
		return err
	}
	if r.Count > 1 && max(r.DstPitch, r.SrcPitch) <= g.maxPitch {
		dst.Pitch, src.Pitch = uintptr(r.DstPitch), uintptr(r.SrcPitch)
		request := libcuda.Memcpy2D{Src: src.Side, Dst: dst.Side, Bytes: uintptr(r.Bytes), Height: uintptr(r.Count)}
		return g.context.Call(libcuda.Memcpy2DAsync, uintptr(unsafe.Pointer(&request)), uintptr(s))
	}
	// One run, or rows so far apart (2 GiB) that there can be only a few.
	n := uintptr(r.Bytes)
	for row := 0; row < r.Count && err == nil; row++ {
		to, from := uintptr(row*r.DstPitch), uintptr(row*r.SrcPitch)
		switch {
		case src.Host != nil:
			err = g.context.Call(libcuda.MemcpyHtoDAsync, dst.Device+to, uintptr(unsafe.Add(src.Host, from)), n, uintptr(s))
		case dst.Host != nil:
			err = g.context.Call(libcuda.MemcpyDtoHAsync, uintptr(unsafe.Add(dst.Host, to)), src.Device+from, n, uintptr(s))
		default:
			err = g.context.Do(libcuda.MemcpyAsync, dst.Device+to, src.Device+from, n, uintptr(s))
		}
	}
	return err
}
