package webgpu

import (
	"cmp"
	"io"
	"math"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/router"
)

// routers is the routers of a layer, as rule.wgsl reads them.
type routers struct {
	rules, weights experts.Buffer
	pools, ids     int
	widest, keys   int // the most experts of one pool, and the most experts and groups
	topK           int
}

// loadedRouters is what LoadRouters returns.
type loadedRouters struct {
	blocks
	routers
}

func (b *backend) LoadRouters(given []router.Router) (io.Closer, error) {
	loaded := &loadedRouters{}
	return loaded, b.load(&loaded.blocks, func(q *queue) { loaded.routers = q.loadRouters(&loaded.blocks, given) })
}

func (q *queue) loadRouters(owned *blocks, given []router.Router) routers {
	loaded := routers{pools: len(given), topK: given[0].TopK}
	var rules, biases []int32
	var weights []float32
	for _, r := range given {
		for _, word := range []int{
			loaded.ids, r.Experts, int(r.Score), int(r.Normalize), r.Groups.Count, r.Groups.Keep, r.Groups.Top, min(r.MinSlots, r.TopK),
			floatWord(r.Epsilon), floatWord(cmp.Or(r.Scale, 1)), floatWord(r.MinShare),
		} {
			rules = append(rules, int32(word))
		}
		biases = append(biases, biasPairs(r)...)
		hidden := r.Hidden()
		for row := 0; row < len(r.Weights); row += hidden {
			weights = append(append(weights, r.Weights[row:][:hidden]...), make([]float32, inputColumns(hidden)-hidden)...)
		}
		loaded.ids += r.Experts
		loaded.widest, loaded.keys = max(loaded.widest, r.Experts), max(loaded.keys, r.Experts+r.Groups.Count)
	}
	loaded.rules = constant(q, owned, "the routing rules", append(rules, biases...))
	loaded.weights = constant(q, owned, "the routers' weights", weights)
	return loaded
}

// biasPairs returns the bits of each expert's logit bias and correction bias. NaN, which is never chosen, bans one.
func biasPairs(r router.Router) []int32 {
	pairs := make([]int32, 2*r.Experts)
	for i, bias := range [][]float32{r.LogitBias, r.CorrectionBias} {
		for e, v := range bias {
			pairs[2*e+i] = int32(floatWord(v))
		}
	}
	for _, e := range r.Banned {
		pairs[2*e+1] = int32(floatWord(float32(math.NaN())))
	}
	return pairs
}
