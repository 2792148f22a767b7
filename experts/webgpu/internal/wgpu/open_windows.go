//go:build (amd64 || arm64) && !nowebgpu

package wgpu

import "syscall"

const libraryName = "wgpu_native.dll"

// open returns a function that finds a symbol's address, or gives 0.
func open() (lookup func(symbol string) uintptr, err error) {
	library, err := syscall.LoadLibrary(libraryName)
	if err != nil {
		return nil, notFound(err)
	}
	return func(symbol string) uintptr {
		address, _ := syscall.GetProcAddress(library, symbol)
		return address
	}, nil
}
