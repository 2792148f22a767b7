package cuda

import (
	"context"
	"errors"
	"slices"
	"unsafe"

	"github.com/moe/moe/cuda/driver"
	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/paging"
)

var _ paging.Backend = (*backend)(nil)

const matrixBytes = int(unsafe.Sizeof(matrix{}))

func (b *backend) Capturing(q experts.Queue) (bool, error) { return b.gpu.Capturing(q.(*queue).stream) }

// FixedBytes allows for routers whose weights need all three BF16 terms, each of which is kept in two layouts.
func (b *backend) FixedBytes(plan experts.Plan) int {
	f, _ := outlineLayer(plan)
	routerBytes := func(rows int) int {
		return 3 * 2 * roundUp(rows, logitsRowPadding) * experts.BF16.Bytes(roundUp(plan.Hidden, logitsStep))
	}
	total := routerBytes(plan.IDs) + 16*plan.IDs + projectionCount*f.experts*matrixBytes
	total += (len(plan.Routers)+1)*int(unsafe.Sizeof(pool{})) + f.bankCount*int(unsafe.Sizeof(bank{}))
	for _, r := range plan.Routers {
		total += len(bytesOf(r.TokenExperts))
	}
	for p := range f.projections() {
		total += len(p.format.codebook())
	}
	if shared := plan.Shared(); shared != nil {
		slot, _ := b.ExpertBytes(shared.Experts[0])
		total += slot
	}
	if f.routing.sharedGated {
		total += routerBytes(f.routing.rows) // the hollow form has the gate as a row of a router
	}
	return total
}

// layout is the projections of a stored expert, with addresses that count from the start of its slot.
type layout [projectionCount]struct {
	matrix
	format       format
	used, biased bool
}

func layoutOf(e experts.Expert) (l layout, bytes int) {
	for i, m := range matricesOf(e) {
		if i == gateProjection && !e.HasGate() {
			continue
		}
		f := formatOf([]experts.Matrix{m})
		l[i].matrix, l[i].format, l[i].used, l[i].biased = entryOf(m, f, pointer(bytes)), f, true, len(m.Bias) > 0
		bytes += storedBytes(m.Weights, f)
		l[i].bias = pointer(bytes)
		bytes += roundUp(4*len(m.Bias), alignment)
	}
	return l, bytes
}

func (b *backend) ExpertBytes(e experts.Expert) (slot, room int) {
	for _, m := range matricesOf(e) {
		if m.Weights.Type().Quantized() {
			room = max(room, roundUp(unpackedBytes(m), alignment))
		}
	}
	_, slot = layoutOf(e)
	return slot, room
}

func (b *backend) Store(q experts.Queue, e experts.Expert, slot, room experts.Buffer) (paging.Layout, error) {
	l := &loader{issuer: b.issuer(q.(*queue).stream)}
	stored := l.store(e, addressOf(slot), addressOf(room))
	return stored, l.err
}

func (l *loader) store(e experts.Expert, slot, room pointer) *layout {
	stored, _ := layoutOf(e)
	for i, m := range matricesOf(e) {
		if p := &stored[i]; p.used {
			p.data += slot
			l.copyMatrix(&p.matrix, m, p.format, room)
			p.data -= slot
			l.put(slot+p.bias, bytesOf(m.Bias))
		}
	}
	return &stored
}

// hollowLayer is a fused layer whose tables of matrices can be rewritten, so that its experts can move.
type hollowLayer struct {
	*fusedLayer
	routed  fusedLayer // the same without the shared expert
	backend *backend
	numbers []int   // for each id, the number of its expert
	tables  pointer // gate's, up's and down's, one after the other, each with an entry for every expert
	// entries is what the tables are to hold. It lies in mirror, which is pinned host memory.
	entries []matrix
	mirror  experts.Memory
}

func (b *backend) Hollow(plan experts.Plan) (paging.Layer, error) {
	f, all := outlineLayer(plan)
	h := &hollowLayer{fusedLayer: f, backend: b, numbers: make([]int, plan.IDs)}
	for _, bank := range banksOf(plan) {
		for id := bank.lo; id < bank.hi; id++ {
			h.numbers[id] = int(bank.first + id - bank.lo)
		}
	}
	host, mirror, err := b.Pin(projectionCount * max(f.experts, 1) * matrixBytes)
	if err != nil {
		return nil, err
	}
	h.mirror, h.entries = mirror, unsafe.Slice((*matrix)(unsafe.Pointer(&host[0])), len(host)/matrixBytes)
	f.blocks, err = b.load(func(l *loader) {
		l.layer(f, plan)
		h.tables = l.alloc(&l.blocks, len(host))
		for p, span := range f.projections() {
			first := span.projection*f.experts + span.lo
			l.prepare(p)
			p.table = h.tables + pointer(first*matrixBytes)
			for i, m := range span.matrices(all) {
				h.entries[first+i] = entryOf(m, p.format, 0)
			}
		}
		if f.shared {
			h.loadShared(l, all[f.experts-1])
		}
		l.put(h.tables, host)
	})
	if err != nil {
		return nil, errors.Join(err, mirror.Free())
	}
	h.routed = *f
	h.routed.shared, h.routed.routing.sharedGated = false, false
	if last := len(f.segments) - 1; f.shared && f.segments[last].lo == f.experts-1 {
		h.routed.segments = slices.Clip(f.segments[:last])
	}
	return h, nil
}

// loadShared gives the shared expert a slot that it never leaves.
func (h *hollowLayer) loadShared(l *loader, e experts.Expert) {
	bytes, room := h.backend.ExpertBytes(e)
	slot := l.alloc(&l.blocks, bytes)
	if stored := l.store(e, slot, l.alloc(&l.temporary, room)); l.err == nil {
		l.err = h.point(h.experts-1, stored, slot)
	}
}

func (h *hollowLayer) Point(id int, stored paging.Layout, slot experts.Buffer) error {
	return h.point(h.numbers[id], stored.(*layout), addressOf(slot))
}

func (h *hollowLayer) point(number int, stored *layout, slot pointer) error {
	for i, p := range stored {
		if !p.used {
			continue
		}
		if p.data, p.bias = p.data+slot, p.bias+slot; !p.biased {
			p.bias = 0
		}
		if err := h.backend.mapTensor(&p.matrix, p.format); err != nil {
			return err
		}
		h.entries[i*h.experts+number] = p.matrix
	}
	return nil
}

// Publish copies all the entries, in one call. Kernels that are running read only entries that the copy leaves as
// they were. The copy may also catch the entry of a later Point half written, but no kernel reads that entry before
// the next Publish has copied it again.
func (h *hollowLayer) Publish(q experts.Queue) error {
	return h.backend.gpu.CopyAsync(q.(*queue).stream, h.tables, pointer(h.mirror.Address()), driver.Rows{Count: 1, Bytes: h.mirror.Size()})
}

func (h *hollowLayer) Forward(ctx context.Context, q experts.Queue, batch experts.Batch, shared bool) error {
	if shared {
		return h.backend.Forward(ctx, q, h.fusedLayer, batch)
	}
	return h.backend.Forward(ctx, q, &h.routed, batch)
}

// Close frees the blocks first, since that waits for the copies that read the mirror.
func (h *hollowLayer) Close() error { return errors.Join(h.blocks.Close(), h.mirror.Free()) }
