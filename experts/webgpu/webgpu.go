// Package webgpu runs layers on any GPU that has a driver for Vulkan, Metal or Direct3D 12, with one set of shaders.
//
// It loads wgpu-native 27 at run time, from the system's search path for libraries. A program that imports it
// still builds with only Go and runs without that library: only [Open] and [Adapters] fail there.
//
// Weights are F32, F16, BF16, Q8_0, Q4_0, Q4_K, Q6_K or MXFP4. Loading any other type is an error that names it,
// whose cause is [errors.ErrUnsupported]. All weights are repacked into memory of the device's own, never borrowed.
// Products take their input in float32, and sum in float32.
package webgpu

import (
	"cmp"
	"fmt"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/experts/webgpu/internal/wgpu"
)

// Adapter is something that [Open] can open.
type Adapter struct {
	Name string
	API  string // "Vulkan", "Metal" or "Direct3D 12"
	// Software is set for a driver that runs shaders on the CPU, such as Mesa's lavapipe. Package cpu is far faster.
	Software bool
}

func (a Adapter) String() string { return a.Name + ", " + a.API }

func adapterOf(a wgpu.Adapter) Adapter { return Adapter{a.Name, a.API, a.Software} }

// Adapters lists this machine's adapters, discrete GPUs first and software last, or says why there is none.
func Adapters() ([]Adapter, error) {
	found, err := wgpu.Adapters()
	var adapters []Adapter
	for _, a := range found {
		adapters = append(adapters, adapterOf(a))
	}
	return adapters, err
}

// Options chooses an adapter and how to use it. The zero value takes the first.
type Options struct {
	// Ordinal is a place in the list of [Adapters].
	Ordinal int
	// ScratchLimit bounds the bytes of scratch memory that one operation uses; larger batches run in parts,
	// of one token at least. 0 means 256 MiB.
	ScratchLimit int
	// Uploaded, if set, is called as weights are copied to the GPU, with the bytes of each copy.
	Uploaded func(bytes int)
}

// Open opens an adapter. Its streams share one queue, so their work does not overlap.
func Open(options Options) (*experts.Device, error) {
	if options.ScratchLimit < 0 {
		return nil, fmt.Errorf("the scratch limit is %d bytes", options.ScratchLimit)
	}
	adapters, err := wgpu.Adapters()
	if err != nil {
		return nil, err
	}
	if options.Ordinal < 0 || options.Ordinal >= len(adapters) {
		return nil, fmt.Errorf("there is no adapter %d: they are numbered 0 to %d", options.Ordinal, len(adapters)-1)
	}
	adapter := adapters[options.Ordinal]
	gpu, err := adapter.Open()
	if err != nil {
		return nil, err
	}
	return experts.NewDevice(&backend{
		gpu: gpu, adapter: adapterOf(adapter), limits: adapter.Limits,
		scratchLimit: cmp.Or(options.ScratchLimit, 256<<20), fewSlots: defaultFewSlots, uploaded: options.Uploaded,
	}), nil
}
