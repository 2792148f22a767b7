package offload

import (
	"fmt"
	"slices"

	"github.com/dustin/go-humanize"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/paging"
)

// allotment divides a budget among the experts of all the layers.
type allotment struct {
	layers      [][]*expert // by id; nil for identity experts and weighted shared ones
	classes     []*sizeClass
	staging     int // bytes
	least, most int // bytes with none of the cached experts, and with all
}

func newAllotment(dev *experts.Device, backend paging.Backend, plans []experts.Plan, place func(layer, id int) Place) (*allotment, error) {
	a := &allotment{}
	for i, plan := range plans {
		a.least += backend.FixedBytes(plan) + stepBytes(backend, plan)
		members := make([]*expert, plan.IDs)
		for _, g := range plan.Routed() {
			pages := pageable(g) && dev.Fuses(plan.Subset(g))
			for n, weights := range g.Experts {
				id := int(g.IDs.Lo) + n
				bytes, staging := backend.ExpertBytes(weights)
				if id >= plan.IDs-plan.FixedSlots { // every token needs a weighted shared expert
					a.least += bytes + extraBytes(weights)
					continue
				}
				e := &expert{id: int32(id), weights: weights, class: a.classOf(bytes), pages: pages}
				if members[id] = e; place != nil {
					e.place = place(i, id)
				}
				if e.place < Cached || e.place > OnCPU {
					return nil, fmt.Errorf("expert %d of layer %d has the place %d, want Cached, OnGPU or OnCPU", id, i, e.place)
				}
				a.count(e, staging)
			}
		}
		a.layers = append(a.layers, members)
	}
	a.least += a.staging
	a.most += a.least
	return a, nil
}

// count adds an expert to the totals.
func (a *allotment) count(e *expert, staging int) {
	if e.place == OnCPU {
		return
	}
	a.staging = max(a.staging, staging)
	bytes := e.class.bytes + extraBytes(e.weights)
	if e.place == OnGPU {
		a.least += bytes
	} else if a.most += bytes; e.pages {
		e.class.candidates++
	}
}

// extraBytes returns the size of an expert's low-rank updates and orders of inputs, which no slot of the cache holds.
func extraBytes(e experts.Expert) (bytes int) {
	for _, m := range [...]experts.Matrix{e.Gate, e.Up, e.Down} {
		if bytes += 4 * len(m.Columns); m.LowRank != nil {
			bytes += 4 * (m.LowRank.A.Len() + m.LowRank.B.Len())
		}
	}
	return bytes
}

// stepBytes returns what the device holds of a plan beside its routers and the matrices of its experts.
func stepBytes(backend paging.Backend, plan experts.Plan) (bytes int) {
	norms := []*experts.Norm{plan.RouterNorm}
	for _, g := range plan.Groups {
		norms = append(norms, g.Norm)
	}
	for _, step := range slices.Concat(plan.Before, plan.After, plan.Final) {
		if norms = append(norms, step.Norm); step.Norm == nil {
			twice := experts.Expert{Up: step.Projection, Down: step.Projection}
			frame, _ := backend.ExpertBytes(twice)
			bytes += (frame + extraBytes(twice)) / 2
		}
	}
	for _, norm := range norms {
		if norm != nil {
			bytes += 4 * len(norm.Weights)
		}
	}
	if shared := plan.Shared(); shared != nil {
		bytes += extraBytes(shared.Experts[0])
	}
	return bytes
}

func (a *allotment) classOf(bytes int) *sizeClass {
	i := slices.IndexFunc(a.classes, func(class *sizeClass) bool { return class.bytes == bytes })
	if i < 0 {
		i, a.classes = len(a.classes), append(a.classes, &sizeClass{bytes: bytes})
	}
	return a.classes[i]
}

// divide gives each size of expert frames for about the same share of its experts. If all fit, they stay on the device.
func (a *allotment) divide(budget int) error {
	if budget < a.least {
		return fmt.Errorf("the budget is %s of GPU memory, and the routers, shared experts and experts placed on the GPU need %s (%d bytes)",
			humanize.IBytes(uint64(budget)), humanize.IBytes(uint64(a.least)), a.least)
	}
	left, short := budget-a.least, budget < a.most
	for _, members := range a.layers {
		split := short || slices.ContainsFunc(members, onCPU)
		for _, e := range members {
			switch {
			case e == nil || e.place != Cached:
			case split && !e.pages:
				e.place = OnCPU
			case !short:
				e.place = OnGPU
			}
		}
	}
	for short {
		var poorest *sizeClass
		for _, next := range a.classes {
			if next.bytes <= left && next.size < next.candidates && (poorest == nil || next.size*poorest.candidates < poorest.size*next.candidates) {
				poorest = next
			}
		}
		if poorest == nil {
			break
		}
		poorest.size++
		left -= poorest.bytes
	}
	for _, e := range slices.Concat(a.layers...) {
		if e != nil && e.place == Cached && e.class.size == 0 {
			e.place = OnCPU
		}
	}
	return nil
}

func onCPU(e *expert) bool { return e != nil && e.place == OnCPU }

// whole reports whether all the experts of a layer stay on the device.
func whole(members []*expert) bool {
	return !slices.ContainsFunc(members, func(e *expert) bool { return e != nil && e.place != OnGPU })
}
