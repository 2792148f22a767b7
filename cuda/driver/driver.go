// Package driver gives a program that has no CUDA binding of its own the calls that go with package cuda:
// memory, copies, streams, events and graphs, over raw handles.
//
// [Load] returns the default implementation, which opens libcuda at run time and needs no cgo.
// Package gorgoniacu has a second one. Other packages can wrap a [Driver] or a [GPU] by embedding it, but cannot
// implement one, so both may gain methods.
package driver

import "github.com/moe/moe/internal/kernels"

// Raw handles, as the driver API has them.
type (
	// Context is a CUcontext.
	Context uintptr
	// Stream is a CUstream.
	Stream uintptr
	// Event is a CUevent.
	Event uintptr
	// Graph is a CUgraphExec.
	Graph uintptr
	// Pointer is a CUdeviceptr.
	Pointer uintptr
)

// Driver opens GPUs.
type Driver interface {
	// Name identifies the implementation: "purego" or "gorgonia.org/cu".
	Name() string
	// Count returns the number of GPUs.
	Count() (int, error)
	// Open works in the given context of a GPU, which it borrows; or, given 0, retains the GPU's primary context.
	Open(ordinal int, context Context) (GPU, error)

	sealed()
}

// GPU is one context. Every method makes the context current for its own duration and restores the
// caller's, so any goroutine may call it. No method disturbs the capture of a stream that it is not given, whatever
// that capture's mode. MemsetAsync and Record allocate nothing on the Go heap.
type GPU interface {
	Properties() Properties
	// MemoryInfo returns the free and the total bytes of the GPU.
	MemoryInfo() (free, total int, err error)

	// Alloc returns 0 for no bytes, which Free ignores. Copies and fills of no bytes do nothing.
	Alloc(bytes int) (Pointer, error)
	Free(p Pointer) error
	// Extent returns the bytes from p to the end of its allocation. It fails unless p is memory of this GPU.
	// Where a caller's allocator carves up larger blocks, as PyTorch's does, the allocation is the whole block.
	Extent(p Pointer) (int, error)
	// Pin locks host memory in place, and returns the address at which kernels and CopyAsync reach it. The memory
	// must stay mapped until Unpin, which does not wait for the work that uses it.
	Pin(host []byte) (Pointer, error)
	Unpin(host []byte) error
	// Upload and Download are ordered on the stream and wait for it, so the host slice is done with when
	// they return. Neither can be captured.
	Upload(s Stream, dst Pointer, src []byte, rows Rows) error
	Download(s Stream, dst []byte, src Pointer, rows Rows) error
	// CopyAsync copies between addresses of the GPU, among which are those that Pin returns.
	CopyAsync(s Stream, dst, src Pointer, rows Rows) error
	MemsetAsync(s Stream, dst Pointer, value byte, bytes int) error

	// NewStream returns a stream that does not synchronise with the default one.
	NewStream() (Stream, error)
	DestroyStream(s Stream) error
	SyncStream(s Stream) error
	// Idle reports whether all of a stream's work is done, without waiting.
	Idle(s Stream) (bool, error)

	NewEvent() (Event, error)
	// NewFence returns an event that keeps no time, which costs less.
	NewFence() (Event, error)
	DestroyEvent(e Event) error
	Record(e Event, s Stream) error
	// Await holds a stream's later work back until the event's latest record is reached, and SyncEvent the caller.
	// An event that was never recorded counts as reached.
	Await(s Stream, e Event) error
	SyncEvent(e Event) error
	Reached(e Event) (bool, error)
	// Elapsed waits for end, and returns the milliseconds between the two events.
	Elapsed(start, end Event) (float32, error)

	// BeginCapture starts recording a stream's work, in relaxed mode: any thread may end it.
	BeginCapture(s Stream) error
	Capturing(s Stream) (bool, error)
	// EndCapture ends the recording and instantiates it.
	EndCapture(s Stream) (Graph, error)
	LaunchGraph(g Graph, s Stream) error
	DestroyGraph(g Graph) error

	// Close releases the primary context, if Open retained it.
	Close() error

	launcher
}

// launcher is what a GPU does for package cuda alone. Its types are internal, and it may change with the kernels.
type launcher interface {
	// LoadModule loads a fatbin.
	LoadModule(image []byte) (kernels.Module, error)
	UnloadModule(m kernels.Module) error
	// Function finds a kernel and allows it sharedBytes of dynamic shared memory. From 96 KB on, the kernel asks
	// for all of a multiprocessor's to be set aside, so that a block of the next kernel can join it.
	Function(m kernels.Module, name string, sharedBytes int) (kernels.Function, error)
	// Launch queues kernels in order, and returns how many it queued before any failure. It allocates nothing on the
	// Go heap and keeps nothing of its arguments, and several goroutines may call it at once.
	Launch(s Stream, all []kernels.Launch) (queued int, err error)
	// EncodeTensorMap describes a matrix to the tensor memory accelerator.
	EncodeTensorMap(t kernels.Tiling) (kernels.TensorMap, error)
	// CaptureID reports whether a stream is being captured, and gives an id that no other capture of the process has.
	// It allocates nothing on the Go heap.
	CaptureID(s Stream) (id uint64, capturing bool, err error)
	// WatchGraph takes a stream that is being captured. Its result reports true once the graph, and every copy and
	// instantiation of it, has been destroyed and has finished running.
	WatchGraph(s Stream) (gone func() bool, err error)
}

// Properties describes a GPU.
type Properties struct {
	Name            string
	Major, Minor    int // compute capability
	Multiprocessors int
	L2Bytes         int
	DriverVersion   int // 1000·major + 10·minor of the CUDA version that the driver supports
}

// Rows is the shape of a copy: Count runs of Bytes, which start a pitch apart on each side.
// Any pitch of at least Bytes works, and with one run the pitches are ignored.
type Rows struct{ Count, Bytes, DstPitch, SrcPitch int }
