package nccl

import (
	"cmp"
	"fmt"
	"math"
	"structs"
	"sync"
	"unsafe"

	"github.com/moe/moe/parallel/internal/native"
)

// Of nccl.h and cuda.h.
const (
	oldestVersion = 21800
	inProgress    = 7
	byteType      = 1
	cudaNotReady  = 600
)

// uniqueID is ncclUniqueId, which is passed by value.
type uniqueID struct {
	_     structs.HostLayout
	bytes ID
}

// config is the start of ncclConfig_t. NCCL reads only as much as it is told there is.
type config struct {
	_                        structs.HostLayout
	size                     uintptr
	magic, version           uint32
	blocking, cgaClusterSize int32
}

// nonblocking asks for a communicator that never waits inside a call, since only such a one can be aborted safely.
func nonblocking() *config {
	return &config{size: unsafe.Sizeof(config{}), magic: 0xcafebeef, version: 21400, cgaClusterSize: math.MinInt32}
}

type transferFunc func(data, count uintptr, datatype, peer int32, comm, stream uintptr) int32

var lib struct {
	version                  func(version *int32) int32
	uniqueID                 func(id *ID) int32
	initRank                 func(comm *uintptr, ranks int32, id uniqueID, rank int32, c *config) int32
	groupStart, groupEnd     func() int32
	send, recv               transferFunc
	asyncError               func(comm uintptr, result *int32) int32
	finalize, destroy, abort func(comm uintptr) int32
	errorString              func(result int32) string
	lastError                func(comm uintptr) string

	streamContext func(stream uintptr, context *uintptr) int32
	streamQuery   func(stream uintptr) int32
	pushContext   func(context uintptr) int32
	popContext    func(context *uintptr) int32
}

var load = sync.OnceValue(func() error {
	const requirement = "NCCL 2.18 or later is needed"
	err := native.Load("libnccl.so.2", native.Symbols{
		"ncclGetVersion": &lib.version, "ncclGetUniqueId": &lib.uniqueID, "ncclCommInitRankConfig": &lib.initRank,
		"ncclGroupStart": &lib.groupStart, "ncclGroupEnd": &lib.groupEnd, "ncclSend": &lib.send, "ncclRecv": &lib.recv,
		"ncclCommFinalize": &lib.finalize, "ncclCommDestroy": &lib.destroy, "ncclCommAbort": &lib.abort,
		"ncclCommGetAsyncError": &lib.asyncError, "ncclGetErrorString": &lib.errorString, "ncclGetLastError": &lib.lastError,
	})
	if err != nil {
		return fmt.Errorf("%s: %w", requirement, err)
	}
	var version int32
	if err := check(lib.version(&version)); err != nil || version < oldestVersion {
		return cmp.Or(err, fmt.Errorf("%s, but this one has the version code %d", requirement, version))
	}
	return native.Load("libcuda.so.1", native.Symbols{
		"cuStreamGetCtx": &lib.streamContext, "cuStreamQuery": &lib.streamQuery,
		"cuCtxPushCurrent_v2": &lib.pushContext, "cuCtxPopCurrent_v2": &lib.popContext,
	})
})

// check turns an ncclResult_t into an error. Work in progress is none.
func check(result int32) error {
	if result == 0 || result == inProgress {
		return nil
	}
	if detail := lib.lastError(0); detail != "" {
		return fmt.Errorf("NCCL: %s: %s", lib.errorString(result), detail)
	}
	return fmt.Errorf("NCCL: %s", lib.errorString(result))
}

func checkCUDA(call string, result int32) error {
	if result == 0 {
		return nil
	}
	return fmt.Errorf("%s: CUDA error %d", call, result)
}
