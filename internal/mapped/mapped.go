// Package mapped maps files into memory, and keeps what happens to a mapped file from harming its readers.
//
// Three things can happen. The file is closed: that waits for its readers. It is rewritten in place: its size and
// time of modification are compared before and after each read. It is cut short during a read: touching the pages that
// are gone raises a signal, which becomes an error. The last works only in Go code, so mapped bytes must not be
// handed to a C library.
package mapped

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/edsrzf/mmap-go"
)

// ErrChanged is the cause of the error for a file that is no longer as it was when it was opened.
var ErrChanged = errors.New("the file was changed while it was open")

// clockTick is the longest step of the clock by which kernels date files.
const clockTick = 10 * time.Millisecond

// File is a file that is mapped for reading. It is safe for concurrent use.
type File struct {
	path        string
	file        *os.File
	data        mmap.MMap
	opened      version
	bypassCache func() bool // makes reads direct from its first call on, and reports whether they are

	state    atomic.Int64  // the number of readers, plus closing once Close is called
	deserted chan struct{} // closed by the last reader to leave a file that is closing
}

const closing = 1 << 62

// version tells the states of a file apart. Renaming, replacing or deleting its name leaves it as it is.
type version struct{ size, modified int64 }

// open lists the files that are mapped.
var open struct {
	sync.RWMutex
	files []*File
}

// Open maps a regular file that is not empty.
func Open(path string) (*File, error) {
	// Stat comes first because opening a named pipe would block.
	switch info, err := os.Stat(path); {
	case err != nil:
		return nil, err
	case !info.Mode().IsRegular():
		return nil, fmt.Errorf("%s: it is not a regular file", path)
	case info.Size() == 0:
		return nil, fmt.Errorf("%s: the file is empty", path)
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	f := &File{path: path, file: file, deserted: make(chan struct{})}
	f.bypassCache = sync.OnceValue(func() bool { return makeDirect(file) })
	if f.opened, err = versionOf(file); err == nil {
		f.data, err = mmap.Map(file, mmap.RDONLY, 0)
	}
	if err != nil {
		return nil, errors.Join(&fs.PathError{Op: "map", Path: path, Err: err}, file.Close())
	}
	// A second write in the same tick as the last one would leave the time of modification as it is.
	if age := time.Since(time.Unix(0, f.opened.modified)); age >= 0 {
		time.Sleep(clockTick - age)
	}
	open.Lock()
	defer open.Unlock()
	open.files = append(open.files, f)
	return f, nil
}

// Holding returns the open file that data is a part of, or nil.
func Holding(data []byte) *File {
	if len(data) == 0 {
		return nil
	}
	return at(address(data))
}

func at(place uintptr) *File {
	open.RLock()
	defer open.RUnlock()
	for _, f := range open.files {
		if f.covers(place) {
			return f
		}
	}
	return nil
}

// Contains reports whether data is a part of the file, or was until it was closed.
func (f *File) Contains(data []byte) bool { return len(data) > 0 && f.covers(address(data)) }

func (f *File) covers(place uintptr) bool { return place-address(f.data) < uintptr(len(f.data)) }

func address(data []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(data))) }

// Bytes returns the contents. They may be touched only inside [Files.Read].
func (f *File) Bytes() []byte { return f.data }

// Closed reports whether Close has been called.
func (f *File) Closed() bool { return f.state.Load() >= closing }

// Close waits for the reads in progress, and unmaps the file. Closing twice does nothing.
func (f *File) Close() error {
	switch before := f.state.Or(closing); {
	case before >= closing:
		return nil
	case before > 0:
		<-f.deserted
	}
	open.Lock()
	open.files = slices.DeleteFunc(open.files, func(other *File) bool { return other == f })
	open.Unlock()
	data := f.data // Unmap clears its receiver, which Bytes may be reading
	return errors.Join(data.Unmap(), f.file.Close())
}

func (f *File) enter() error {
	for {
		switch state := f.state.Load(); {
		case state >= closing:
			return fmt.Errorf("%s: %w", f.path, fs.ErrClosed)
		case f.state.CompareAndSwap(state, state+1):
			return nil
		}
	}
}

func (f *File) leave() {
	if f.state.Add(-1) == closing {
		close(f.deserted)
	}
}

func (f *File) check() error {
	switch now, err := versionOf(f.file); {
	case f.Closed():
		return fmt.Errorf("%s: %w", f.path, fs.ErrClosed)
	case err != nil:
		return &fs.PathError{Op: "stat", Path: f.path, Err: err}
	case now.size < f.opened.size:
		return fmt.Errorf("%s: %w: it was cut from %d bytes to %d", f.path, ErrChanged, f.opened.size, now.size)
	case now != f.opened:
		return fmt.Errorf("%s: %w: open it again", f.path, ErrChanged)
	}
	return nil
}

// Files is a set of files. It may be empty.
type Files []*File

// With returns the set with one more file, unless that is nil. It leaves the receiver as it is.
func (files Files) With(f *File) Files {
	if f == nil || slices.Contains(files, f) {
		return files
	}
	return append(slices.Clip(files), f)
}

// Read keeps the files mapped while it calls read. If one of them is closed or has changed, before the call or during
// it, that is the error, and whatever read produced is not to be used. It allocates nothing.
func (files Files) Read(read func() error) (err error) {
	if len(files) == 0 {
		if fault := Catch(func() { err = read() }); fault != nil {
			return fault
		}
		return err
	}
	f := files[0]
	if err := f.enter(); err != nil {
		return err
	}
	defer f.leave()
	if err := f.check(); err != nil {
		return err
	}
	err = files[1:].Read(read)
	if changed := f.check(); changed != nil {
		return changed
	}
	return err
}
