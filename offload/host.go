package offload

import (
	"errors"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/mask"
)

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
