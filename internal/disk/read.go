package disk

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"sync"

	"github.com/moe/moe/experts"
)

// A disk reaches its rate only with many requests under way. Experts are read in pieces, so that the one that is needed first arrives first.
const (
	readsInFlight = 16
	pieceBytes    = 2 << 20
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

// filling is a frame that is being filled.
type filling struct {
	mutex sync.Mutex
	left  int   // jobs
	err   error // may be read once done is closed
	done  chan struct{}
}

// fill starts to fill a frame.
func (l *layout) fill(frame []byte, readers, converters *workers) *filling {
	f := &filling{left: 1, done: make(chan struct{})}
	defer f.finish(nil)
	start := func(w *workers, job func() error) {
		f.mutex.Lock()
		defer f.mutex.Unlock()
		f.left++
		w.add(func() { f.finish(job()) })
	}
	for _, e := range l.extents {
		pieces := (e.length + pieceBytes - 1) / pieceBytes
		for at, size := 0, wholeSectors((e.length+pieces-1)/pieces); at < e.length; at += size {
			start(readers, func() error { return e.file.ReadDirect(frame[e.at+at:][:min(size, e.length-at)], e.offset+at) })
		}
	}
	if len(l.conversions) > 0 {
		start(converters, func() error { return l.convert(frame) })
	}
	return f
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
