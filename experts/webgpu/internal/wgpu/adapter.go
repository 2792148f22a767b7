package wgpu

import (
	"cmp"
	"errors"
	"slices"
	"sync"
)

// Adapter is a GPU, or a driver that runs shaders on the CPU.
type Adapter struct {
	Name     string
	API      string // Vulkan, Metal or Direct3D 12
	Software bool
	Limits

	handle handle
	rank   uint32
	limits limits
}

// Limits are those that differ between adapters and matter here. The shaders keep within WebGPU's defaults for the others.
type Limits struct {
	Buffer, Binding int // bytes
	Groups          int // along one axis of a dispatch
}

var apis = map[uint32]string{4: "Direct3D 12", 5: "Metal", 6: "Vulkan"}

// adapterCPU follows the kinds for discrete and integrated GPUs, and precedes the unknown one.
const adapterCPU = 3

// Adapters returns at least one adapter: discrete GPUs first, software last. The list, and the instance behind it,
// last as long as the process, since not every driver can be unloaded.
var Adapters = sync.OnceValues(func() ([]Adapter, error) {
	if err := load(); err != nil {
		return nil, err
	}
	instance := lib.CreateInstance(&instanceDescriptor{extras: &instanceExtras{
		chain: chain{sType: sTypeInstanceExtras}, backends: backendsPrimary, flags: flagDiscardLabels,
	}})
	handles := make([]handle, lib.InstanceEnumerateAdapters(instance, 0, nil))
	if len(handles) == 0 {
		return nil, errors.New("wgpu-native found no adapter: it needs a driver for Vulkan (with the Vulkan loader), Metal or Direct3D 12")
	}
	handles = handles[:lib.InstanceEnumerateAdapters(instance, 0, &handles[0])]
	adapters := make([]Adapter, len(handles))
	for i, h := range handles {
		adapters[i] = describe(h)
	}
	slices.SortStableFunc(adapters, func(a, b Adapter) int { return cmp.Compare(a.rank, b.rank) })
	return adapters, nil
})

func describe(h handle) Adapter {
	var info adapterInfo
	lib.AdapterGetInfo(h, &info)
	a := Adapter{Name: info.device.String(), API: apis[info.backend], Software: info.kind == adapterCPU, handle: h, rank: info.kind}
	if a.Software {
		a.rank = ^uint32(0)
	}
	lib.AdapterGetLimits(h, &a.limits)
	a.Limits = Limits{
		Buffer:  int(a.limits.maxBufferSize) &^ (Alignment - 1),
		Binding: int(min(a.limits.maxStorageBufferBindingSize, a.limits.maxBufferSize)) &^ (Alignment - 1),
		Groups:  int(a.limits.maxWorkgroupsPerDimension),
	}
	return a
}
