package parallel

import (
	"context"
	"errors"
	"io"
	"slices"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/paging"
	"github.com/moe/moe/internal/relay"
)

// Queuer is a [Transport] whose transfers can be work on a CUDA stream. With one, calls under a [Bound] never wait.
// The interface never gains methods.
type Queuer interface {
	Transport
	// Enqueue is Exchange, but returns once the transfers are on the stream, which is being captured in a graph.
	Enqueue(ctx context.Context, s *experts.Stream, sends, receives []Message) error
	// Abort makes all transfers end, those of later replays too, and breaks the transport. Any goroutine may call it, at any time.
	Abort(cause error)
	// OnAbort has f called before any transfer is cut short, whether by Abort or by a failure, until stop is called.
	OnAbort(f func(cause error)) (stop func())
}

// queuing is what a group needs for calls that do not wait. It is nil in a group whose calls do.
type queuing struct {
	backend   relay.Backend
	transport Queuer
	watchdog  *watchdog
	owned     []io.Closer

	recorder *experts.Stream // on which round trips are recorded
	link     *experts.Stream // for transfers beside the experts
	between  paging.Fence    // orders the link and a call's stream

	// The group's layers share buffers, so a call follows the one before it, even on another stream.
	latest *experts.Stream
	ended  paging.Fence // after the latest call
}

// startQueuing has the group's bounded calls queued from now on, if its device and its transport allow that.
func (g *Group) startQueuing(s *experts.Stream) error {
	backend, relays := g.device.Backend().(relay.Backend)
	transport, queues := g.transport.(Queuer)
	if g.queuing != nil || !relays || !queues {
		return nil
	}
	q, err := &queuing{backend: backend, transport: transport}, error(nil)
	q.watchdog = keep(q, &err, func() (*watchdog, error) { return g.newWatchdog(s, backend, transport) })
	q.recorder, q.link = keep(q, &err, g.device.NewStream), keep(q, &err, g.device.NewStream)
	q.between, q.ended = keep(q, &err, backend.NewFence), keep(q, &err, backend.NewFence)
	if err != nil {
		return errors.Join(err, q.Close())
	}
	g.queuing = q
	return nil
}

// keep makes something that q then owns, unless there has been an error.
func keep[T io.Closer](q *queuing, err *error, create func() (T, error)) (made T) {
	if *err == nil {
		if made, *err = create(); *err == nil {
			q.owned = append(q.owned, made)
		}
	}
	return made
}

// record keeps the work that is put on a stream.
func (q *queuing) record(work func(*experts.Stream) error) (relay.Recording, error) {
	r, err := q.backend.Record(q.recorder.Queue(), func() error { return work(q.recorder) })
	if err != nil {
		return nil, err
	}
	q.owned = append(q.owned, r)
	return &ownedRecording{r, q}, nil
}

// ownedRecording is a recording that ends with its layer or with the group, whichever is closed first.
// A transport cannot be released before its recordings are.
type ownedRecording struct {
	relay.Recording
	owner *queuing
}

func (r *ownedRecording) Close() error {
	r.owner.owned = slices.DeleteFunc(r.owner.owned, func(c io.Closer) bool { return c == r.Recording })
	return r.Recording.Close()
}

// captures reports whether a stream's work goes into a graph.
func (q *queuing) captures(s *experts.Stream) (bool, error) {
	if q == nil {
		return false, nil
	}
	return q.backend.Capturing(s.Queue())
}

// order holds the later work of one stream back until the present work of another is done.
func (q *queuing) order(first, then *experts.Stream) error {
	return errors.Join(first.Do(q.between.Set), then.Do(q.between.Hold))
}

// follow holds a stream's later work back until the group's latest call is done.
func (q *queuing) follow(s *experts.Stream) error {
	if q == nil || q.latest == s {
		return nil
	}
	return s.Do(q.ended.Hold)
}

// endCall lets any stream use the group's buffers next.
func (l *boundedLayer) endCall(s *experts.Stream) error {
	q := l.queuing
	if q == nil {
		return awaitWork(s, l.sealOut)
	}
	q.latest = s
	return s.Do(q.ended.Set)
}

func (q *queuing) Close() (err error) {
	if q == nil {
		return nil
	}
	for _, c := range slices.Backward(q.owned) {
		err = errors.Join(err, c.Close())
	}
	q.owned = nil
	return err
}
