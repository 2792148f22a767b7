//go:build cgo && unix

package main

// #include "moe.h"
import "C"

import (
	"errors"
	"fmt"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/moe/moe/cuda"
	"github.com/moe/moe/cuda/driver"
	"github.com/moe/moe/experts"
	"github.com/moe/moe/experts/cpu"
)

// spin is short because the host program's own threads want the cores between two layers. With the default, Granite
// decoded no faster than with PyTorch's experts, on 2 cores.
const spin = 30 * time.Microsecond

type device struct {
	counted
	*experts.Device
	onHost bool
	loaded atomic.Int64 // bytes of weights
}

//export moeDeviceOpen
func moeDeviceOpen(kind *C.char, ordinal, threads C.int32_t, out *C.moe_device) *C.moe_error {
	return call(func() (err error) {
		d := &device{}
		switch kind := C.GoString(kind); kind {
		case "cpu":
			d.onHost = true
			d.Device, err = cpu.Open(cpu.Options{Threads: int(threads), Spin: spin})
		case "cuda":
			d.Device, err = cuda.Open(cuda.Options{Ordinal: int(ordinal), Uploaded: func(bytes int) { d.loaded.Add(int64(bytes)) }})
		default:
			err = fmt.Errorf(`the kind of device is %q, want "cpu" or "cuda"`, kind)
		}
		if err != nil {
			return err
		}
		d.start(func() error {
			// Go collects garbage only as it allocates, and a host program that has closed its device may never call again.
			go debug.FreeOSMemory()
			return d.Close()
		})
		*out = publish(d)
		return nil
	}, unsafe.Pointer(kind), unsafe.Pointer(out))
}

//export moeDeviceLoaded
func moeDeviceLoaded(handle C.moe_device, bytes *C.int64_t) *C.moe_error {
	return call(func() error {
		d, err := enter[*device]("device", handle)
		if err != nil {
			return err
		}
		defer d.leave()
		*bytes = C.int64_t(d.loaded.Load())
		return nil
	}, unsafe.Pointer(bytes))
}

// wrap returns a buffer over the caller's memory on the device, or no buffer for NULL.
func (d *device) wrap(data unsafe.Pointer, t experts.Type, shape ...int) (experts.Buffer, error) {
	switch {
	case data == nil:
		return experts.Buffer{}, nil
	case !d.onHost:
		return cuda.Wrap(d.Device, driver.Pointer(uintptr(data)), t, shape...)
	}
	count, err := elements(shape)
	if err != nil {
		return experts.Buffer{}, err
	}
	return experts.WrapBytes(t, unsafe.Slice((*byte)(data), t.Bytes(count)), shape...)
}

// elements returns the product of a shape.
func elements(shape []int) (int, error) {
	const most = 1 << 44
	count := 1
	for _, n := range shape {
		if n < 0 || n > most/max(count, 1) {
			return 0, fmt.Errorf("a dimension of %d is negative, or makes its tensor too large", n)
		}
		count *= n
	}
	return count, nil
}

func floatType(t C.int32_t) (experts.Type, error) {
	types := [...]experts.Type{C.MOE_F32: experts.F32, C.MOE_F16: experts.F16, C.MOE_BF16: experts.BF16}
	if t < 0 || int(t) >= len(types) {
		return 0, fmt.Errorf("type %d is none of MOE_F32, MOE_F16 and MOE_BF16", t)
	}
	return types[t], nil
}

type stream struct {
	counted
	*experts.Stream
	device  *device
	busy    sync.Mutex // a stream serves one goroutine at a time
	wrapped map[wrapping]experts.Buffer
}

//export moeStreamOpen
func moeStreamOpen(handle C.moe_device, cudaStream C.uintptr_t, out *C.moe_stream) *C.moe_error {
	return call(func() error {
		d, err := enter[*device]("device", handle)
		if err != nil {
			return err
		}
		defer d.leave()
		s := &stream{device: d, wrapped: map[wrapping]experts.Buffer{}}
		if d.onHost {
			s.Stream, err = d.NewStream()
		} else {
			s.Stream, err = cuda.WrapStream(d.Device, driver.Stream(cudaStream))
		}
		if err != nil {
			return err
		}
		s.start(s.Close, d.count())
		*out = publish(s)
		return nil
	}, unsafe.Pointer(out))
}

//export moeStreamSync
func moeStreamSync(handle C.moe_stream) *C.moe_error {
	return call(func() error {
		s, err := enter[*stream]("stream", handle)
		if err != nil {
			return err
		}
		defer s.leave()
		s.busy.Lock()
		defer s.busy.Unlock()
		_, err = s.Sync()
		return err
	})
}

//export moeStreamCapture
func moeStreamCapture(handle C.moe_stream, out *C.uint64_t) *C.moe_error {
	return call(func() error {
		s, err := enter[*stream]("stream", handle)
		if err != nil {
			return err
		}
		defer s.leave()
		if *out = 0; s.device.onHost {
			return nil
		}
		gpu, gpuErr := cuda.GPU(s.Device())
		raw, rawErr := cuda.Handle(s.Stream)
		if err := errors.Join(gpuErr, rawErr); err != nil {
			return err
		}
		id, capturing, err := gpu.CaptureID(raw)
		if capturing {
			*out = C.uint64_t(id) + 1 // the driver's ids may start at 0
		}
		return err
	}, unsafe.Pointer(out))
}
