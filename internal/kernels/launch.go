package kernels

import "unsafe"

// Raw handles, as the driver API has them.
type (
	Module   uintptr // CUmodule
	Function uintptr // CUfunction
)

// Launch describes a launch of a kernel that takes one struct by value.
type Launch struct {
	Function    Function
	Grid        [3]uint32
	Threads     uint32
	SharedBytes uint32
	// Overlap lets the kernel start before the previous one ends (programmatic dependent launch).
	// Only kernels that wait for their predecessor themselves may set it.
	Overlap bool
	// Params points to the struct, which is on the heap. ParamBytes is a multiple of 8.
	Params     unsafe.Pointer
	ParamBytes int
}

// Tiling describes a row-major matrix of 16-bit elements that is read in boxes, swizzled over
// 128 bytes, with L2 promotion to 256 bytes. What a box has outside the matrix reads as zero.
type Tiling struct {
	Data             uintptr // a device address, a multiple of 16
	Rows, Cols       int
	Pitch            int // in bytes, a multiple of 16
	BoxRows, BoxCols int
}

// TensorMap is a CUtensorMap.
type TensorMap [16]uint64
