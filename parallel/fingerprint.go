package parallel

import (
	"encoding/binary"
	"fmt"
	"hash/crc32"

	"github.com/moe/moe/experts"
)

// identify returns the fingerprint by which ranks know that they run the same layer. It covers what every rank holds.
// That is the same for all the layers of a model that brings its own logits, so those are told apart by their order.
func (g *Group) identify(spec experts.Spec, p Placement) int32 {
	data := fmt.Appendln(nil, spec.Hidden, p, spec.Activation, spec.WeightInput, spec.Shared != nil, spec.SharedGate)
	for _, r := range spec.Routers {
		data, _ = binary.Append(data, binary.LittleEndian, r.Weights) // it takes any []float32
		r.Weights = nil
		data = fmt.Appendln(data, r)
	}
	sum := crc32.ChecksumIEEE(data)
	g.mutex.Lock()
	defer g.mutex.Unlock()
	g.loaded[sum]++
	return int32(sum + g.loaded[sum])
}
