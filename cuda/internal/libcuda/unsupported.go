//go:build !linux || !(amd64 || arm64) || nocuda

package libcuda

import "errors"

func open() (lookup func(symbol string) uintptr, err error) {
	return nil, errors.New("this build has no CUDA support: that needs linux/amd64 or linux/arm64, without the nocuda tag")
}

// syscall is never reached, since open fails. It gives CUDA_ERROR_NOT_INITIALIZED.
func syscall(uintptr, []uintptr) int32 { return 3 }
