//go:build (linux || darwin || windows) && (amd64 || arm64) && !nowebgpu

package wgpu

import "github.com/ebitengine/purego"

func bind(call any, address uintptr) { purego.RegisterFunc(call, address) }

func newCallback(f any) uintptr { return purego.NewCallback(f) }
