// Package wgpu binds the calls of wgpu-native that compute shaders need. It loads the library at run time.
//
// wgpu-native ends the process when it is given an invalid command buffer, or a lost device, to submit or wait for.
// So a [Device] makes one call at a time, looks for a reported error after each step, submits only what had
// none, and once the device is lost only releases what it holds.
package wgpu

import (
	"fmt"
	"reflect"
	"sync"
)

// release is the major version of wgpu-native whose structures abi.go has.
const release = 27

// calls are named as in C, without the prefix wgpu.
type calls struct {
	GetVersion                func() uint32
	CreateInstance            func(*instanceDescriptor) handle
	InstanceEnumerateAdapters func(instance handle, options uintptr, adapters *handle) uintptr
	AdapterGetInfo            func(handle, *adapterInfo)
	AdapterGetLimits          func(handle, *limits)
	AdapterRequestDevice      func(handle, *deviceDescriptor, callbackInfo)

	DeviceGetQueue              func(handle) handle
	DeviceCreateBuffer          func(handle, *bufferDescriptor) handle
	DeviceCreateShaderModule    func(handle, *shaderModuleDescriptor) handle
	DeviceCreateComputePipeline func(handle, *computePipelineDescriptor) handle
	DeviceCreateBindGroup       func(handle, *bindGroupDescriptor) handle
	DeviceCreateCommandEncoder  func(device handle, descriptor uintptr) handle
	DevicePoll                  func(device handle, wait uint32, submission *uint64)

	ComputePipelineGetBindGroupLayout    func(pipeline handle, group uint32) handle
	CommandEncoderBeginComputePass       func(encoder handle, descriptor uintptr) handle
	CommandEncoderCopyBufferToBuffer     func(encoder, src handle, from uint64, dst handle, to, size uint64)
	CommandEncoderFinish                 func(encoder handle, descriptor uintptr) handle
	ComputePassEncoderSetPipeline        func(pass, pipeline handle)
	ComputePassEncoderSetBindGroup       func(pass handle, index uint32, group handle, offsetCount, offsets uintptr)
	ComputePassEncoderDispatchWorkgroups func(pass handle, x, y, z uint32)
	ComputePassEncoderEnd                func(handle)

	QueueWriteBuffer          func(queue, buffer handle, offset uint64, data *byte, size uintptr)
	QueueSubmitForIndex       func(queue handle, count uintptr, commands *handle) uint64
	BufferMapAsync            func(buffer handle, mode uint64, offset, size uintptr, done callbackInfo)
	BufferGetConstMappedRange func(buffer handle, offset, size uintptr) *byte
	BufferUnmap               func(handle)

	DeviceRelease, QueueRelease, BufferRelease, ShaderModuleRelease, ComputePipelineRelease func(handle)
	BindGroupLayoutRelease, BindGroupRelease                                                func(handle)
	CommandEncoderRelease, ComputePassEncoderRelease, CommandBufferRelease                  func(handle)
}

// lib is complete once load has succeeded.
var lib calls

var load = sync.OnceValue(func() error {
	lookup, err := open()
	if err != nil {
		return err
	}
	for field, call := range reflect.ValueOf(&lib).Elem().Fields() {
		address := lookup("wgpu" + field.Name)
		if address == 0 {
			return fmt.Errorf("%s has no wgpu%s: wgpu-native %d is needed", libraryName, field.Name, release)
		}
		bind(call.Addr().Interface(), address)
	}
	if major := lib.GetVersion() >> 24; major != release {
		return fmt.Errorf("%s is wgpu-native %d, and %d is needed", libraryName, major, release)
	}
	return nil
})

func notFound(err error) error {
	return fmt.Errorf("wgpu-native %d is not on the search path for libraries: %w", release, err)
}
