package host

import (
	"github.com/moe/moe/experts"
	"github.com/moe/moe/mask"
)

// Product is the arguments of one MulMatID after another.
type Product struct {
	slotIDs
	Input, Dst View
	InputRows  int // R
}

// Start checks the ids against a number of experts, and clears the rows of the skipped slots.
// A bad id becomes -1, and the Fault.
func (p *Product) Start(dst experts.Buffer, count int, b, ids experts.Buffer) error {
	var o opener
	*p = Product{slotIDs{IDs: o.ints(p.IDs, ids), Slots: ids.Dim(1)}, o.view(b), o.view(dst), b.Dim(1)}
	if o.err != nil {
		return o.err
	}
	p.check(0, ids.Dim(0), mask.Range{Hi: int32(count)})
	for i, id := range p.IDs {
		if id == mask.Skip {
			clear(p.Dst.row(i/p.Slots, i%p.Slots)[:dst.Type().Bytes(dst.Dim(2))])
		}
	}
	return nil
}

// Release lets go of the caller's buffers.
func (p *Product) Release() { p.Input, p.Dst = View{}, View{} }
