package disk

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"iter"
	"sync"

	"github.com/edsrzf/mmap-go"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/mapped"
)

// A disk reaches its rate only with many requests under way. So large experts are read in pieces.
const (
	maxReaders = 16
	pieceBytes = 4 << 20
)

// workers runs jobs in the order of their coming, on up to limit goroutines, which end when there is nothing to do.
type workers struct {
	mutex          sync.Mutex
	limit, running int
	jobs           []func()
}

func (w *workers) add(job func()) {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	if w.jobs = append(w.jobs, job); w.running < w.limit {
		w.running++
		go func() {
			for job := w.next(); job != nil; job = w.next() {
				job()
			}
		}()
	}
}

func (w *workers) next() (job func()) {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	if len(w.jobs) == 0 {
		w.running, w.jobs = w.running-1, nil
		return nil
	}
	job, w.jobs = w.jobs[0], w.jobs[1:]
	return job
}

// filler fills frames, for one goroutine at a time.
type filler struct {
	queue      mapped.Queue
	readers    workers // for what the queue does not read
	converters workers
	staging    mmap.MMap   // nil if nothing is converted
	stagings   chan []byte // a block of it for each converter
}

// newFiller returns a filler whose converters each read up to so many bytes at a time.
func newFiller(converters, bytes int) (r *filler, err error) {
	r = &filler{readers: workers{limit: maxReaders}, converters: workers{limit: converters}, stagings: make(chan []byte, converters)}
	if bytes > 0 {
		if r.staging, err = mapped.Anonymous(converters * bytes); err != nil {
			return nil, err
		}
	}
	for i := range converters {
		r.stagings <- r.staging[i*bytes:][:bytes]
	}
	return r, nil
}

// filling is a frame that is being filled.
type filling struct {
	mutex sync.Mutex
	left  int   // jobs
	err   error // may be read once done is closed
	done  chan struct{}
}

// newFilling returns a filling with one job, which is to start the others.
func newFilling() *filling { return &filling{left: 1, done: make(chan struct{})} }

// start starts to fill a frame.
func (r *filler) start(l *layout, frame []byte) *filling {
	f := newFilling()
	defer f.finish(nil)
	for p := range l.pieces(frame) {
		f.expect()
		r.queue.Start(p.file, p.dst, p.offset, func(whole bool) {
			if whole {
				f.finish(nil)
			} else {
				r.read(p, f)
			}
		})
	}
	if len(l.conversions) > 0 {
		f.expect()
		r.converters.add(func() { f.finish(r.convert(l, frame)) })
	}
	return f
}

// piece is one read.
type piece struct {
	file   *mapped.File
	offset int
	dst    []byte
}

// pieces yields the reads that fill a block.
func (p packing) pieces(block []byte) iter.Seq[piece] {
	return func(yield func(piece) bool) {
		for _, e := range p.extents {
			for at := 0; at < e.length; at += pieceBytes {
				if !yield(piece{e.file, e.offset + at, block[e.at+at:][:min(pieceBytes, e.length-at)]}) {
					return
				}
			}
		}
	}
}

func (r *filler) read(p piece, f *filling) {
	r.readers.add(func() { f.finish(p.file.ReadDirect(p.dst, p.offset)) })
}

// convert reads the sources of a frame's conversions, and converts them.
func (r *filler) convert(l *layout, frame []byte) error {
	staging := <-r.stagings
	defer func() { r.stagings <- staging }()
	f := newFilling()
	for p := range l.staging.pieces(staging) {
		f.expect()
		r.read(p, f)
	}
	f.finish(nil)
	if <-f.done; f.err == nil {
		l.convert(frame, staging)
	}
	return f.err
}

// close releases a filler that is idle.
func (r *filler) close() error {
	if r.queue.Close(); r.staging == nil {
		return nil
	}
	return r.staging.Unmap()
}

// wait waits for a frame, and returns the error of filling it or that of the context.
func (r *filler) wait(ctx context.Context, f *filling) error {
	for !f.complete() && ctx.Err() == nil && r.queue.Poll(true) {
	}
	select {
	case <-f.done:
		return f.err
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (f *filling) expect() {
	f.mutex.Lock()
	defer f.mutex.Unlock()
	f.left++
}

func (f *filling) finish(err error) {
	f.mutex.Lock()
	defer f.mutex.Unlock()
	if f.err, f.left = cmp.Or(f.err, explain(err)), f.left-1; f.left == 0 {
		close(f.done)
	}
}

func (f *filling) complete() bool {
	select {
	case <-f.done:
		return true
	default:
		return false
	}
}

// explain gives the error for a closed file the cause that it has when the weights are used where they lie.
func explain(err error) error {
	if errors.Is(err, fs.ErrClosed) {
		return fmt.Errorf("the file that holds the experts is %w", experts.ErrClosed)
	}
	return err
}
