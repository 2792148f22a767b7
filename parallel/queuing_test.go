//go:build !race

package parallel_test

import (
	"context"
	"encoding/binary"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/moe/moe"
	"github.com/moe/moe/experts"
	"github.com/moe/moe/experts/reference"
	"github.com/moe/moe/internal/fault"
	"github.com/moe/moe/internal/paging"
	"github.com/moe/moe/internal/relay"
	"github.com/moe/moe/mask"
	"github.com/moe/moe/parallel"
	. "github.com/moe/moe/parallel/internal/ranktest"
)

// These tests run the code for queued calls without a GPU. The watchdog's words are written by plain operations of the host
// device here, as a GPU's kernels would write them, which the race detector would report.

// relaying is a host device that stands in for one whose work is queued. Its work is done when a call returns.
type relaying struct {
	experts.Backend
	failure func() error
}

var _ relay.Backend = (*relaying)(nil)

func (*relaying) Runs(experts.Feature) bool             { return true }
func (*relaying) Capturing(experts.Queue) (bool, error) { return false, nil }
func (*relaying) NewFence() (paging.Fence, error)       { return passedFence{}, nil }

func (*relaying) Pin(bytes int) ([]byte, experts.Memory, error) {
	host := make([]byte, bytes)
	memory, _ := Must(experts.WrapBytes(experts.U8, host, bytes)).Memory()
	return host, memory, nil
}

func (*relaying) Record(_ experts.Queue, work func() error) (relay.Recording, error) {
	return &rerun{work}, nil
}

func (r *relaying) Watch(failure func() error) (stop func()) {
	r.failure = failure
	return func() { r.failure = nil }
}

func (*relaying) MaskReporting(q experts.Queue, dst, ids, table, report experts.Buffer) error {
	var bad *mask.IDError
	err := q.Mask(dst, ids, experts.Mask{Experts: table.Len(), Table: table})
	if words := Must(report.Int32s()); errors.As(err, &bad) && words[0] == 0 {
		_, err = binary.Encode(Must(report.Bytes()), binary.LittleEndian, fault.Record{Kind: fault.TableEntry, Token: int32(bad.Token), Value: bad.ID, Hi: bad.Valid.Hi})
	}
	if fault.Is(err) {
		return nil
	}
	return err
}

func (*relaying) SumParts(q experts.Queue, dst, parts, factors experts.Buffer, accumulate bool) error {
	tokens, hidden := dst.Dim(0), dst.Dim(1)
	if tokens == 0 {
		return nil
	}
	sums := make([]float32, tokens*hidden)
	for p := range parts.Dim(0) {
		for i, v := range Must(Must(parts.Index(0, p)).Float32s()) {
			sums[i] += v
		}
	}
	return q.Combine(dst, experts.Sum{Rows: Must(experts.Wrap(sums, tokens, 1, hidden)), Weights: Must(factors.Reshape(tokens, 1)), Accumulate: accumulate})
}

func (r *relaying) NewQueue() (experts.Queue, error) {
	q, err := r.Backend.NewQueue()
	return watchedQueue{q, r}, err
}

type watchedQueue struct {
	experts.Queue
	backend *relaying
}

func (q watchedQueue) Sync() (experts.Report, error) {
	report, err := q.Queue.Sync()
	if q.backend.failure != nil {
		err = errors.Join(q.backend.failure(), err)
	}
	return report, err
}

type passedFence struct{ paging.Fence }

func (passedFence) Set(experts.Queue) error  { return nil }
func (passedFence) Hold(experts.Queue) error { return nil }
func (passedFence) Close() error             { return nil }

type rerun struct{ work func() error }

func (r *rerun) Play(experts.Queue) error { return r.work() }
func (*rerun) Close() error               { return nil }

// abortable is a transport that fails as NCCL does: once aborted, it waits for nothing, goes on sending, and reports no error.
type abortable struct {
	parallel.Transport
	aborted context.Context
	abort   func()
	hook    func(error)
	streams []*experts.Stream // of the exchanges so far
}

func (a *abortable) Enqueue(_ context.Context, s *experts.Stream, sends, receives []parallel.Message) error {
	a.streams = append(a.streams, s)
	if err := a.Exchange(a.aborted, s, sends, receives); a.aborted.Err() == nil {
		return err
	}
	return nil
}

func (a *abortable) Abort(cause error) {
	a.hook(cause)
	a.abort()
}

func (a *abortable) OnAbort(f func(error)) (stop func()) {
	a.hook = f
	return func() {}
}

// queuedRanks runs a test for each of so many ranks whose calls are queued.
func queuedRanks(t *testing.T, ranks int, test func(rank int, dev *experts.Device, transport parallel.Transport)) {
	together(connect(ranks), func(rank int, transport parallel.Transport) error {
		a := &abortable{Transport: transport}
		a.aborted, a.abort = context.WithCancel(t.Context())
		test(rank, owned(t, experts.NewDevice(&relaying{Backend: reference.Open().Backend()})), a)
		return nil
	})
}

func TestQueuedRanksMatchOneProcess(t *testing.T) {
	queuedRanks(t, 2, func(_ int, dev *experts.Device, transport parallel.Transport) {
		assert.NoError(t, Batches(t.Context(), dev, transport))
	})
}

func TestAllButTheFirstRowsAndTheLastResultsTravelBesideTheExperts(t *testing.T) {
	spec := Spec(experts.F32, 32)
	queuedRanks(t, 2, func(rank int, dev *experts.Device, transport parallel.Transport) {
		group := owned(t, Must(parallel.Join(dev, transport, parallel.Options{})))
		layer := owned(t, Must(Load(t.Context(), group, spec, nil, parallel.Bound{Tokens: 9, Pieces: 3})))
		assert.NoError(t, Match(t.Context(), layer, spec, Tokens(spec, rank, 9)))
		streams := transport.(*abortable).streams
		var beside []bool
		for _, s := range streams {
			beside = append(beside, s != streams[0])
		}
		assert.Equal(t, []bool{false, true, true, true, false, false}, beside) // the last exchange confirms the results
	})
}

// The late rank finds every message waiting for it, and only the seal tells it that the results are worthless.
func TestARankThatComesAfterTheOtherGaveUpGetsAnError(t *testing.T) {
	spec, gaveUp := Spec(experts.F32, 32), make(chan struct{})
	queuedRanks(t, 2, func(rank int, dev *experts.Device, transport parallel.Transport) {
		group := owned(t, Must(parallel.Join(dev, transport, parallel.Options{Timeout: []time.Duration{time.Second, time.Minute}[rank]})))
		layer := owned(t, Must(Load(t.Context(), group, spec, nil, parallel.Bound{Tokens: 4})))
		if rank == 0 {
			defer close(gaveUp)
		} else {
			<-gaveUp
		}
		_, err := layer.Run(t.Context(), Tokens(spec, rank, 4))
		assert.ErrorIs(t, err, parallel.ErrBroken)
		assert.ErrorContains(t, err, []string{"no answer within 1s", "rank 0 has given up"}[rank])
		_, later := layer.Run(t.Context(), moe.Input{})
		assert.Equal(t, err.Error(), later.Error())
	})
}

func TestAFailureThatNoSyncReportedIsTheErrorOfClose(t *testing.T) {
	spec, bound := Spec(experts.F32, 32), parallel.Bound{Tokens: 20}
	queuedRanks(t, 2, func(rank int, dev *experts.Device, transport parallel.Transport) {
		group := Must(parallel.Join(dev, transport, parallel.Options{}))
		_, err := output(t.Context(), Must(group.LoadBounded(t.Context(), spec, nil, bound, bound))[rank], experts.F32, 32)
		assert.NoError(t, err)
		err = group.Close()
		assert.ErrorIs(t, err, parallel.ErrBroken)
		assert.ErrorContains(t, err, []string{"rank 1", "rank 0"}[rank]+" runs another layer")
		_, err = Must(dev.NewStream()).Sync()
		assert.NoError(t, err, "the device goes on")
	})
}
