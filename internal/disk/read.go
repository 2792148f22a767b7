package disk

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"sync"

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
}

func newFiller(converters int) *filler {
	return &filler{readers: workers{limit: maxReaders}, converters: workers{limit: converters}}
}

// filling is a frame that is being filled.
type filling struct {
	mutex sync.Mutex
	left  int   // jobs
	err   error // may be read once done is closed
	done  chan struct{}
}

// start starts to fill a frame.
func (r *filler) start(l *layout, frame []byte) *filling {
	f := &filling{left: 1, done: make(chan struct{})}
	defer f.finish(nil)
	for _, e := range l.extents {
		for at := 0; at < e.length; at += pieceBytes {
			dst := frame[e.at+at:][:min(pieceBytes, e.length-at)]
			f.expect()
			r.queue.Start(e.file, dst, e.offset+at, func(whole bool) {
				if whole {
					f.finish(nil)
				} else {
					r.readers.add(func() { f.finish(e.file.ReadDirect(dst, e.offset+at)) })
				}
			})
		}
	}
	if len(l.conversions) > 0 {
		f.expect()
		r.converters.add(func() { f.finish(l.convert(frame)) })
	}
	return f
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
