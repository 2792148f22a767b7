package offload

import (
	"cmp"
	"context"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/compose"
	"github.com/moe/moe/internal/disk"
	"github.com/moe/moe/internal/sequence"
)

// streamedLayer is a layer on a host device whose experts come from the store, as a [moe.Form].
type streamedLayer struct {
	*Cache
	around compose.Form
}

func (l *streamedLayer) load(plan experts.Plan, members []*disk.Expert) (err error) {
	l.around, err = compose.Around(l.device, plan, l.hostTemporaries, func(subset experts.Plan) (compose.Form, error) {
		return l.loadStreamed(l.device, subset, members)
	})
	return err
}

// hostTemporaries returns memory for the routing and the steps of the current call.
func (c *Cache) hostTemporaries(bytes int) (_ experts.Memory, err error) {
	if !c.hostSteps.holds(bytes) {
		if err := c.hostSteps.free(); err != nil {
			return nil, err
		}
		c.hostSteps.memory, err = c.device.Backend().Alloc(grown(bytes))
	}
	return c.hostSteps.memory, err
}

// Forward implements [moe.Form].
func (l *streamedLayer) Forward(ctx context.Context, s *experts.Stream, batch experts.Batch) error {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	return l.around.Forward(ctx, s, batch)
}

// Close implements [moe.Form].
func (l *streamedLayer) Close() error {
	if l.around == nil { // it failed to load
		return nil
	}
	return l.around.Close()
}

// read starts to read the streamed experts of a list that have no pinned copy, for a batch of so many tokens.
// weightsOf must then be asked for them in that order, and endReading be called.
func (c *Cache) read(list []*expert, tokens int) {
	var uses []disk.Use
	for _, e := range list {
		if e.onDisk != nil && e.image == nil {
			uses = append(uses, disk.Use{Expert: e.onDisk, Slots: c.uses[1+e.id]})
		}
	}
	if uses != nil {
		c.reading = c.store.Begin(uses, tokens)
	}
}

// weightsOf returns the weights from which an expert is uploaded. Those of a streamed one are valid until the next call.
func (c *Cache) weightsOf(ctx context.Context, e *expert) (experts.Expert, error) {
	if e.onDisk == nil {
		return e.weights, nil
	}
	weights, err := c.reading.Take(ctx, 1)
	if err != nil {
		return experts.Expert{}, err
	}
	return weights[0], nil
}

// endReading ends what read began, even after a failure.
func (c *Cache) endReading(run *sequence.Call) {
	if c.reading != nil {
		run.Err, c.reading = cmp.Or(run.Err, c.reading.End()), nil
	}
}
