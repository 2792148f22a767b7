package mapped

import (
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Slabs hands out anonymous memory in blocks that lie side by side, so that huge pages can span them. A block of a few megabytes
// that is mapped alone gets mostly small pages, and a disk that takes each page as a segment of its own fills those several times slower.
// Slabs is for one goroutine at a time.
type Slabs struct {
	rest []byte // the part of the latest slab that is not yet handed out
}

func wholePages(bytes int) int { return (bytes + os.Getpagesize() - 1) &^ (os.Getpagesize() - 1) }

// Take returns a block that starts on a [Sector]. If that needs a new slab, the slab gets room for so many such blocks.
func (s *Slabs) Take(bytes, blocks int) ([]byte, error) {
	size := wholePages(bytes)
	if len(s.rest) < size {
		if err := s.Close(); err != nil {
			return nil, err
		}
		start, err := unix.MmapPtr(-1, 0, nil, uintptr(blocks*size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
		if err != nil {
			return nil, err
		}
		s.rest = unsafe.Slice((*byte)(start), blocks*size)
		preferHugePages(s.rest)
	}
	block := s.rest[:bytes:bytes]
	s.rest = s.rest[size:]
	return block, nil
}

// Free gives a block back to the system.
func (*Slabs) Free(block []byte) error {
	if len(block) == 0 {
		return nil
	}
	return unix.MunmapPtr(unsafe.Pointer(&block[0]), uintptr(wholePages(len(block))))
}

// Close gives back what has not been handed out. The blocks stay until they are freed.
func (s *Slabs) Close() error {
	rest := s.rest
	s.rest = nil
	return s.Free(rest)
}
