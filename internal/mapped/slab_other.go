//go:build !linux

package mapped

import "github.com/edsrzf/mmap-go"

// Slabs hands out blocks of anonymous memory. Only on Linux do they lie side by side, for the sake of its huge pages.
type Slabs struct{}

// Take returns a block that starts on a [Sector].
func (*Slabs) Take(bytes, _ int) ([]byte, error) { return Anonymous(bytes) }

// Free gives a block back to the system.
func (*Slabs) Free(block []byte) error { return new(mmap.MMap(block)).Unmap() }

// Close does nothing.
func (*Slabs) Close() error { return nil }
