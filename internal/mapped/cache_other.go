//go:build !linux

package mapped

import "os"

// Other systems get no advice, and decide by themselves what stays in their page cache.

func makeDirect(*os.File) bool { return false }

func (f *File) uncache(int, int) {}

func preferHugePages([]byte) {}
