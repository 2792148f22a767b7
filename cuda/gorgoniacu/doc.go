// Package gorgoniacu is a CUDA driver built on gorgonia.org/cu, for programs that already use that package.
//
// It is empty unless built with cgo and the gorgoniacu tag, because a program that imports cu ends before main
// on a machine without a GPU. Building it needs the CUDA toolkit's headers:
//
//	export CGO_CFLAGS="-O2 -I$CUDA_HOME/include -Wno-deprecated-declarations"
//	export CGO_LDFLAGS="-L$CUDA_HOME/lib64/stubs"
//	go build -tags gorgoniacu
//
// cu does not compile against CUDA 13 by itself. With that toolkit, put this package's compat folder first:
//
//	CGO_CFLAGS="-I$(go list -f '{{.Dir}}' github.com/moe/moe/cuda/gorgoniacu)/compat $CGO_CFLAGS"
//
// Give the result of Driver to cuda.Open. The functions Context, Stream and Pointer turn a program's own
// cu values into the handles that package cuda borrows.
//
// Devices, contexts, memory, copies, streams, events, modules and plain launches go through cu. What it lacks goes
// through the default driver: overlapping launches, allowances of shared memory, tensor maps, graphs, pinned memory,
// queries of events, pointer attributes and strided copies.
// (cu v0.9.6 declares the last two, but passes or follows a nil pointer in each.)
package gorgoniacu
