package mapped

import (
	"os"
	"slices"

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

// Fetch reads the pages of a part of the file, and no others, and waits for them. Like [File.Drop], it is called inside [Files.Read].
func (f *File) Fetch(part []byte) {
	const step = 128 << 10 // the system cuts a request to the disk's window for reading ahead, which is seldom smaller
	pages := f.pagesAround(part)
	for piece := range slices.Chunk(pages, step) {
		_ = unix.Madvise(piece, unix.MADV_WILLNEED)
	}
	_ = unix.Madvise(pages, unix.MADV_POPULATE_READ)
}

// Drop takes the pages of a part of the file out of memory. The first and the last may also hold its neighbours, and go only if edges is set.
func (f *File) Drop(part []byte, edges bool) {
	pages := f.pagesAround(part)
	if size := os.Getpagesize(); !edges {
		pages = pages[min(size, len(pages)):max(min(size, len(pages)), (len(pages)-1)/size*size)]
	}
	_ = unix.Madvise(pages, unix.MADV_DONTNEED)
	f.uncache(f.Offset(pages), len(pages))
}

func (f *File) pagesAround(part []byte) []byte {
	size, start := os.Getpagesize(), f.Offset(part)
	return f.data[start/size*size : min((start+len(part)+size-1)/size*size, len(f.data))]
}

// preferHugePages makes the first touch of anonymous memory, and every direct read into it, several times cheaper.
func preferHugePages(memory []byte) { _ = unix.Madvise(memory, unix.MADV_HUGEPAGE) }
