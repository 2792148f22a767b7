//go:build gorgoniacu && cgo

package gorgoniacu

import (
	"runtime"
	"unsafe"

	"gorgonia.org/cu"

	"github.com/moe/moe/cuda/driver"
	"github.com/moe/moe/cuda/internal/libcuda"
	"github.com/moe/moe/cuda/internal/strided"
)

func (g *gpu) MemoryInfo() (int, int, error) {
	var free, total int64
	err := g.in(libcuda.MemGetInfo, func() (err error) {
		free, total, err = cu.MemInfo()
		return err
	})
	return int(free), int(total), err
}

func (g *gpu) Alloc(bytes int) (driver.Pointer, error) {
	if bytes <= 0 {
		return g.GPU.Alloc(bytes)
	}
	return create[driver.Pointer](g, libcuda.MemAlloc, func() (cu.DevicePtr, error) { return cu.MemAlloc(int64(bytes)) })
}

func (g *gpu) Free(p driver.Pointer) error {
	if p == 0 {
		return nil
	}
	return g.in(libcuda.MemFree, func() error { return cu.MemFree(cu.DevicePtr(p)) })
}

func (g *gpu) MemsetAsync(s driver.Stream, dst driver.Pointer, value byte, bytes int) error {
	if bytes <= 0 {
		return g.GPU.MemsetAsync(s, dst, value, bytes)
	}
	return g.in(libcuda.MemsetD8Async, func() error {
		return cu.MemsetD8Async(cu.DevicePtr(dst), value, int64(bytes), cast[cu.Stream](s))
	})
}

// oneRun returns the length of a valid copy that is a single run of bytes, and 0 for any other.
func oneRun(rows driver.Rows, dstLen, srcLen int) int64 {
	if r, err := strided.Rows(rows).Plan(dstLen, srcLen); err == nil && r.Count == 1 {
		return int64(r.Bytes)
	}
	return 0
}

func (g *gpu) Upload(s driver.Stream, dst driver.Pointer, src []byte, rows driver.Rows) error {
	n := oneRun(rows, strided.Device, len(src))
	if n == 0 {
		return g.GPU.Upload(s, dst, src, rows)
	}
	return g.withAddress(s, src, func(host driver.Pointer) error { return g.copy(s, dst, host, n) })
}

func (g *gpu) Download(s driver.Stream, dst []byte, src driver.Pointer, rows driver.Rows) error {
	n := oneRun(rows, len(dst), strided.Device)
	if n == 0 {
		return g.GPU.Download(s, dst, src, rows)
	}
	return g.withAddress(s, dst, func(host driver.Pointer) error { return g.copy(s, host, src, n) })
}

// withAddress pins a slice until the stream is done with what queue asks of it. The slice goes by its unified
// address because cgo would panic at a Go pointer to bytes that share their allocation with other pointers.
func (g *gpu) withAddress(s driver.Stream, host []byte, queue func(driver.Pointer) error) error {
	var pinner runtime.Pinner
	pinner.Pin(&host[0])
	defer pinner.Unpin()
	if err := queue(driver.Pointer(unsafe.Pointer(&host[0]))); err != nil {
		return err
	}
	return g.SyncStream(s)
}

func (g *gpu) CopyAsync(s driver.Stream, dst, src driver.Pointer, rows driver.Rows) error {
	n := oneRun(rows, strided.Device, strided.Device)
	if n == 0 {
		return g.GPU.CopyAsync(s, dst, src, rows)
	}
	return g.copy(s, dst, src, n)
}

func (g *gpu) copy(s driver.Stream, dst, src driver.Pointer, bytes int64) error {
	return g.in(libcuda.MemcpyAsync, func() error {
		return cu.MemcpyAsync(cu.DevicePtr(dst), cu.DevicePtr(src), bytes, cast[cu.Stream](s))
	})
}
