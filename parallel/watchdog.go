package parallel

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/fault"
	"github.com/moe/moe/internal/relay"
	"github.com/moe/moe/internal/sequence"
	"github.com/moe/moe/mask"
)

// watchdog finds the failures of round trips for which nobody waits, and ends those that outlast the timeout.
//
// A graph can be replayed without the library's knowledge, so the round trips themselves tell how far they are, in host memory
// that the device reaches. The watchdog only reads and writes that memory: any call of the driver might wait for the stalled device.
type watchdog struct {
	backend relay.Backend
	pinned  experts.Memory

	// The parts of the pinned memory, as the host and as the device see them.
	reportWords, digitWords, outcomeWords []atomic.Int32
	report                                experts.Buffer // the first bad seal
	digits                                experts.Buffer // a table that this rank's seal passes through on its way out
	// outcomes, [ranks, sealDigits], has the verdicts on the latest seals. During a round trip its first word, which is state,
	// holds entered or noticed instead.
	outcomes, state experts.Buffer
	entry           experts.Buffer // on the device: the value entered

	err      atomic.Pointer[error] // the first failure
	told     atomic.Bool           // a caller has been given it
	stops    []func()
	watching sync.WaitGroup
}

// The states of a round trip under way.
const (
	entered = 1 // the device has begun it
	noticed = 2 // the watchdog has seen that, and times it
)

func (g *Group) newWatchdog(s *experts.Stream, backend relay.Backend, transport Queuer) (*watchdog, error) {
	count := relay.ReportWords + sealIDs + g.ranks*sealDigits
	host, pinned, err := backend.Pin(4 * count)
	if err != nil {
		return nil, err
	}
	w, c := &watchdog{backend: backend, pinned: pinned}, &sequence.Call{Stream: s}
	all, words := c.Buffer(func() (experts.Buffer, error) { return experts.NewBuffer(pinned, experts.I32, count) }), unsafe.Slice((*atomic.Int32)(unsafe.Pointer(&host[0])), count)
	part := func(first, length int, shape ...int) ([]atomic.Int32, experts.Buffer) {
		b := c.Slice(all, 0, first, first+length)
		return words[first:][:length], c.Buffer(func() (experts.Buffer, error) { return b.Reshape(shape...) })
	}
	w.reportWords, w.report = part(0, relay.ReportWords, relay.ReportWords)
	w.digitWords, w.digits = part(relay.ReportWords, sealIDs, sealIDs)
	w.outcomeWords, w.outcomes = part(relay.ReportWords+sealIDs, g.ranks*sealDigits, g.ranks, sealDigits)
	_, w.state = part(relay.ReportWords+sealIDs, 1, 1, 1)
	if w.entry = upload(c, &g.lasting, []int32{entered}, 1, 1); c.Err != nil {
		return nil, errors.Join(c.Err, pinned.Free())
	}
	for id := range w.digitWords {
		w.digitWords[id].Store(int32(id))
	}
	stop := make(chan struct{})
	w.stops = []func(){backend.Watch(w.tell), transport.OnAbort(w.giveUp), func() { close(stop) }}
	w.watching.Go(func() { w.watch(stop, g.timeout, transport) })
	return w, nil
}

// enter is the first work of a round trip.
func (w *watchdog) enter(s *experts.Stream) error {
	return s.Mask(w.state, w.entry, experts.Mask{Experts: entered + 1})
}

// leave is the last: it judges the ranks' seals, and so overwrites the state.
func (w *watchdog) leave(s *experts.Stream, seals, verdicts experts.Buffer) error {
	return s.Do(func(q experts.Queue) error { return w.backend.MaskReporting(q, w.outcomes, seals, verdicts, w.report) })
}

// watch aborts the transport once a round trip has lasted the timeout.
func (w *watchdog) watch(stop <-chan struct{}, timeout time.Duration, transport Queuer) {
	ticks := time.NewTicker(min(max(timeout/64, time.Millisecond), 100*time.Millisecond))
	defer ticks.Stop()
	var since time.Time
	for state := &w.outcomeWords[0]; ; {
		select {
		case <-stop:
			return
		case <-ticks.C:
		}
		if state.CompareAndSwap(entered, noticed) {
			since = time.Now()
		} else if state.Load() == noticed && time.Since(since) >= timeout {
			transport.Abort(noAnswer(timeout))
			return
		}
	}
}

// giveUp must come before any transfer is cut short. Whatever this rank sends after that is followed by a seal that says so.
func (w *watchdog) giveUp(cause error) {
	w.fail(errors.Join(w.badSeal(), cause))
	for id := range w.digitWords {
		w.digitWords[id].Store(givenUp)
	}
}

func (w *watchdog) fail(cause error) {
	w.err.CompareAndSwap(nil, new(fmt.Errorf("%w: %w", ErrBroken, cause)))
}

// badSeal returns the error for the first bad seal that the device has met, or nil.
func (w *watchdog) badSeal() error {
	var r fault.Record
	// The device writes the fields in their order, so the last one tells that all are there.
	if w.reportWords[unsafe.Offsetof(r.Hi)/4].Load() != 0 {
		return badSeal(int(w.reportWords[unsafe.Offsetof(r.Token)/4].Load()), w.reportWords[unsafe.Offsetof(r.Value)/4].Load())
	}
	// A mask passes over -1 in silence. That takes a seal's place if a rank under another bound was sending the ids of its padding.
	for i := 0; i < len(w.outcomeWords); i += sealDigits {
		if w.outcomeWords[i].Load() == mask.Skip {
			return badSeal(i/sealDigits, wrongDigit)
		}
	}
	return nil
}

// tell returns the first failure to a caller, or nil.
func (w *watchdog) tell() error {
	if w.err.Load() == nil {
		if err := w.badSeal(); err != nil {
			w.fail(err)
		}
	}
	if err := w.err.Load(); err != nil {
		w.told.Store(true)
		return *err
	}
	return nil
}

// Close is for a device that has no round trip left to run. It returns a failure that no caller has been given.
func (w *watchdog) Close() error {
	for _, stop := range w.stops {
		stop()
	}
	w.watching.Wait()
	var err error
	if !w.told.Load() {
		err = w.tell()
	}
	return errors.Join(err, w.pinned.Free())
}
