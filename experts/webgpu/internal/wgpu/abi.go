package wgpu

import "unsafe"

// The structures of webgpu.h and wgpu.h, as wgpu-native 27 lays them out on 64-bit systems.

// handle is any object of the library.
type handle uintptr

type stringView struct {
	data   *byte
	length uintptr
}

func viewOf(s string) stringView { return stringView{unsafe.StringData(s), uintptr(len(s))} }

func (v stringView) String() string { return string(unsafe.Slice(v.data, v.length)) }

// chain starts a structure that extends another.
type chain struct {
	_     uintptr
	sType uint32
}

const (
	sTypeShaderSourceWGSL = 0x00000002
	sTypeInstanceExtras   = 0x00030006

	backendsPrimary   = 1<<0 | 1<<2 | 1<<3 // Vulkan, Metal and Direct3D 12
	flagDiscardLabels = 1 << 2

	usageMapRead = 0x01
	usageCopySrc = 0x04
	usageCopyDst = 0x08
	usageUniform = 0x40
	usageStorage = 0x80

	mapRead          = 1
	allowSpontaneous = 3
	statusSuccess    = 1
	errorOutOfMemory = 3
)

type instanceExtras struct {
	chain
	backends, flags uint64
	_               [3]uint32
	_               stringView
	_               [2]uint32
	_               [2]uintptr
}

type instanceDescriptor struct {
	extras *instanceExtras
	_      [3]uintptr
}

type adapterInfo struct {
	_             uintptr
	_             [2]stringView
	device        stringView
	_             stringView
	backend, kind uint32
	_             [2]uint32
}

type limits struct {
	_                           uintptr
	_                           [14]uint32
	_                           uint64
	maxStorageBufferBindingSize uint64
	_                           [3]uint32
	maxBufferSize               uint64
	_                           [10]uint32
	maxWorkgroupsPerDimension   uint32
}

// callbackInfo has the same user data twice: see callbacks.
type callbackInfo struct {
	_                  uintptr
	mode               uint64 // 32 bits and padding
	callback           uintptr
	userdata, repeated uintptr
}

type deviceDescriptor struct {
	_      uintptr
	_      stringView
	_      [2]uintptr // no features
	limits *limits
	_      [3]uintptr
	lost   callbackInfo
	_      uintptr
	// The uncaptured errors' callback has no mode.
	failed, userdata, repeated uintptr
}

type bufferDescriptor struct {
	_           uintptr
	_           stringView
	usage, size uint64
	_           uint32
}

type shaderSource struct {
	chain
	code stringView
}

type shaderModuleDescriptor struct {
	source *shaderSource
	label  stringView
}

type computePipelineDescriptor struct {
	_          uintptr
	label      stringView
	_          handle // no layout: it follows from the shader
	_          uintptr
	module     handle
	entryPoint stringView
	_          [2]uintptr
}

type bindGroupEntry struct {
	_            uintptr
	binding      uint32
	buffer       handle
	offset, size uint64
	_            [2]handle
}

type bindGroupDescriptor struct {
	_       uintptr
	_       stringView
	layout  handle
	count   uintptr
	entries *bindGroupEntry
}
