package cuda

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/moe/moe/cuda/driver"
	"github.com/moe/moe/experts"
)

// queue is a CUDA stream, with the memory that its operations work in.
type queue struct {
	issuer
	borrowed bool
	path     string
	batch    batchViews // of the call under way; here so that it is not allocated for each call
	inner    latentViews
	mailbox  *mailbox
	graph    *graph // the latest that the stream was captured into, or nil
	// recorded serves every capture on a stream that makes recordings, which only the library's own streams do.
	recorded *workspace

	// own serves the work that is not being captured. Other goroutines may take its scratch memory back when the GPU
	// is full, so it is used under the lock.
	own  workspace
	busy sync.Mutex
}

func (b *backend) NewQueue() (experts.Queue, error) {
	stream, err := b.gpu.NewStream()
	if err != nil {
		return nil, err
	}
	return b.newQueue(stream, false)
}

// newQueue puts no work on the stream, which may be in the middle of a capture.
func (b *backend) newQueue(stream driver.Stream, borrowed bool) (experts.Queue, error) {
	q := &queue{issuer: b.issuer(stream), borrowed: borrowed}
	var err error
	if q.mailbox, err = b.newMailbox(); err == nil {
		q.own, err = b.newWorkspace(q.mailbox.address(streamStatus))
	}
	if err != nil {
		return nil, errors.Join(err, q.Close())
	}
	b.live.Store(q, nil)
	return q, nil
}

// workspace returns the memory for the next operation: the graph's while the stream is being captured, and otherwise
// the stream's own.
func (q *queue) workspace() (*workspace, error) {
	id, capturing, err := q.backend.gpu.CaptureID(q.stream)
	if err != nil || !capturing {
		return &q.own, err
	}
	if q.recorded != nil {
		return q.recorded, nil
	}
	if q.graph == nil || q.graph.captureID != id {
		if q.graph, err = q.backend.newGraph(q, id); err != nil {
			return nil, err
		}
	}
	return &q.graph.workspace, nil
}

// run cuts a call's batch into parts that fit the scratch memory, and issues the launches of each.
// A cancelled context stops it between parts.
func (q *queue) run(ctx context.Context, e extent, need func(tokens int) sizes, fill func(*schedule, part)) error {
	if e.tokens == 0 {
		return nil
	}
	q.busy.Lock()
	defer q.busy.Unlock()
	w, err := q.workspace()
	if err != nil {
		return err
	}
	tokens, needed, err := w.fit(e, need)
	if err != nil {
		return err
	}
	s := &q.schedule
	s.status, s.board, s.scratch = w.status, w.board(), needed.place(w.scratch())
	if q.backend.placeScratch != nil {
		s.scratch, err = q.backend.placeScratch(q, needed)
	}
	for first := 0; first < e.tokens && err == nil; first += tokens {
		if err = ctx.Err(); err == nil {
			fill(s, part{first, min(tokens, e.tokens-first)})
			err = q.issue(w.captured)
		}
	}
	return err
}

// Scratch returns the block for the temporaries of a composed layer.
func (q *queue) Scratch(bytes int) (experts.Memory, error) {
	w, err := q.workspace()
	if err != nil {
		return nil, err
	}
	if err := w.growTemporaries(bytes); err != nil {
		return nil, fmt.Errorf("allocating %d bytes for a layer's temporaries: %w", bytes, err)
	}
	return w.temporaries, nil
}

// Path returns what the next Sync would report as the path, without waiting.
func (q *queue) Path() string { return q.path }

// refuseCapture is for calls that wait for the stream. During a capture the driver would fail them too, but would also
// invalidate the capture.
func (q *queue) refuseCapture(what string) error {
	capturing, err := q.backend.gpu.Capturing(q.stream)
	if capturing {
		return fmt.Errorf("%s waits for the stream, so it cannot be captured in a graph", what)
	}
	return err
}

func (q *queue) Sync() (experts.Report, error) {
	if err := q.refuseCapture("Sync"); err != nil {
		return experts.Report{}, err
	}
	report := experts.Report{Path: q.path}
	q.path, q.own.refused, q.own.refusedTemporaries = "", false, 0
	var err error
	report.Unfilled, err = q.mailbox.collect(q.stream, streamStatus)
	if failure := q.backend.watches.failure(); failure != nil { // any fault may be a mere consequence of it
		return report, failure
	}
	return report, errors.Join(err, q.backend.collectOrphans(q.stream), q.backend.freeDeadGraphs())
}

// Close leaves the memory of the stream's graphs to them.
func (q *queue) Close() error {
	b := q.backend
	b.live.Delete(q)
	q.busy.Lock()
	defer q.busy.Unlock()
	var err error
	if !q.borrowed {
		err = errors.Join(b.gpu.SyncStream(q.stream), b.gpu.DestroyStream(q.stream))
	}
	if q.recorded != nil {
		err = errors.Join(err, q.recorded.Close())
	}
	return errors.Join(err, q.own.Close(), b.abandon(q.mailbox), b.freeDeadGraphs())
}
