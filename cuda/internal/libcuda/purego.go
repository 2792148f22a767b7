//go:build linux && (amd64 || arm64) && !nocuda

package libcuda

import (
	"fmt"
	"runtime"

	"github.com/ebitengine/purego"
)

// open returns a function that finds a symbol's address, or gives 0.
func open() (lookup func(symbol string) uintptr, err error) {
	// The cause of a failure is kept for each thread, and purego asks for it in a second call.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	library, err := purego.Dlopen(soname, purego.RTLD_LAZY|purego.RTLD_LOCAL)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", requirement, err)
	}
	return func(symbol string) uintptr {
		address, _ := purego.Dlsym(library, symbol)
		return address
	}, nil
}

// syscall returns a CUresult, which fills only half of its register.
func syscall(address uintptr, args []uintptr) int32 {
	result, _, _ := purego.SyscallN(address, args...)
	return int32(result)
}
