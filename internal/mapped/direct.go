package mapped

import (
	"cmp"
	"errors"
	"io"
	"io/fs"

	"github.com/edsrzf/mmap-go"
)

// Sector is the alignment that a read needs in order to bypass the page cache.
const Sector = 4096

// WholeSectors rounds a size up to a multiple of [Sector].
func WholeSectors(bytes int) int { return (bytes + Sector - 1) / Sector * Sector }

// Offset returns the place in the file of a part of [File.Bytes].
func (f *File) Offset(part []byte) int { return int(address(part) - address(f.data)) }

// ReadDirect reads the file from an offset on into dst, up to the end of either, and leaves nothing in the page cache.
// The offset, and the address and the length of dst, are multiples of [Sector]. Errors are those of [Files.Read], or the disk's.
func (f *File) ReadDirect(dst []byte, offset int) error {
	return Files{f}.Read(func() error {
		f.bypassCache()
		defer f.uncache(offset, min(len(dst), len(f.data)-offset))
		return f.readAt(dst, offset)
	})
}

// readAt reads the file from an offset on into dst, up to the end of either.
func (f *File) readAt(dst []byte, offset int) error {
	if n, err := f.file.ReadAt(dst, int64(offset)); n < min(len(dst), len(f.data)-offset) {
		return &fs.PathError{Op: "read", Path: f.path, Err: cmp.Or(cause(err), io.ErrUnexpectedEOF)}
	}
	return nil
}

// cause returns an error of package os without the path that it names.
func cause(err error) error {
	if named, ok := errors.AsType[*fs.PathError](err); ok {
		return named.Err
	}
	return err
}

// Derived is host memory whose contents are computed from mapped files, as weights are that a checkpoint stores in another layout.
type Derived interface {
	// Sources returns the bytes that the contents are computed from, without touching them.
	Sources() [][]byte
	// Derive computes the contents into dst from copies of the sources, and keeps neither.
	Derive(dst []byte, sources [][]byte)
}

// Anonymous returns memory that belongs to no file and starts on a [Sector]. Unmapping it gives it back to the system at once.
func Anonymous(bytes int) (mmap.MMap, error) {
	memory, err := mmap.MapRegion(nil, bytes, mmap.COPY, mmap.ANON, 0)
	if err == nil {
		preferHugePages(memory)
	}
	return memory, err
}
