package offload

import (
	"errors"
	"fmt"
	"slices"

	"github.com/dustin/go-humanize"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/paging"
)

// plan divides a budget among the experts of all the layers.
type plan struct {
	layers      [][]*expert // by id; nil for an identity expert
	pools       []*pool
	staging     int // bytes
	least, most int // with none of the cached experts, and with all
}

func newPlan(backend paging.Backend, specs []experts.Spec, place func(layer, id int) Place) (*plan, error) {
	p, cached := &plan{}, 0
	for i, spec := range specs {
		if err := spec.Validate(); err != nil {
			return nil, fmt.Errorf("layer %d: %w", i, err)
		}
		p.least += backend.FixedBytes(spec)
		var all []*expert
		for _, bank := range spec.Banks {
			for _, weights := range bank.Experts {
				bytes, staging := backend.ExpertBytes(weights)
				e := &expert{id: int32(len(all)), weights: weights, pool: p.poolOf(bytes)}
				if place != nil {
					e.place = place(i, len(all))
				}
				switch e.place {
				case Cached:
					e.pool.candidates++
					cached += bytes
				case OnGPU:
					p.least += bytes
				case OnCPU:
					staging = 0
				default:
					return nil, fmt.Errorf("expert %d of layer %d has the place %d, want Cached, OnGPU or OnCPU", e.id, i, e.place)
				}
				all, p.staging = append(all, e), max(p.staging, staging)
			}
			all = append(all, make([]*expert, bank.Identity)...)
		}
		p.layers = append(p.layers, all)
	}
	p.least += p.staging
	p.most = p.least + cached
	return p, nil
}

func (p *plan) poolOf(bytes int) *pool {
	i := slices.IndexFunc(p.pools, func(pool *pool) bool { return pool.bytes == bytes })
	if i < 0 {
		i, p.pools = len(p.pools), append(p.pools, &pool{bytes: bytes})
	}
	return p.pools[i]
}

// divide gives each size of expert about the same share of slots. If all fit, they stay on the device.
func (p *plan) divide(budget int) error {
	if budget < p.least {
		return fmt.Errorf("the budget is %s of GPU memory, and the routers, shared experts and experts placed on the GPU need %s (%d bytes)",
			humanize.IBytes(uint64(budget)), humanize.IBytes(uint64(p.least)), p.least)
	}
	if budget >= p.most {
		for _, e := range slices.Concat(p.layers...) {
			if e != nil && e.place == Cached {
				e.place = OnGPU
			}
		}
		return nil
	}
	for left := budget - p.least; ; {
		var poorest *pool
		for _, next := range p.pools {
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
	for _, e := range slices.Concat(p.layers...) {
		if e != nil && e.place == Cached && e.pool.size == 0 {
			e.place = OnCPU
		}
	}
	return nil
}

// whole reports whether all the experts of a layer stay on the device.
func whole(layer []*expert) bool {
	return !slices.ContainsFunc(layer, func(e *expert) bool { return e != nil && e.place != OnGPU })
}

// offloadable refuses a layer that cannot be split between the device and the host.
func offloadable(spec experts.Spec) error {
	if spec.BatchInvariant {
		return fmt.Errorf("offloading a layer that is BatchInvariant: %w", errors.ErrUnsupported)
	}
	var all []experts.Expert
	if spec.Shared != nil {
		all = append(all, *spec.Shared)
	}
	for _, bank := range spec.Banks {
		all = append(all, bank.Experts...)
	}
	for _, e := range all {
		if !e.Gate.Weights.OnHost() || !e.Up.Weights.OnHost() || !e.Down.Weights.OnHost() {
			return fmt.Errorf("offloading a layer whose weights are not in host memory: %w", errors.ErrUnsupported)
		}
	}
	return nil
}
