package offload

import (
	"errors"
	"slices"
	"time"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/mask"
)

// besideCPU starts the device on the experts that it holds, before the host knows the ids, and leaves the absent ones to the CPU.
// It also uploads absent experts that deserve it, unless the layer's earlier uploads are still under way. The call waits
// for only as many of those as arrive before the CPU could have computed them.
func (c *pagedCall) besideCPU() {
	if len(c.arriving) > 0 {
		c.queue(func(experts.Queue) error {
			reached, err := c.arrived.Reached()
			if reached {
				c.settle()
			}
			return err
		})
	}
	c.compute((*expert).present)
	if c.tally(); c.Err != nil || len(c.misses) == 0 {
		return
	}
	if len(c.arriving) > 0 {
		c.computeAbsent()
		return
	}
	use := c.demand.use()
	for _, e := range slices.Backward(c.misses) {
		if e.deserves(use) {
			c.admit(e)
		}
	}
	if n := c.pace.split(c.arriving, c.misses); n > 0 {
		c.computeArriving(n)
	}
	c.computeAbsent()
	c.read(c.arriving, 0)
	c.upload()
	c.endReading(&c.Call)
}

// computeArriving uploads the first n of the admitted experts, and has the device compute them.
func (c *pagedCall) computeArriving(n int) {
	admitted := slices.Clone(c.arriving)
	c.arriving = c.arriving[:n]
	c.upload()
	c.awaitUploads()
	if start(c.batch.Input) == start(c.sum) { // the device's first part has overwritten the input
		c.batch.Input = c.pinned(&c.x, experts.F32, c.tokens, c.hidden)
	}
	c.computeOnly(admitted[:n])
	c.arriving = append(c.arriving, admitted[n:]...)
}

func start(b experts.Buffer) uintptr {
	block, offset := b.Memory()
	return block.Address() + uintptr(offset)
}

// computeAbsent has the CPU compute the experts that are still absent, and adds its result.
func (c *pagedCall) computeAbsent() {
	absent := slices.DeleteFunc(slices.Clone(c.misses), (*expert).present)
	if len(absent) == 0 {
		return
	}
	part, output := c.hostPart(func(e *expert) bool { return !e.present() })
	c.Do(func() error {
		defer func(began time.Time) { c.pace.computed(absent, time.Since(began)) }(time.Now())
		return c.computeOnCPU(part)
	})
	c.add(c.sum, output, true)
}

// hostPart returns the batch in which the CPU computes the chosen experts, and its output as the device sees it.
func (c *pagedCall) hostPart(chosen func(*expert) bool) (part experts.Batch, output experts.Buffer) {
	if output = c.pinned(&c.y, experts.F32, c.tokens, c.hidden); c.Err != nil {
		return part, output
	}
	c.hostIDs = append(c.hostIDs[:0], c.ids.int32s()[:c.tokens*c.slots]...)
	for i, id := range c.hostIDs {
		if id != mask.Skip && c.members[id] != nil && chosen(c.members[id]) {
			c.stats.CPUSlots++
		} else {
			c.hostIDs[i] = mask.Skip
		}
	}
	var errs [4]error
	part.Input, errs[0] = c.x.onHost(experts.F32, c.tokens, c.hidden)
	part.Output, errs[1] = c.y.onHost(experts.F32, c.tokens, c.hidden)
	part.ReplayWeights, errs[2] = c.weights.onHost(experts.F32, c.tokens, c.slots)
	part.ReplayIDs, errs[3] = experts.Wrap(c.hostIDs, c.tokens, c.slots)
	c.Err = errors.Join(errs[:]...)
	return part, output
}

// computeOnCPU computes a batch of hostPart. It may run beside the rest of the call.
func (c *pagedCall) computeOnCPU(part experts.Batch) error {
	err := c.cpu.Forward(c.ctx, c.hostStream, part)
	_, deferred := c.hostStream.Sync()
	return errors.Join(err, deferred)
}
