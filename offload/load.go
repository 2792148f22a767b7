package offload

import (
	"cmp"
	"container/heap"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/moe/moe"
	"github.com/moe/moe/experts"
	"github.com/moe/moe/experts/cpu"
	"github.com/moe/moe/internal/disk"
	"github.com/moe/moe/internal/paging"
	"github.com/moe/moe/internal/sequence"
)

func (c *Cache) load(specs []experts.Spec, options Options) (err error) {
	switch {
	case c.device == nil:
		return errors.New("no device was given")
	case options.Memory < 0:
		return fmt.Errorf("the budget is %d bytes", options.Memory)
	case options.CPU != nil && !options.CPU.OnHost():
		return fmt.Errorf("Options.CPU is %v, which does not compute in host memory", options.CPU)
	}
	c.owned = append(c.owned, c.free)
	plans, err := lower(specs)
	if err != nil {
		return err
	}
	a := &allotment{layers: make([][]*expert, len(specs))}
	if c.backend, err = pagingOf(c.device); err == nil {
		a, err = c.allot(plans, options)
	} else if options.Memory == 0 && options.Place == nil {
		err = nil
	}
	if err != nil {
		return err
	}
	if slices.ContainsFunc(a.layers, func(members []*expert) bool { return !whole(members) }) {
		if err := c.open(a, options.CPU); err != nil {
			return err
		}
	}
	streamed, pinned, err := c.divideHost(plans, options)
	if err != nil {
		return err
	}
	var paged []*pagedLayer
	for i, spec := range specs {
		count := 0
		for _, g := range plans[i].Routed() {
			count += len(g.Experts)
		}
		count -= plans[i].FixedSlots
		c.experts += count
		var loaded *moe.Layer
		switch {
		case !whole(a.layers[i]):
			l := &pagedLayer{Cache: c, index: i, members: a.layers[i], streamed: streamed[i]}
			paged = append(paged, l)
			loaded, err = c.adopt(spec, l, l.load(plans[i]))
		case streamed[i] == nil:
			c.room += count
			loaded, err = moe.New(c.device, spec)
		case c.device.OnHost() && c.backend == nil:
			c.room += int(float64(count) * c.hostShare)
			l := &streamedLayer{Cache: c}
			loaded, err = c.adopt(spec, l, l.load(plans[i], streamed[i]))
		default: // the device holds the whole layer, which must not pass through host memory all at once
			c.room += count
			if spec, err = disk.Transient(spec); err == nil {
				loaded, err = moe.New(c.device, spec)
			}
		}
		if err != nil {
			return within(i, len(specs), err)
		}
		if c.layers = append(c.layers, loaded); options.Loaded != nil {
			options.Loaded(i)
		}
	}
	if paged == nil {
		return nil
	}
	return c.fill(a.classes, paged, pinned)
}

// adopt returns the layer of a form, or closes the form if that or its loading fails.
func (c *Cache) adopt(spec experts.Spec, form moe.Form, err error) (loaded *moe.Layer, _ error) {
	if err == nil {
		loaded, err = moe.Adopt(c.device, spec, form)
	}
	if err != nil {
		return nil, errors.Join(err, form.Close())
	}
	return loaded, nil
}

func lower(specs []experts.Spec) (plans []experts.Plan, err error) {
	plans = make([]experts.Plan, len(specs))
	for i, spec := range specs {
		if plans[i], err = spec.Lower(); err != nil {
			return nil, within(i, len(specs), err)
		}
	}
	return plans, nil
}

// within names the layer of an error, if there are several.
func within(layer, layers int, err error) error {
	if layers == 1 {
		return err
	}
	return fmt.Errorf("layer %d: %w", layer, err)
}

func (c *Cache) allot(plans []experts.Plan, options Options) (*allotment, error) {
	a, err := newAllotment(c.device, c.backend, plans, options.Place)
	if err != nil {
		return nil, err
	}
	if options.Memory == 0 {
		free, err := c.backend.FreeBytes()
		if err != nil {
			return nil, err
		}
		options.Memory = free - int(min(int64(free/10), 4<<30))
	}
	return a, a.divide(options.Memory)
}

// open makes what the offloaded layers share.
func (c *Cache) open(a *allotment, host *experts.Device) (err error) {
	if host == nil {
		if host, err = cpu.Open(cpu.Options{}); err != nil {
			return err
		}
		c.owned = append(c.owned, host.Close)
	}
	if c.hostStream, err = host.NewStream(); err != nil {
		return err
	}
	c.owned = append(c.owned, c.hostStream.Close)
	if c.uploads, err = c.device.NewStream(); err != nil {
		return err
	}
	c.owned = append(c.owned, c.uploads.Close)
	if c.staging, err = c.device.Alloc(experts.I32, a.staging/4); err != nil {
		return err
	}
	c.owned = append(c.owned, c.staging.Free)
	if err := c.uploads.Do(func(q experts.Queue) (err error) {
		c.pace.busRate, err = c.backend.UploadRate(q)
		return err
	}); err != nil {
		return err
	}
	c.demand.clocks = make([]float64, len(a.layers))
	fences := []*paging.Fence{&c.routed, &c.done}
	for i := range c.waves {
		fences = append(fences, &c.waves[i].done)
	}
	return c.newFences(fences...)
}

func (c *Cache) newFences(fences ...*paging.Fence) error {
	return c.uploads.Do(func(experts.Queue) (err error) {
		for _, f := range fences {
			if *f, err = c.backend.NewFence(); err != nil {
				return err
			}
			c.owned = append(c.owned, (*f).Close)
		}
		return nil
	})
}

// tenant is an expert with its layer.
type tenant struct {
	*expert
	layer *pagedLayer
}

// fill makes the frames and the pinned copies. Both go to the lowest ids of every layer first.
func (c *Cache) fill(classes []*sizeClass, layers []*pagedLayer, pinned *pinBudget) error {
	var all []tenant
	for _, l := range layers {
		for _, e := range l.members {
			if e != nil && e.place != OnCPU {
				all, c.demand.all = append(all, tenant{e, l}), append(c.demand.all, e)
			}
		}
	}
	slices.SortStableFunc(all, func(a, b tenant) int { return cmp.Compare(a.id, b.id) })
	run := &sequence.Call{Stream: c.uploads}
	for _, p := range classes {
		placed := func(place Place) []tenant {
			return slices.DeleteFunc(slices.Clone(all), func(t tenant) bool { return t.class != p || t.place != place })
		}
		fixed, cached := placed(OnGPU), placed(Cached)
		block := run.Buffer(func() (experts.Buffer, error) { return c.device.Alloc(experts.I32, p.size+len(fixed), p.bytes/4) })
		c.owned, c.room = append(c.owned, block.Free), c.room+p.size+len(fixed)
		for i := range p.size {
			heap.Push(&p.idle, &frame{memory: run.Slice(block, 0, i, i+1)})
		}
		for i, t := range fixed {
			t.frame = &frame{memory: run.Slice(block, 0, p.size+i, p.size+i+1), holder: t.expert, index: -1}
		}
		c.pin(run, p, cached, pinned)
		for _, t := range cached[:p.size] {
			t.claim()
		}
		c.sendAll(run, slices.Concat(fixed, cached[:p.size]))
	}
	for _, l := range layers {
		if l.gpu != nil {
			queue(run, l.gpu.Publish)
		}
	}
	if c.store != nil {
		c.loadingReads = c.store.Stats()
	}
	_, err := c.uploads.Sync()
	return errors.Join(run.Err, err)
}

// sendAll uploads experts to the frames that they hold, and lets go of those.
func (c *Cache) sendAll(run *sequence.Call, tenants []tenant) {
	var list []*expert
	for _, t := range tenants {
		list = append(list, t.expert)
	}
	c.read(list, 0)
	for _, t := range tenants {
		queue(run, func(q experts.Queue) error { return t.layer.send(context.Background(), q, t.expert) })
		t.release()
	}
	c.endReading(run)
}

// queue runs an operation of the back end as a step.
func queue(run *sequence.Call, operation func(experts.Queue) error) {
	run.Do(func() error { return run.Stream.Do(operation) })
}
