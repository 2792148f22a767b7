package offload

import (
	"context"
	"errors"

	"github.com/moe/moe"
	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/paging"
	"github.com/moe/moe/internal/steps"
)

// layer is an offloaded layer. The device and the host each have all its ids, and a mask gives each its share.
type layer struct {
	*Cache
	index        int
	hidden, topK int
	members      []*expert // by id; nil for an identity expert
	alwaysCPU    bool      // some expert is never uploaded
	precise      bool      // some expert has float32 weights

	routers *experts.Routers
	gpu     paging.Layer
	cpu     *moe.Layer

	arriving []*expert
	arrived  paging.Fence // behind their uploads
}

// Forward implements [moe.Form].
func (l *layer) Forward(ctx context.Context, s *experts.Stream, batch experts.Batch) error {
	switch {
	case s == nil:
		return errors.New("forward: no stream was given")
	case s.Device() != l.device:
		return errors.New("layer: loaded on another device than the stream's")
	}
	slots, err := steps.Slots(&batch, l.hidden, l.topK)
	if err != nil {
		return err
	}
	l.mutex.Lock()
	defer l.mutex.Unlock()
	p := &pass{Call: steps.Call{Stream: s}, layer: l, ctx: ctx, batch: batch, tokens: batch.Input.Dim(0), slots: slots}
	if err := s.Do(p.begin); err != nil {
		return err
	}
	p.run()
	p.end()
	return p.Finish()
}

// send queues the upload of an expert to its slot.
func (l *layer) send(q experts.Queue, e *expert) (err error) {
	var layout paging.Layout
	if e.image != nil {
		layout, err = e.image.layout, q.Copy(e.slot.memory, e.image.memory)
	} else {
		layout, err = l.backend.Store(q, e.weights, e.slot.memory, l.staging)
	}
	if err != nil {
		return err
	}
	return l.gpu.Point(int(e.id), layout, e.slot.memory)
}

// settle takes the uploads under way as complete.
func (l *layer) settle() {
	for _, e := range l.arriving {
		e.arriving = false
	}
	l.arriving = l.arriving[:0]
}

// Close implements [moe.Form]. The layer's experts stay in their slots until others need them.
func (l *layer) Close() error {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	err := l.uploads.Do(func(q experts.Queue) error { return errors.Join(l.done.Wait(), l.arrived.Set(q), l.arrived.Wait()) })
	if errors.Is(err, experts.ErrClosed) {
		err = nil // the device has ended its work
	}
	err = errors.Join(err, l.routers.Close(), l.cpu.Close())
	if l.gpu != nil {
		err = errors.Join(err, l.gpu.Close())
	}
	return err
}
