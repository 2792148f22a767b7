package driver

import (
	"bytes"
	"errors"
	"fmt"
	"unsafe"

	"github.com/moe/moe/cuda/internal/libcuda"
)

// Load returns the default driver. It fails, saying what is needed, on a machine without an NVIDIA GPU and
// a driver for CUDA 12.0 or later, and in builds other than linux/amd64 and linux/arm64 or with the nocuda tag.
func Load() (Driver, error) {
	version, err := libcuda.Load()
	if err != nil {
		return nil, err
	}
	return loaded{version}, nil
}

type loaded struct{ version int }

func (loaded) sealed() {}

func (loaded) Name() string { return "purego" }

func (loaded) Count() (int, error) {
	var count int32
	err := libcuda.DeviceGetCount.Call(uintptr(unsafe.Pointer(&count)))
	return int(count), err
}

func (d loaded) Open(ordinal int, context Context) (GPU, error) {
	count, err := d.Count()
	if err != nil {
		return nil, err
	}
	if ordinal < 0 || ordinal >= count {
		return nil, fmt.Errorf("there is no GPU %d: the driver has %d", ordinal, count)
	}
	g := &gpu{ordinal: ordinal, retained: context == 0, properties: Properties{DriverVersion: d.version}}
	if err := g.describe(); err != nil {
		return nil, err
	}
	if g.context.Handle = uintptr(context); g.retained {
		err = libcuda.DevicePrimaryCtxRetain.Call(uintptr(unsafe.Pointer(&g.context.Handle)), uintptr(g.device))
	} else {
		err = g.checkContext()
	}
	if err != nil {
		return nil, fmt.Errorf("opening GPU %d: %w", ordinal, err)
	}
	return g, nil
}

// gpu is the default GPU.
type gpu struct {
	context    libcuda.Context
	retained   bool
	ordinal    int
	device     int32 // CUdevice
	maxPitch   int
	properties Properties
}

func (g *gpu) describe() error {
	if err := libcuda.DeviceGet.Call(uintptr(unsafe.Pointer(&g.device)), uintptr(g.ordinal)); err != nil {
		return err
	}
	var name [256]byte
	if err := libcuda.DeviceGetName.Call(uintptr(unsafe.Pointer(&name)), uintptr(len(name)), uintptr(g.device)); err != nil {
		return err
	}
	text, _, _ := bytes.Cut(name[:], []byte{0})
	g.properties.Name = string(text)
	for attribute, field := range map[uintptr]*int{
		libcuda.DeviceMajor:           &g.properties.Major,
		libcuda.DeviceMinor:           &g.properties.Minor,
		libcuda.DeviceMultiprocessors: &g.properties.Multiprocessors,
		libcuda.DeviceL2Bytes:         &g.properties.L2Bytes,
		libcuda.DeviceMaxPitch:        &g.maxPitch,
	} {
		var value int32
		if err := libcuda.DeviceGetAttribute.Call(uintptr(unsafe.Pointer(&value)), attribute, uintptr(g.device)); err != nil {
			return err
		}
		*field = int(value)
	}
	return nil
}

func (g *gpu) checkContext() error {
	var device int32
	if err := g.context.Call(libcuda.CtxGetDevice, uintptr(unsafe.Pointer(&device))); err != nil {
		return err
	}
	if device != g.device {
		return errors.New("the context belongs to another GPU")
	}
	return nil
}

func (g *gpu) Properties() Properties { return g.properties }

func (g *gpu) Close() error {
	if g.context.Closed.Swap(true) || !g.retained {
		return nil
	}
	return libcuda.DevicePrimaryCtxRelease.Call(uintptr(g.device))
}
