package offload

import (
	"errors"
	"slices"
	"time"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/mask"
)

// besideCPU starts the device on whatever it holds before the slots are known, and leaves the rest to the CPU.
// Absent experts that deserve it are uploaded, one batch of a layer at a time. The call waits for only as many of those
// as arrive before the CPU could have computed them.
func (p *pass) besideCPU() {
	if len(p.arriving) > 0 {
		p.queue(func(experts.Queue) error {
			reached, err := p.arrived.Reached()
			if reached {
				p.settle()
			}
			return err
		})
	}
	p.compute((*expert).present)
	if p.tally(); p.Err != nil || len(p.misses) == 0 {
		return
	}
	if len(p.arriving) > 0 {
		p.computeAbsent()
		return
	}
	use := p.demand.use()
	for _, e := range slices.Backward(p.misses) {
		if e.deserves(use) {
			p.admit(e)
		}
	}
	if n := p.pace.split(p.arriving, p.misses); n > 0 {
		p.computeArriving(n)
	}
	p.computeAbsent()
	p.upload()
}

// computeArriving uploads the first so many of the admitted experts, and has the device compute them.
func (p *pass) computeArriving(n int) {
	admitted := slices.Clone(p.arriving)
	p.arriving = p.arriving[:n]
	p.upload()
	p.awaitUploads()
	if start(p.batch.Input) == start(p.sum) { // the first part has overwritten it
		p.batch.Input = p.pinned(&p.x, experts.F32, p.tokens, p.hidden)
	}
	p.computeOnly(admitted[:n])
	p.arriving = append(p.arriving, admitted[n:]...)
}

func start(b experts.Buffer) uintptr {
	block, offset := b.Memory()
	return block.Address() + uintptr(offset)
}

// computeAbsent has the CPU compute the experts that are still absent, and adds its result.
func (p *pass) computeAbsent() {
	absent := slices.DeleteFunc(slices.Clone(p.misses), (*expert).present)
	if len(absent) == 0 {
		return
	}
	part, output := p.hostPart(func(e *expert) bool { return !e.present() })
	p.Do(func() error {
		defer func(began time.Time) { p.pace.computed(absent, time.Since(began)) }(time.Now())
		return p.onCPU(part)
	})
	p.add(p.sum, output, true)
}

// hostPart returns the batch in which the CPU computes the chosen experts, and its output as the device sees it.
func (p *pass) hostPart(chosen func(*expert) bool) (part experts.Batch, output experts.Buffer) {
	if output = p.pinned(&p.y, experts.F32, p.tokens, p.hidden); p.Err != nil {
		return part, output
	}
	p.hostIDs = append(p.hostIDs[:0], p.ids.int32s()[:p.tokens*p.slots]...)
	for i, id := range p.hostIDs {
		if id != mask.Skip && p.members[id] != nil && chosen(p.members[id]) {
			p.stats.CPUSlots++
		} else {
			p.hostIDs[i] = mask.Skip
		}
	}
	var errs [4]error
	part.Input, errs[0] = p.x.onHost(experts.F32, p.tokens, p.hidden)
	part.Output, errs[1] = p.y.onHost(experts.F32, p.tokens, p.hidden)
	part.ReplayWeights, errs[2] = p.weights.onHost(experts.F32, p.tokens, p.slots)
	part.ReplayIDs, errs[3] = experts.Wrap(p.hostIDs, p.tokens, p.slots)
	p.Err = errors.Join(errs[:]...)
	return part, output
}

// onCPU computes a batch of hostPart. It may run beside the rest of the pass.
func (p *pass) onCPU(part experts.Batch) error {
	err := p.cpu.Forward(p.ctx, p.hostStream, part)
	_, deferred := p.hostStream.Sync()
	return errors.Join(err, deferred)
}
