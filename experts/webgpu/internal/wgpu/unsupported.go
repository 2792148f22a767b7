//go:build !(linux || darwin || windows) || !(amd64 || arm64) || nowebgpu

package wgpu

import "errors"

const libraryName = ""

func open() (lookup func(symbol string) uintptr, err error) {
	return nil, errors.New("this build has no WebGPU support: that needs Linux, macOS or Windows on amd64 or arm64, without the nowebgpu tag")
}

// bind and newCallback are never reached, since open fails.
func bind(any, uintptr)       {}
func newCallback(any) uintptr { return 0 }
