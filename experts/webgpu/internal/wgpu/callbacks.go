package wgpu

import (
	"errors"
	"fmt"
	"runtime"
	"strings"
	"sync"
	"unsafe"
)

// ErrOutOfMemory is the cause of the error for a buffer that the device has no room for. Some drivers also say this
// of a buffer that is only larger than they allocate at once, though within the limit that they report.
var ErrOutOfMemory = errors.New("the device is out of memory, or its driver allocates less at once")

// listeners maps the user data of a callback to its *Device. The library calls back only within one of that device's
// own calls, so under its lock.
var listeners sync.Map

func listener(id uintptr) *Device {
	d, _ := listeners.Load(id)
	return d.(*Device)
}

// A message is a string view by value, which takes two registers, but one on Windows on amd64. The user data
// is given twice, so it is in the same argument either way.
var callbacks = sync.OnceValue(func() (c struct{ opened, failed, lost, mapped uintptr }) {
	c.opened = newCallback(func(status uint32, device handle, text unsafe.Pointer, length, id uintptr) uintptr {
		d := listener(id)
		if d.handle = device; status != statusSuccess {
			d.failure = errors.New(message(text, length))
		}
		return 0
	})
	c.failed = newCallback(func(_ uintptr, kind uint32, text unsafe.Pointer, length, id uintptr) uintptr {
		listener(id).reported(kind, message(text, length))
		return 0
	})
	c.lost = newCallback(func(_, _ uintptr, text unsafe.Pointer, length, id uintptr) uintptr {
		listener(id).lose(errors.New(message(text, length)))
		return 0
	})
	c.mapped = newCallback(func(status uint32, _, _, id uintptr) uintptr {
		listener(id).mapped = status == statusSuccess
		return 0
	})
	return c
})

// reported takes an error of the library's. That passes most lost devices and shortages of memory off as errors
// of validation, so only its words tell them apart.
func (d *Device) reported(kind uint32, text string) {
	switch {
	case strings.Contains(text, "device is lost"):
		d.lose(errors.New(text))
	case d.failure != nil: // the first error causes the others
	case kind == errorOutOfMemory || strings.Contains(text, "Not enough memory"):
		d.failure = ErrOutOfMemory
	default:
		d.failure = fmt.Errorf("wgpu-native: %s", text)
	}
}

// message returns a callback's message on one line.
func message(text unsafe.Pointer, length uintptr) string {
	view := stringView{(*byte)(text), length}
	if runtime.GOOS == "windows" && runtime.GOARCH == "amd64" {
		view = *(*stringView)(text)
	}
	return strings.Join(strings.Fields(view.String()), " ")
}

func (d *Device) callback(address uintptr) callbackInfo {
	return callbackInfo{mode: allowSpontaneous, callback: address, userdata: d.id, repeated: d.id}
}
