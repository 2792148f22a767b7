// Package libcuda opens NVIDIA's driver library at run time and calls into it without cgo.
package libcuda

import (
	"fmt"
	"strings"
	"sync"
	"unsafe"
)

const (
	soname        = "libcuda.so.1"
	oldestVersion = 12000
	requirement   = "an NVIDIA driver for CUDA 12.0 or later (release 525 or later) is needed"
)

// Entry is a function of the library, valid once [Load] has succeeded.
type Entry struct {
	symbol  string
	address uintptr
}

var entries []*Entry

func entry(symbol string) *Entry {
	e := &Entry{symbol: symbol}
	entries = append(entries, e)
	return e
}

// The symbols are those that cuda.h maps each name to. The unversioned ones resolve too, but have other ABIs.
// None may be newer than oldestVersion; cudaTypedefs.h gives the version in which each one appeared.
var (
	getErrorName  = entry("cuGetErrorName")
	initialize    = entry("cuInit")
	ctxPopCurrent = entry("cuCtxPopCurrent_v2")

	exchangeCaptureMode   = entry("cuThreadExchangeStreamCaptureMode")
	streamGetCaptureInfo  = entry("cuStreamGetCaptureInfo_v2")
	userObjectCreate      = entry("cuUserObjectCreate")
	userObjectRelease     = entry("cuUserObjectRelease")
	graphRetainUserObject = entry("cuGraphRetainUserObject")

	// These are in the C library, which the driver's library depends on.
	semInit     = entry("sem_init")
	semPost     = entry("sem_post")
	semGetValue = entry("sem_getvalue")

	DriverGetVersion        = entry("cuDriverGetVersion")
	DeviceGetCount          = entry("cuDeviceGetCount")
	DeviceGet               = entry("cuDeviceGet")
	DeviceGetName           = entry("cuDeviceGetName")
	DeviceGetAttribute      = entry("cuDeviceGetAttribute")
	DevicePrimaryCtxRetain  = entry("cuDevicePrimaryCtxRetain")
	DevicePrimaryCtxRelease = entry("cuDevicePrimaryCtxRelease_v2")
	CtxPushCurrent          = entry("cuCtxPushCurrent_v2")
	CtxGetDevice            = entry("cuCtxGetDevice")
	MemGetInfo              = entry("cuMemGetInfo_v2")
	MemAlloc                = entry("cuMemAlloc_v2")
	MemFree                 = entry("cuMemFree_v2")
	MemHostRegister         = entry("cuMemHostRegister_v2")
	MemHostUnregister       = entry("cuMemHostUnregister")
	MemHostGetDevicePointer = entry("cuMemHostGetDevicePointer_v2")
	PointerGetAttributes    = entry("cuPointerGetAttributes")
	MemcpyHtoDAsync         = entry("cuMemcpyHtoDAsync_v2")
	MemcpyDtoHAsync         = entry("cuMemcpyDtoHAsync_v2")
	MemcpyAsync             = entry("cuMemcpyAsync")
	Memcpy2DAsync           = entry("cuMemcpy2DAsync_v2")
	MemsetD8Async           = entry("cuMemsetD8Async")
	ModuleLoadData          = entry("cuModuleLoadData")
	ModuleUnload            = entry("cuModuleUnload")
	ModuleGetFunction       = entry("cuModuleGetFunction")
	FuncSetAttribute        = entry("cuFuncSetAttribute")
	LaunchKernel            = entry("cuLaunchKernel")
	LaunchKernelEx          = entry("cuLaunchKernelEx")
	TensorMapEncodeTiled    = entry("cuTensorMapEncodeTiled")
	StreamCreate            = entry("cuStreamCreate")
	StreamDestroy           = entry("cuStreamDestroy_v2")
	StreamSynchronize       = entry("cuStreamSynchronize")
	StreamQuery             = entry("cuStreamQuery")
	StreamWaitEvent         = entry("cuStreamWaitEvent")
	StreamBeginCapture      = entry("cuStreamBeginCapture_v2")
	StreamEndCapture        = entry("cuStreamEndCapture")
	EventCreate             = entry("cuEventCreate")
	EventDestroy            = entry("cuEventDestroy_v2")
	EventRecord             = entry("cuEventRecord")
	EventQuery              = entry("cuEventQuery")
	EventSynchronize        = entry("cuEventSynchronize")
	EventElapsedTime        = entry("cuEventElapsedTime")
	GraphInstantiate        = entry("cuGraphInstantiateWithFlags")
	GraphDestroy            = entry("cuGraphDestroy")
	GraphLaunch             = entry("cuGraphLaunch")
	GraphExecDestroy        = entry("cuGraphExecDestroy")
)

// Load opens and initialises the library, once for the process, and returns the CUDA version that it supports.
var Load = sync.OnceValues(func() (int, error) {
	lookup, err := open()
	if err != nil {
		return 0, err
	}
	// An old driver lacks some entries, and its version is the better explanation.
	var missing []string
	for _, e := range entries {
		if e.address = lookup(e.symbol); e.address == 0 {
			missing = append(missing, e.symbol)
		}
	}
	var version int32
	if DriverGetVersion.address != 0 && getErrorName.address != 0 {
		if err := DriverGetVersion.Call(uintptr(unsafe.Pointer(&version))); err != nil {
			return 0, fmt.Errorf("%s: %w", requirement, err)
		}
		if version < oldestVersion {
			return 0, fmt.Errorf("%s, but this one is for CUDA %d.%d", requirement, version/1000, version%1000/10)
		}
	}
	if missing != nil {
		return 0, fmt.Errorf("%s, but %s lacks %s", requirement, soname, strings.Join(missing, ", "))
	}
	if err := initialize.Call(0); err != nil {
		return 0, fmt.Errorf("an NVIDIA GPU that this process can use is needed: %w", err)
	}
	return int(version), nil
})

// Call calls e outside any context. An argument may be a Go pointer, converted in the argument list itself.
//
//go:uintptrescapes
func (e *Entry) Call(args ...uintptr) error { return e.Check(syscall(e.address, args)) }

// Check turns a CUresult of e into an error that names both.
func (e *Entry) Check(result int32) error {
	switch result {
	case 0:
		return nil
	case notReady:
		return ErrNotReady
	}
	return fmt.Errorf("%s: %s", strings.TrimSuffix(e.symbol, "_v2"), errorName(result))
}

func errorName(result int32) string {
	f := frames.Get().(*frame)
	defer frames.Put(f)
	if f.call(getErrorName, uintptr(result), uintptr(unsafe.Pointer(&f.name))) != 0 {
		return fmt.Sprintf("CUDA error %d", result)
	}
	n := 0
	for *(*byte)(unsafe.Add(f.name, n)) != 0 {
		n++
	}
	return string(unsafe.Slice((*byte)(f.name), n))
}
