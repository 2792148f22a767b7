package mock

import (
	"context"
	"errors"
	"slices"

	"github.com/moe/moe"
	"github.com/moe/moe/experts"
	"github.com/moe/moe/experts/reference"
	"github.com/moe/moe/internal/paging"
)

// FixedBytes is the same for every layer.
func (b *Backend) FixedBytes(experts.Spec) int { return 1024 }

// ExpertBytes counts only the weights. Biases and scales stay where they are.
func (b *Backend) ExpertBytes(e experts.Expert) (slot, room int) {
	for _, w := range weightsOf(&e) {
		slot += w.Type().Bytes(w.Len())
	}
	return (slot + 3) / 4 * 4, 0
}

func weightsOf(e *experts.Expert) [3]*experts.Buffer {
	return [...]*experts.Buffer{&e.Gate.Weights, &e.Up.Weights, &e.Down.Weights}
}

// within returns an expert like e whose weights are the given bytes.
func within(e experts.Expert, slot []byte) (_ experts.Expert, err error) {
	for _, w := range weightsOf(&e) {
		n := w.Type().Bytes(w.Len())
		if *w, err = experts.WrapBytes(w.Type(), slot[:n], w.Shape()...); err != nil {
			break
		}
		slot = slot[n:]
	}
	return e, err
}

// Store implements [paging.Backend].
func (b *Backend) Store(q experts.Queue, e experts.Expert, slot, _ experts.Buffer) (paging.Layout, error) {
	to, err := slot.Bytes()
	if err := errors.Join(err, b.fail()); err != nil {
		return nil, err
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

// layer has an expert for each id, in notes and as published. Each is zeros until it is pointed to a slot.
type layer struct {
	backend          *Backend
	spec             experts.Spec
	notes, published []experts.Expert
}

// Hollow implements [paging.Backend].
func (b *Backend) Hollow(spec experts.Spec) (paging.Layer, error) {
	if err := b.fail(); err != nil {
		return nil, err
	}
	l := &layer{backend: b, spec: spec}
	for _, bank := range spec.Banks {
		for _, e := range bank.Experts {
			size, _ := b.ExpertBytes(e)
			zeros, err := within(e, make([]byte, size))
			if err != nil {
				return nil, err
			}
			l.notes = append(l.notes, zeros)
		}
		l.notes = append(l.notes, make([]experts.Expert, bank.Identity)...)
	}
	l.published = slices.Clone(l.notes)
	return l, nil
}

func (l *layer) Point(id int, layout paging.Layout, slot experts.Buffer) error {
	data, err := slot.Bytes()
	if err != nil {
		return err
	}
	l.backend.mutex.Lock()
	defer l.backend.mutex.Unlock()
	l.notes[id], err = within(layout.(experts.Expert), data)
	return err
}

func (l *layer) Publish(q experts.Queue) error {
	return q.(*queue).add(l.backend.EagerCopies, func() error { copy(l.published, l.notes); return nil })
}

func (l *layer) Forward(ctx context.Context, q experts.Queue, batch experts.Batch, shared bool) error {
	return q.(*queue).add(false, func() error {
		spec, rest := l.spec, l.published
		if spec.Banks = slices.Clone(spec.Banks); !shared {
			spec.Shared, spec.SharedGate = nil, nil
		}
		for i, bank := range spec.Banks {
			spec.Banks[i].Experts, rest = rest[:len(bank.Experts)], rest[bank.Len():]
		}
		dev := reference.Open()
		now, err := moe.New(dev, spec)
		if err != nil {
			return err
		}
		stream, err := dev.NewStream()
		return errors.Join(err, now.Forward(context.WithoutCancel(ctx), stream, batch), dev.Close())
	})
}

func (l *layer) Close() error {
	l.backend.mutex.Lock()
	defer l.backend.mutex.Unlock()
	l.backend.finish()
	return nil
}
