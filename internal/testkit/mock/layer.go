package mock

import (
	"context"
	"errors"
	"io"
	"slices"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/experts/cpu"
	"github.com/moe/moe/internal/compose"
	"github.com/moe/moe/internal/paging"
)

// FixedBytes is the same for every layer.
func (b *Backend) FixedBytes(experts.Plan) int { return 1024 }

// ExpertBytes counts only the weights. Biases and scales are part of the layout.
func (b *Backend) ExpertBytes(e experts.Expert) (frame, room int) {
	for _, w := range weightsOf(&e) {
		frame += w.Type().Bytes(w.Len())
	}
	return (frame + 3) / 4 * 4, 0
}

func weightsOf(e *experts.Expert) []*experts.Buffer {
	return slices.DeleteFunc([]*experts.Buffer{&e.Gate.Weights, &e.Up.Weights, &e.Down.Weights}, (*experts.Buffer).IsZero)
}

// within returns an expert like e whose weights are the given bytes.
func within(e experts.Expert, frame []byte) (_ experts.Expert, err error) {
	for _, w := range weightsOf(&e) {
		n := w.Type().Bytes(w.Len())
		if *w, err = experts.WrapBytes(w.Type(), frame[:n], w.Shape()...); err != nil {
			break
		}
		frame = frame[n:]
	}
	return e, err
}

// Store implements [paging.Backend].
func (b *Backend) Store(q experts.Queue, e experts.Expert, frame, _ experts.Buffer) (paging.Layout, error) {
	to, err := frame.Bytes()
	if err := errors.Join(err, b.fail()); err != nil {
		return nil, err
	}
	for _, b := range []*experts.Buffer{&e.Gate.Scales, &e.Gate.Offsets, &e.Up.Scales, &e.Up.Offsets, &e.Down.Scales, &e.Down.Offsets} {
		if b.IsZero() {
			continue
		}
		values, err := b.Float32s() // the caller may reuse their memory
		if err == nil {
			*b, err = experts.Wrap(values, b.Shape()...)
		}
		if err != nil {
			return nil, err
		}
	}
	return e, q.(*queue).add(true, func() error {
		for _, w := range weightsOf(&e) {
			from, err := w.Bytes()
			if err != nil {
				return err
			}
			for row := range w.Dim(0) {
				to = to[copy(to, from[w.Type().Bytes(row*w.Stride(0)):][:w.Type().Bytes(w.Dim(1))]):]
			}
		}
		return nil
	})
}

// Runs implements [experts.Extended].
func (b *Backend) Runs(experts.Feature) bool { return true }

// Fuses implements [experts.Fuser]. The mock fuses less than a GPU does, so that tests meet groups that cannot be fused together.
func (b *Backend) Fuses(f experts.Feature) bool {
	return !slices.Contains([]experts.Feature{experts.Norms, experts.InputNorms, experts.Latents, experts.Permutes, experts.ExpertNorms, experts.LowRanks, experts.SlotLengths, experts.MixedActivations}, f)
}

// fused is a plan that is run on the CPU when its turn comes.
type fused struct {
	backend *Backend
	plan    experts.Plan
}

// Fuse implements [experts.Fuser].
func (b *Backend) Fuse(plan experts.Plan) (io.Closer, error) { return &fused{b, plan}, b.fail() }

// Forward implements [experts.Fuser].
func (b *Backend) Forward(ctx context.Context, q experts.Queue, loaded io.Closer, batch experts.Batch) error {
	return q.(*queue).add(false, func() error { return q.(*queue).run(ctx, loaded.(*fused).plan, batch) })
}

// run computes a batch at once. As a hollow layer may, it applies a Table even if the plan has no routers.
func (q *queue) run(ctx context.Context, plan experts.Plan, batch experts.Batch) error {
	dev, err := cpu.Open(cpu.Options{Threads: 1}) // more would spend most of a test waiting for work
	if err != nil {
		return err
	}
	stream, err := dev.NewStream()
	if err == nil && len(plan.Routers) == 0 && !batch.Table.IsZero() {
		ids := batch.ReplayIDs
		if batch.ReplayIDs, err = dev.Alloc(experts.I32, ids.Shape()...); err == nil {
			err = stream.Mask(batch.ReplayIDs, ids, experts.Mask{Experts: plan.IDs, Table: batch.Table})
		}
		batch.Table = experts.Buffer{}
	}
	var form compose.Form
	if err == nil {
		form, err = compose.Load(dev, plan)
	}
	if err == nil {
		err = form.Forward(context.WithoutCancel(ctx), stream, batch)
		report, deferred := stream.Sync()
		q.unfilled, err = q.unfilled+report.Unfilled, errors.Join(err, deferred)
	}
	return errors.Join(err, dev.Close())
}

func (f *fused) Close() error {
	f.backend.mutex.Lock()
	defer f.backend.mutex.Unlock()
	f.backend.finish()
	return nil
}

// hollow has an expert for each id, as noted and as published. Each is zeros until it is pointed to a frame.
type hollow struct {
	fused
	notes, published []experts.Expert
}

// Hollow implements [paging.Backend].
func (b *Backend) Hollow(plan experts.Plan) (paging.Layer, error) {
	if err := b.fail(); err != nil {
		return nil, err
	}
	l := &hollow{fused: fused{b, plan}, notes: make([]experts.Expert, plan.IDs)}
	for _, g := range plan.Routed() {
		for i, e := range g.Experts {
			size, _ := b.ExpertBytes(e)
			zeros, err := within(e, make([]byte, size))
			if err != nil {
				return nil, err
			}
			l.notes[int(g.IDs.Lo)+i] = zeros
		}
	}
	l.published = slices.Clone(l.notes)
	return l, nil
}

func (l *hollow) Point(id int, layout paging.Layout, frame experts.Buffer) error {
	data, err := frame.Bytes()
	if err != nil {
		return err
	}
	l.backend.mutex.Lock()
	defer l.backend.mutex.Unlock()
	l.notes[id], err = within(layout.(experts.Expert), data)
	return err
}

func (l *hollow) Publish(q experts.Queue) error {
	return q.(*queue).add(l.backend.EagerCopies, func() error { copy(l.published, l.notes); return nil })
}

func (l *hollow) Forward(ctx context.Context, q experts.Queue, batch experts.Batch, shared bool) error {
	return q.(*queue).add(false, func() error {
		plan := l.plan
		if plan.Groups = slices.Clone(plan.Groups); !shared {
			plan.Groups = plan.Routed()
		}
		for i, g := range plan.Routed() {
			plan.Groups[i].Experts = l.published[g.IDs.Lo:][:len(g.Experts)]
		}
		return q.(*queue).run(ctx, plan, batch)
	})
}
