package offload

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/compose"
	"github.com/moe/moe/internal/disk"
	"github.com/moe/moe/internal/paging"
	"github.com/moe/moe/internal/sequence"
)

// pagedLayer is an offloaded layer, as a [moe.Form]. The device and the host each have a subset of its plan with all
// the ids, and in each call a mask gives each side its share.
type pagedLayer struct {
	*Cache
	index     int
	signature experts.Signature
	hidden    int            // of the rows that its experts take
	members   []*expert      // by id; nil for identity experts and weighted shared ones
	streamed  []*disk.Expert // by id; nil if no expert is streamed from disk
	alwaysCPU bool           // some expert is never uploaded
	precise   bool           // some expert has float32 weights

	// A plan with steps or without routers has around, which finds the slots and runs the steps. Any other has routers, and so spares a small batch three launches.
	around  compose.Form
	routers *experts.Routers
	current *pagedCall // the call that around is in

	gpu    paging.Layer // the groups that the device fuses; nil if there is none
	others compose.Form // the other groups that stay on the device; nil if gpu has all those
	cpu    compose.Form // the banks with weights

	arriving []*expert    // the experts whose uploads may not be complete
	arrived  paging.Fence // reached when they are
}

func (l *pagedLayer) load(plan experts.Plan) (err error) {
	if plan.BatchInvariant {
		return fmt.Errorf("offloading a layer that is BatchInvariant: %w", errors.ErrUnsupported)
	}
	if err := errors.Join(l.device.Require(plan.Features()...), l.newFences(&l.arrived)); err != nil {
		return err
	}
	l.signature, l.widest = plan.Signature(), max(l.widest, plan.IDs)
	for id, onDisk := range l.streamed {
		if onDisk != nil {
			l.members[id].onDisk = onDisk
		}
	}
	l.alwaysCPU = slices.ContainsFunc(l.members, onCPU)
	l.precise = slices.ContainsFunc(l.members, func(e *expert) bool { return e != nil && e.weights.Down.Weights.Type() == experts.F32 })
	if plan.HasSteps() || len(plan.Routers) == 0 {
		l.around, err = compose.Around(l.device, plan, l.temporaries, func(subset experts.Plan) (compose.Form, error) {
			return pagedExperts{l}, l.loadExperts(subset)
		})
	} else if l.routers, err = l.device.LoadRouters(plan.Routers...); err == nil {
		err = l.loadExperts(plan.Subset(plan.Groups...))
	}
	return err
}

// loadExperts loads a plan without routers, all but the weights of its banks on the device.
func (l *pagedLayer) loadExperts(plan experts.Plan) (err error) {
	l.hidden = plan.Hidden
	var fused, others, banks []experts.Group
	for _, g := range plan.Groups {
		bank := !g.Always && l.members[g.IDs.Lo] != nil
		if bank {
			banks = append(banks, g)
		}
		if (bank || g.Always) && !inHostMemory(g) {
			return fmt.Errorf("offloading a layer whose weights are not in host memory: %w", errors.ErrUnsupported)
		}
		switch joins := pageable(g) && l.device.Fuses(plan.Subset(append(slices.Clip(fused), g)...)); {
		case joins && (bank || g.Always || len(g.Experts) == 0):
			fused = append(fused, g)
		case !bank:
			others = append(others, g)
		case slices.ContainsFunc(l.members[g.IDs.Lo:g.IDs.Hi], func(e *expert) bool { return e.place != OnCPU }):
			return fmt.Errorf("keeping only some experts of %q on the device, which cannot move them: %w", g.Name, errors.ErrUnsupported)
		}
	}
	if fused != nil {
		err = l.uploads.Do(func(experts.Queue) (err error) {
			l.gpu, err = l.backend.Hollow(plan.Subset(fused...))
			return err
		})
	}
	if err == nil && (others != nil || fused == nil) { // with no groups at all, it starts the sum at zero
		l.others, err = compose.Load(l.device, plan.Subset(others...))
	}
	switch host := l.hostStream.Device(); {
	case err != nil:
	case l.streamed != nil:
		l.cpu, err = l.loadStreamed(host, plan.Subset(banks...), l.streamed)
	default:
		l.cpu, err = compose.Load(host, plan.Subset(banks...))
	}
	return err
}

// pageable reports whether a group's experts consist of nothing but what a slot of the cache holds.
func pageable(g experts.Group) bool {
	return g.Norm == nil && !slices.ContainsFunc(g.Experts, func(e experts.Expert) bool { return extraBytes(e) > 0 })
}

func inHostMemory(g experts.Group) bool {
	all := g.Projections()
	return !slices.ContainsFunc(slices.Concat(all[:]...), func(m experts.Matrix) bool { return !m.Weights.OnHost() })
}

// Forward implements [moe.Form].
func (l *pagedLayer) Forward(ctx context.Context, s *experts.Stream, batch experts.Batch) error {
	switch {
	case s == nil:
		return errors.New("forward: no stream was given")
	case s.Device() != l.device:
		return errors.New("layer: loaded on another device than the stream's")
	}
	slots, err := l.signature.Check(l.device, &batch)
	if err != nil {
		return err
	}
	l.mutex.Lock()
	defer l.mutex.Unlock()
	c := &pagedCall{Call: sequence.Call{Stream: s}, pagedLayer: l, ctx: ctx}
	if err := s.Do(c.begin); err != nil {
		return err
	}
	if l.around == nil {
		c.run(batch, slots)
	} else {
		l.current = c
		c.Do(func() error { return l.around.Forward(ctx, s, batch) })
		l.current = nil
	}
	c.end()
	return c.Finish()
}

// temporaries returns memory for the routing and the steps of the current call.
func (l *pagedLayer) temporaries(bytes int) (experts.Memory, error) {
	memory, _ := l.current.onDevice(&l.gpuSteps, experts.I32, 1, (bytes+3)/4).Memory()
	return memory, l.current.Err
}

// pagedExperts is the form that around calls, with the routed tokens. The layer closes what it uses.
type pagedExperts struct{ layer *pagedLayer }

func (e pagedExperts) Forward(_ context.Context, _ *experts.Stream, batch experts.Batch) error {
	e.layer.current.run(batch, batch.ReplayIDs.Dim(1))
	return e.layer.current.Err
}

func (pagedExperts) Close() error { return nil }

// send queues the upload of an expert to its frame.
func (l *pagedLayer) send(ctx context.Context, q experts.Queue, e *expert) (err error) {
	var layout paging.Layout
	if e.image != nil {
		layout, err = e.image.layout, q.Copy(e.frame.memory, e.image.memory)
	} else {
		layout, err = l.storeIn(ctx, q, e, e.frame.memory)
	}
	if err != nil {
		return err
	}
	return l.gpu.Point(int(e.id), layout, e.frame.memory)
}

// storeIn lays out an expert from its weights in a frame.
func (c *Cache) storeIn(ctx context.Context, q experts.Queue, e *expert, frame experts.Buffer) (paging.Layout, error) {
	weights, err := c.weightsOf(ctx, e)
	if err != nil {
		return nil, err
	}
	return c.backend.Store(q, weights, frame, c.staging)
}

// settle takes the uploads under way as complete.
func (l *pagedLayer) settle() {
	for _, e := range l.arriving {
		e.arriving = false
	}
	l.arriving = l.arriving[:0]
}

// Close implements [moe.Form]. The layer's experts stay in their frames until others need them.
func (l *pagedLayer) Close() error {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	err := l.uploads.Do(func(q experts.Queue) error {
		if l.arrived == nil { // it failed to load
			return nil
		}
		return errors.Join(l.done.Wait(), l.arrived.Set(q), l.arrived.Wait())
	})
	if errors.Is(err, experts.ErrClosed) {
		err = nil // the device has ended its work
	}
	for _, part := range []io.Closer{l.around, l.routers, l.gpu, l.others, l.cpu} {
		if part != nil {
			err = errors.Join(err, part.Close())
		}
	}
	return err
}
