package models

import (
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/moe/moe/internal/mapped"
)

// inBands gives a band of rows to each goroutine. A memory fault in one becomes a panic of the caller's, for [mapped.Catch].
func inBands(rows int, work func(top, rows int)) {
	const bandRows = 128
	var bands sync.WaitGroup
	var fault atomic.Pointer[mapped.Fault]
	for top := 0; top < rows; top += bandRows {
		bands.Go(func() { fault.CompareAndSwap(nil, mapped.Catch(func() { work(top, min(bandRows, rows-top)) })) })
	}
	if bands.Wait(); fault.Load() != nil {
		panic(fault.Load())
	}
}

// gatherBytes copies a window of elements of 1, 2 or 4 bytes into a dense matrix.
func gatherBytes(dst, data []byte, size int, w window) {
	switch size {
	case 1:
		gather[uint8](dst, data, w)
	case 2:
		gather[uint16](dst, data, w)
	default:
		gather[uint32](dst, data, w)
	}
}

func gather[T uint8 | uint16 | uint32](to, from []byte, w window) {
	elements := func(data []byte) []T {
		return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(data))), len(data)/int(unsafe.Sizeof(T(0))))
	}
	dst, src := elements(to), elements(from)
	inBands(w.rows, func(top, rows int) {
		gatherBand(dst[top*w.cols:], src, window{w.start + top*w.rowStep, rows, w.cols, w.rowStep, w.colStep})
	})
}

// gatherBand takes a few columns at a time, so that each cache line of the source serves all the rows
// that it holds while it is still cached.
func gatherBand[T any](dst, src []T, w window) {
	const tileCols = 32
	for left := 0; left < w.cols; left += tileCols {
		for i := range w.rows {
			row, at := dst[i*w.cols+left:][:min(tileCols, w.cols-left)], w.start+i*w.rowStep+left*w.colStep
			for j := range row {
				row[j] = src[at]
				at += w.colStep
			}
		}
	}
}
