package offload

import (
	"context"
	"fmt"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/budget"
	"github.com/moe/moe/internal/mapped"
	"github.com/moe/moe/internal/paging"
	"github.com/moe/moe/internal/sequence"
)

// image is a copy, in pinned memory, of a frame that holds an expert.
type image struct {
	memory experts.Buffer
	layout paging.Layout
}

// pinBudget is the host memory that is left for pinned copies.
type pinBudget struct {
	bytes   int
	guessed bool // the caller named no amount, so less will do if the system refuses this much
}

// newPinBudget takes Options.Pinned.
func newPinBudget(bytes int) *pinBudget {
	if bytes != 0 {
		return &pinBudget{bytes: bytes}
	}
	return &pinBudget{bytes: availableHostBytes() / 2, guessed: true}
}

// availableHostBytes is a variable for tests.
var availableHostBytes = budget.Available

// pin makes pinned copies of the experts of one size, by way of one of its frames, as far as the budget goes.
// Experts that are the very same in several layers share a copy.
func (c *Cache) pin(run *sequence.Call, p *sizeClass, tenants []tenant, left *pinBudget) {
	var distinct []*expert
	firsts := map[identity]*expert{}
	for _, t := range tenants {
		if key := identityOf(t.weights); firsts[key] == nil {
			firsts[key], distinct = t.expert, append(distinct, t.expert)
		}
	}
	block := c.pinRows(run, min(len(distinct), left.bytes/p.bytes), p.bytes, left)
	c.read(distinct[:block.Dim(0)], 0)
	for row, e := range distinct[:block.Dim(0)] {
		made, through := &image{memory: run.Slice(block, 0, row, row+1)}, p.idle[0].memory
		queue(run, func(q experts.Queue) (err error) {
			if made.layout, err = c.storeIn(context.Background(), q, e, through); err != nil {
				return err
			}
			return q.Copy(made.memory, through)
		})
		e.image = made
	}
	c.endReading(run)
	for _, t := range tenants {
		t.image = firsts[identityOf(t.weights)].image
	}
}

// pinRows returns pinned memory with a row for each of so many experts, or fewer, or no buffer.
func (c *Cache) pinRows(run *sequence.Call, rows, bytes int, left *pinBudget) (block experts.Buffer) {
	queue(run, func(experts.Queue) error {
		for ; rows > 0; rows /= 2 {
			switch _, pinned, err := c.backend.Pin(rows * bytes); {
			case err == nil:
				c.owned, left.bytes = append(c.owned, pinned.Free), left.bytes-rows*bytes
				block, err = experts.NewBuffer(pinned, experts.I32, rows, bytes/4)
				return err
			case !left.guessed:
				return fmt.Errorf("%w (Options.Pinned can lower that)", err)
			}
			left.bytes = rows / 2 * bytes
		}
		return nil
	})
	return block
}

// identity is equal for experts that are views of the same memory.
type identity [3]struct {
	views [3]view
	bias  *float32
	block [2]int
}

type view struct {
	start                      any // the first byte; or for weights that are converted on first use, their memory
	typ                        experts.Type
	offset, rows, cols, stride int
}

func identityOf(e experts.Expert) (key identity) {
	for i, m := range [...]experts.Matrix{e.Gate, e.Up, e.Down} {
		for j, b := range [...]experts.Buffer{m.Weights, m.Scales, m.Offsets} {
			memory, offset := b.Memory()
			if _, derived := memory.(mapped.Derived); derived {
				key[i].views[j] = view{memory, b.Type(), offset, b.Dim(0), b.Dim(1), b.Stride(0)}
			} else if data, _ := b.Bytes(); len(data) > 0 { // absent buffers have none
				key[i].views[j] = view{&data[0], b.Type(), 0, b.Dim(0), b.Dim(1), b.Stride(0)}
			}
		}
		if key[i].block = m.Block; len(m.Bias) > 0 {
			key[i].bias = &m.Bias[0]
		}
	}
	return key
}
