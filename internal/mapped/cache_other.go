//go:build !linux

package mapped

import "os"

// Other systems get no advice, and decide by themselves what stays in their page cache.

func makeDirect(*os.File) bool { return false }

func (f *File) uncache(int, int) {}

// Fetch would read the pages of a part of the file.
func (f *File) Fetch([]byte) {}

// Drop would take the pages of a part of the file out of memory.
func (f *File) Drop([]byte, bool) {}

func preferHugePages([]byte) {}
