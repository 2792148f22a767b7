// Package cpu is the threaded device for machines without a GPU. A slot's result has the same bits
// at any thread count and in any batch.
package cpu

import (
	"cmp"
	"fmt"
	"runtime"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/experts/internal/host"
)

// Options configures a device.
type Options struct {
	// Threads is the most goroutines that one operation uses. 0 means GOMAXPROCS.
	Threads int
}

// Open returns a CPU device. It takes host buffers as they are, and borrows weights without a copy.
func Open(options Options) (*experts.Device, error) {
	if options.Threads < 0 {
		return nil, fmt.Errorf("the number of threads is %d, want 0 for all or more", options.Threads)
	}
	return host.Open("cpu", cmp.Or(options.Threads, runtime.GOMAXPROCS(0)), multiply), nil
}
