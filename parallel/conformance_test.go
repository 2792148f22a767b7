package parallel_test

import (
	"context"
	"errors"
	"io"
	"slices"
	"sync"
	"testing"

	"github.com/moe/moe"
	"github.com/moe/moe/cuda"
	"github.com/moe/moe/experts"
	"github.com/moe/moe/experts/conformance"
	"github.com/moe/moe/experts/cpu"
	"github.com/moe/moe/internal/testkit/gputest"
	"github.com/moe/moe/parallel"
	"github.com/moe/moe/parallel/internal/ranktest"
)

// team is three ranks behind one Forward. Rank 0 has the batch, and the others no tokens.
type team struct {
	parallel.Transport // of rank 0
	mutex              sync.Mutex
	layers             []*moe.Layer
	streams            []*experts.Stream
	owned              []io.Closer
	summon             func() // the others, once it is sure that rank 0 makes the call
}

func loadTeam(dev *experts.Device, spec experts.Spec, transports []parallel.Transport, bound parallel.Bound) (conformance.Layer, error) {
	ranks := len(transports)
	if bound.Tokens > 0 {
		bound.Slots = max(6, spec.Routers[0].TopK) // the most that the suite replays
	}
	m := &team{Transport: transports[0], layers: make([]*moe.Layer, ranks), streams: make([]*experts.Stream, ranks), summon: func() {}}
	if ranks > 1 {
		transports[0] = m
	}
	groups := make([]*parallel.Group, ranks)
	err := errors.Join(together(transports, func(rank int, transport parallel.Transport) (err error) {
		groups[rank] = ranktest.Must(parallel.Join(dev, transport, parallel.Options{}))
		if m.layers[rank], err = ranktest.Load(context.Background(), groups[rank], spec, nil, bound); err == nil {
			m.streams[rank], err = dev.NewStream()
		}
		return err
	})...)
	for rank, group := range groups {
		m.owned = append(m.owned, group, m.layers[rank], m.streams[rank])
	}
	if err != nil {
		return nil, errors.Join(err, m.Close())
	}
	return m, nil
}

// loopback is the only rank of a transport that queues its transfers.
type loopback struct{}

func (loopback) Rank() (rank, ranks int)           { return 0, 1 }
func (loopback) Abort(error)                       {}
func (loopback) OnAbort(func(error)) (stop func()) { return func() {} }

func (l loopback) Exchange(ctx context.Context, s *experts.Stream, sends, receives []parallel.Message) error {
	return l.Enqueue(ctx, s, sends, receives)
}

func (loopback) Enqueue(_ context.Context, s *experts.Stream, sends, receives []parallel.Message) (err error) {
	for i, m := range sends {
		err = errors.Join(err, s.Copy(receives[i].Data, m.Data))
	}
	return err
}

func (m *team) Exchange(ctx context.Context, s *experts.Stream, sends, receives []parallel.Message) error {
	m.summon()
	return m.Transport.Exchange(ctx, s, sends, receives)
}

func (m *team) Forward(ctx context.Context, s *experts.Stream, batch experts.Batch) error {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	var others sync.WaitGroup
	defer others.Wait()
	m.summon = sync.OnceFunc(func() {
		for rank := 1; rank < len(m.layers); rank++ {
			others.Go(func() {
				// Without the buffers they refuse their batches, as rank 0 does. Their other failures reach it as timeouts.
				none, _ := batch.Input.Slice(0, 0, 0)
				logits, _ := batch.Logits.Slice(0, 0, 0)
				ids, _ := batch.ReplayIDs.Slice(0, 0, 0)
				weights, _ := batch.ReplayWeights.Slice(0, 0, 0)
				_ = m.layers[rank].Forward(context.Background(), m.streams[rank],
					experts.Batch{Input: none, Output: none, Logits: logits, ReplayIDs: ids, ReplayWeights: weights})
			})
		}
	})
	return m.layers[0].Forward(ctx, s, batch)
}

func (m *team) Close() (err error) {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	for _, c := range slices.Backward(m.owned) {
		err = errors.Join(err, c.Close())
	}
	return err
}

// onEachSubject takes the most tokens that the test gives a layer.
func onEachSubject(t *testing.T, tokens int, test func(*testing.T, conformance.Subject)) {
	widest := parallel.Bound{Tokens: tokens, Pieces: 2}
	three, queued := func() []parallel.Transport { return connect(3) }, func() []parallel.Transport { return []parallel.Transport{loopback{}} }
	for _, c := range []struct {
		name       string
		onGPU      bool
		transports func() []parallel.Transport
		bound      parallel.Bound
	}{
		{"cpu/unbounded", false, three, parallel.Bound{}}, {"cpu/bounded", false, three, widest},
		{"cuda/unbounded", true, three, parallel.Bound{}}, {"cuda/bounded", true, three, widest}, {"cuda/queued", true, queued, widest},
	} {
		t.Run(c.name, func(t *testing.T) {
			subject := conformance.Subject{
				Open: func() (*experts.Device, error) { return cpu.Open(cpu.Options{}) },
				Load: func(dev *experts.Device, spec experts.Spec) (conformance.Layer, error) {
					return loadTeam(dev, spec, c.transports(), c.bound)
				},
			}
			if c.onGPU {
				meter := gputest.NewMeter(t)
				subject.Held, subject.Open = meter.Held, func() (*experts.Device, error) { return cuda.Open(cuda.Options{Driver: meter}) }
			}
			test(t, subject)
		})
	}
}

func TestRanksHoldTheProperties(t *testing.T) { onEachSubject(t, 300, conformance.Properties) }

func TestRanksHoldUpUnderASoak(t *testing.T) { onEachSubject(t, 70, conformance.Soak) }
