package mapped

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// queueDepth is the most reads that a queue has under way.
const queueDepth = 256

// Queue is direct reads that the kernel carries out by itself, through Linux's asynchronous I/O. A goroutine for each read would need
// a processor to start and to end, which it does not get while all of them compute. A Queue is for one goroutine at a time.
type Queue struct {
	context uintptr // 0 if the system gives none
	opened  bool
	pending map[uint64]pendingRead
	count   uint64 // of the reads so far, which numbers them
	request request
	events  [queueDepth]event
}

type pendingRead struct {
	file *File
	dst  []byte
	want int
	done func(whole bool)
}

// request and event are the kernel's iocb and io_event.
type request struct {
	number          uint64
	_               [2]uint32
	_               [2]uint16 // the operation, of which 0 is a read, and its priority
	fd              uint32
	address, length uint64
	offset          int64
	_               [2]uint64
}

type event struct {
	number, _ uint64
	result, _ int64
}

// Start begins what [File.ReadDirect] does, and calls done from this or a later Start or Poll. Unless done is told that the read was
// whole and the file unchanged, the caller falls back on ReadDirect, which also names the cause of a failure.
func (q *Queue) Start(f *File, dst []byte, offset int, done func(whole bool)) {
	if !q.opened {
		_, _, _ = unix.Syscall(unix.SYS_IO_SETUP, queueDepth, uintptr(unsafe.Pointer(&q.context)), 0)
		q.opened, q.pending = true, map[uint64]pendingRead{}
	}
	for len(q.pending) == queueDepth {
		q.Poll(true)
	}
	if q.count++; q.submit(f, dst, offset) {
		q.pending[q.count] = pendingRead{f, dst, min(len(dst), len(f.data)-offset), done}
	} else {
		done(false)
	}
}

func (q *Queue) submit(f *File, dst []byte, offset int) bool {
	if q.context == 0 || f.enter() != nil {
		return false
	}
	defer f.leave()       // from then on the kernel holds the file
	if !f.bypassCache() { // the read would not be asynchronous
		return false
	}
	q.request = request{number: q.count, fd: uint32(f.file.Fd()), address: uint64(address(dst)), length: uint64(len(dst)), offset: int64(offset)}
	list := [...]*request{&q.request}
	_, _, errno := unix.Syscall(unix.SYS_IO_SUBMIT, q.context, 1, uintptr(unsafe.Pointer(&list)))
	return errno == 0
}

// Poll reports the reads that have ended to their callers. If asked, it first waits for one. It returns false if none was under way.
func (q *Queue) Poll(wait bool) bool {
	if len(q.pending) == 0 {
		return false
	}
	var least uintptr
	if wait {
		least = 1
	}
	n, _, errno := unix.Syscall6(unix.SYS_IO_GETEVENTS, q.context, least, queueDepth, uintptr(unsafe.Pointer(&q.events)), 0, 0)
	if errno != 0 { // with a valid context, only a signal does that
		return true
	}
	for _, e := range q.events[:n] {
		read := q.pending[e.number]
		delete(q.pending, e.number)
		read.done(e.result >= int64(read.want) && Files{read.file}.Read(func() error { return nil }) == nil)
	}
	return true
}

// Close releases a queue that has no read under way. The kernel takes tens of milliseconds for that, for which nobody waits.
func (q *Queue) Close() {
	if context := q.context; context != 0 {
		q.context = 0
		go func() { _, _, _ = unix.Syscall(unix.SYS_IO_DESTROY, context, 0, 0) }()
	}
}
