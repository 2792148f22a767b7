//go:build gorgoniacu && cgo

package gorgoniacu

import (
	"unsafe"

	"gorgonia.org/cu"

	"github.com/moe/moe/cuda/driver"
)

// Context returns the handle of a context, for cuda.Options.
func Context(c cu.CUContext) driver.Context { return cast[driver.Context](c) }

// Stream returns the handle of a stream, for cuda.WrapStream.
func Stream(s cu.Stream) driver.Stream { return cast[driver.Stream](s) }

// Pointer returns the address of device memory, for cuda.Wrap.
func Pointer(p cu.DevicePtr) driver.Pointer { return driver.Pointer(p) }

// handle is a raw handle, or one of cu's, which is a struct around an unexported C pointer.
type handle interface {
	~uintptr | cu.CUContext | cu.Stream | cu.Event | cu.Module | cu.Function
}

// This fails to compile if one of cu's handles grows.
const _ = 5*unsafe.Sizeof(uintptr(0)) - unsafe.Sizeof(cu.CUContext{}) - unsafe.Sizeof(cu.Stream{}) -
	unsafe.Sizeof(cu.Event{}) - unsafe.Sizeof(cu.Module{}) - unsafe.Sizeof(cu.Function{})

func cast[To, From handle](h From) To { return *(*To)(unsafe.Pointer(&h)) }
