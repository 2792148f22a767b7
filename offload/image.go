package offload

import (
	"fmt"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/paging"
	"github.com/moe/moe/internal/steps"
)

// image is a copy, in pinned memory, of a slot that holds an expert.
type image struct {
	memory experts.Buffer
	layout paging.Layout
}

// pin makes pinned copies of a pool's experts, by way of one of its slots, and returns the bytes that they take.
// Experts that are the very same in several layers share a copy.
func (c *Cache) pin(run *steps.Call, p *pool, tenants []tenant, limit int) int {
	images, originals := map[identity]*image{}, []*expert(nil)
	for _, t := range tenants {
		key := identityOf(t.weights)
		if images[key] == nil && len(images) < limit/p.bytes {
			images[key], originals = &image{}, append(originals, t.expert)
		}
		t.image = images[key]
	}
	if len(images) == 0 {
		return 0
	}
	var block experts.Buffer
	queue(run, func(experts.Queue) error {
		_, pinned, err := c.backend.Pin(len(images) * p.bytes)
		if err != nil {
			return fmt.Errorf("%w (Options.Pinned can lower that)", err)
		}
		c.owned = append(c.owned, pinned.Free)
		block, err = experts.NewBuffer(pinned, experts.I32, len(images), p.bytes/4)
		return err
	})
	through := p.idle[0].memory
	for i, e := range originals {
		e.image.memory = run.Slice(block, 0, i, i+1)
		queue(run, func(q experts.Queue) (err error) {
			if e.image.layout, err = c.backend.Store(q, e.weights, through, c.staging); err != nil {
				return err
			}
			return q.Copy(e.image.memory, through)
		})
	}
	return len(images) * p.bytes
}

// identity is equal for experts that are views of the same memory.
type identity [3]struct {
	views [3]view
	bias  *float32
	block [2]int
}

type view struct {
	start              *byte
	typ                experts.Type
	rows, cols, stride int
}

func identityOf(e experts.Expert) (key identity) {
	for i, m := range [...]experts.Matrix{e.Gate, e.Up, e.Down} {
		for j, b := range [...]experts.Buffer{m.Weights, m.Scales, m.Offsets} {
			if data, _ := b.Bytes(); len(data) > 0 { // absent buffers have none
				key[i].views[j] = view{&data[0], b.Type(), b.Dim(0), b.Dim(1), b.Stride(0)}
			}
		}
		if key[i].block = m.Block; len(m.Bias) > 0 {
			key[i].bias = &m.Bias[0]
		}
	}
	return key
}
