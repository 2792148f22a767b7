package cuda

import "github.com/moe/moe/experts"

// normedType returns the type of the input after its norm: BF16 if everything that reads it would round it to that.
func (c *layerCall) normedType() experts.Type {
	if c.layer.identity {
		return experts.F32
	}
	for i := range c.layer.segments {
		segment := &c.layer.segments[i]
		for _, w := range [...]*projection{segment.first(), segment.up()} {
			if c.rule.path(w.format) == plainPath || w.format.operand() != experts.BF16 {
				return experts.F32
			}
		}
	}
	return experts.BF16
}

func (c *layerCall) scalesLogits() bool {
	return c.layer.routerNorm.present() && c.route.computesLogits()
}

// addNorms makes room for the results of a layer's norms.
func (c *layerCall) addNorms(s *sizes, tokens int) {
	if c.layer.inputNorm.present() {
		s[regionNormed] = tokens * int(c.input.outer)
	}
	if c.scalesLogits() {
		s[regionLogitScale] = 4 * tokens
	}
}

// scheduleNorms writes the normed input, and each token's factor on its logits. One launch does both if the two norms
// take the same mean square.
func (c *layerCall) scheduleNorms(s *schedule, p part, normed view) {
	f, b, scales := c.layer, c.batch, s.scratch[regionLogitScale]
	apply := func(n norm, in, out view, scales pointer) {
		s.normalize(&normParams{
			out: out, in: in.from(p), weights: view{data: n.weights, typ: int32(experts.F32), aligned: 1}, scales: scales,
			tokens: int32(p.tokens), slots: 1, width: int32(f.hidden), epsilon: n.epsilon, weightsFirst: oneIf(n.weightsFirst),
		})
	}
	together := c.scalesLogits() && f.inputNorm.epsilon == f.routerNorm.epsilon &&
		!f.inputNorm.weightsFirst && !f.routerNorm.weightsFirst && b.routerInput == b.input
	if together {
		apply(f.inputNorm, b.input, normed, scales)
		return
	}
	if f.inputNorm.present() {
		apply(f.inputNorm, b.input, normed, 0)
	}
	if c.scalesLogits() {
		apply(f.routerNorm, b.routerInput, view{}, scales)
	}
}

// scheduleExpertNorms norms the rows of the slots where they lie, with a launch for each group that has a norm.
func (c *layerCall) scheduleExpertNorms(s *schedule, args *layerPart) {
	for _, n := range c.layer.expertNorms {
		p := normParams{
			out: args.sum.rows, in: args.sum.rows, owned: args.selection.slots,
			weights: view{data: n.weights, outer: n.pitch, typ: int32(experts.F32), aligned: oneIf(n.pitch%16 == 0)},
			tokens:  args.sum.tokens, slots: args.sum.slots, width: args.sum.width, epsilon: n.epsilon, weightsFirst: oneIf(n.weightsFirst),
		}
		p.owned.lo, p.owned.hi = int32(n.lo), int32(n.hi)
		s.normalize(&p)
	}
}
