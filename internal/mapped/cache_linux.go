package mapped

import (
	"os"

	"golang.org/x/sys/unix"
)

// The calls in this file are advice. If the system refuses one, reads are slower or stay in the page cache, but are still right.

// makeDirect affects only reads. The mapping goes on using the page cache.
func makeDirect(file *os.File) bool {
	_, err := unix.FcntlInt(file.Fd(), unix.F_SETFL, unix.O_DIRECT)
	_ = unix.Fadvise(int(file.Fd()), 0, 0, unix.FADV_RANDOM) // for a file system without direct reads
	return err == nil
}

// uncache drops a range from the page cache, but for the pages that a process has mapped.
func (f *File) uncache(offset, length int) {
	if length > 0 { // 0 would mean the rest of the file
		_ = unix.Fadvise(int(f.file.Fd()), int64(offset), int64(length), unix.FADV_DONTNEED)
	}
}

// preferHugePages makes the first touch of anonymous memory, and every direct read into it, several times cheaper.
func preferHugePages(memory []byte) { _ = unix.Madvise(memory, unix.MADV_HUGEPAGE) }
