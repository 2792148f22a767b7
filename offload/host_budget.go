package offload

import (
	"fmt"
	"slices"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/disk"
)

// HostNeed returns the least and the most bytes of host memory that the routed experts of the layers can use: with one at a time
// in memory, and with all. It counts only weights that come from a checkpoint's files.
func HostNeed(specs []experts.Spec) (least, most int, err error) {
	plans, err := lower(specs)
	if err != nil {
		return 0, 0, err
	}
	least, most = disk.Need(flatten(findOnDisk(plans)))
	return min(least, most), most, nil
}

// findOnDisk returns the experts of each layer that can be streamed, by id. Those are the banks that come wholly from files.
// A layer without any has nil.
func findOnDisk(plans []experts.Plan) (layers [][]*disk.Expert) {
	for _, plan := range plans {
		members := make([]*disk.Expert, plan.IDs)
		for _, g := range plan.Routed() {
			if int(g.IDs.Lo) >= plan.IDs-plan.FixedSlots { // every token needs a weighted shared expert
				continue
			}
			bank := members[g.IDs.Lo:][:len(g.Experts)]
			for i, weights := range g.Experts {
				if bank[i] = disk.NewExpert(weights); bank[i] == nil {
					clear(bank)
					break
				}
			}
		}
		if !slices.ContainsFunc(members, func(e *disk.Expert) bool { return e != nil }) {
			members = nil
		}
		layers = append(layers, members)
	}
	return layers
}

func flatten(layers [][]*disk.Expert) []*disk.Expert {
	return slices.DeleteFunc(slices.Concat(layers...), func(e *disk.Expert) bool { return e == nil })
}

// divideHost decides whether the experts are streamed from disk, and opens the store if so. It returns the experts that are
// streamed, by layer and id, and what is left for pinned copies.
func (c *Cache) divideHost(plans []experts.Plan, options Options) (streamed [][]*disk.Expert, pinned *pinBudget, err error) {
	resident, pinned := make([][]*disk.Expert, len(plans)), newPinBudget(options.Pinned)
	if options.HostMemory < 0 {
		return resident, pinned, nil
	}
	streamed = findOnDisk(plans)
	all, wanted := flatten(streamed), 0
	least, most := disk.Need(all)
	if c.backend != nil {
		wanted = max(options.Pinned, 0)
	}
	bytes := options.HostMemory
	switch available := availableHostBytes(); {
	case most == 0, bytes == 0 && most <= available:
		return resident, pinned, nil
	case bytes == 0:
		bytes = max(available/2, least+wanted)
	case most+wanted <= bytes:
		pinned.bytes = min(pinned.bytes, bytes-most)
		return resident, pinned, nil
	}
	if c.store, err = disk.NewStore(all, len(plans), bytes-wanted); err != nil {
		if wanted > 0 {
			err = fmt.Errorf("beside Options.Pinned, %w", err)
		}
		return nil, nil, err
	}
	c.owned, c.hostMemory, c.hostShare = append(c.owned, c.store.Close), bytes, float64(bytes)/float64(most+wanted)
	return streamed, &pinBudget{bytes: wanted}, nil
}
