package cuda

import (
	"iter"
	"slices"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/router"
)

// An outline is a layer, its routing or a projection of which nothing is loaded yet. It has everything that the choice
// of launches depends on. Loading fills in its addresses, and the number of the router's terms.

// fusedLayer is a plan on the GPU. Its experts with weights are numbered over all the groups, the shared one last.
type fusedLayer struct {
	blocks
	routing routing
	// The routers' weights are stored times those of routerNorm, so that they read the token itself, which is usually
	// BF16. What is left of that norm is a factor on each token's logits.
	routerNorm, inputNorm norm
	expertNorms           []expertNorm
	segments              []segment
	banks                 pointer // maps ids to those numbers
	bankCount             int
	experts               int
	hidden                int
	width                 int // the largest
	rank                  int // the largest of any low-rank update, padded
	orderedCols           int // the most columns of a projection that is ordered
	shared                bool
	identity              bool // it has identity experts
	weightInput           bool // some group applies the slots' weights to its input
	allowsFP8             bool
	invariant             bool // every batch takes the same kernels
}

// hasExtras reports whether the layer needs launches between its products, or between them and the sum.
func (f *fusedLayer) hasExtras() bool {
	return f.rank > 0 || f.orderedCols > 0 || len(f.expertNorms) > 0
}

// expertNorm is the norm after each expert of a group.
type expertNorm struct {
	norm
	group  int   // in the plan
	lo, hi int   // the numbers of its experts
	pitch  int64 // bytes from one expert's weights to the next one's; 0 if they share them
}

// norm is an RMS norm. The zero value stands for none.
type norm struct {
	weights      pointer // or 0
	epsilon      float32
	weightsFirst bool
}

func (n norm) present() bool { return n.epsilon != 0 }

func outlineNorm(n *experts.Norm) norm {
	if n == nil {
		return norm{}
	}
	return norm{epsilon: n.Epsilon, weightsFirst: n.WeightsFirst}
}

// inputNormOf returns the only step that a fused plan can have before its experts, or nil.
func inputNormOf(plan experts.Plan) *experts.Norm {
	if len(plan.Before) == 0 {
		return nil
	}
	return plan.Before[0].Norm
}

// The projections of an expert.
const (
	gateProjection = iota
	upProjection
	downProjection
	projectionCount
)

func matricesOf(e experts.Expert) [projectionCount]experts.Matrix {
	return [...]experts.Matrix{e.Gate, e.Up, e.Down}
}

// segment is consecutive groups that have one activation, and one format for each projection. They share every launch,
// whatever their widths.
type segment struct {
	lo, hi      int // the numbers of its experts
	gated       bool
	twoOrders   bool // some expert's gate and up take their inputs in different orders
	activation  activation
	projections [projectionCount]projection // the gate is zero if there is none
}

// used returns the projections that the segment has.
func (s *segment) used() []projection { return s.projections[oneIf(!s.gated):] }

// first returns the gate, or up if there is no gate.
func (s *segment) first() *projection { return &s.used()[0] }
func (s *segment) up() *projection    { return &s.projections[upProjection] }
func (s *segment) down() *projection  { return &s.projections[downProjection] }

// activatesInProduct reports whether one kernel computes everything before down, the activation included.
// No kernel reads a gate and an up of different formats, or with different orders of inputs.
func (s *segment) activatesInProduct() bool { return s.first().format == s.up().format && !s.twoOrders }

// joins reports whether a group's segment can be merged into s.
func (s *segment) joins(next *segment) bool {
	return s.gated == next.gated && s.twoOrders == next.twoOrders && s.activation == next.activation &&
		slices.EqualFunc(s.used(), next.used(), func(a, b projection) bool { return a.format == b.format })
}

// span is the matrices of one of a segment's projections.
type span struct{ projection, lo, hi int }

// matrices picks them from the experts of the whole layer.
func (s span) matrices(all []experts.Expert) (matrices []experts.Matrix) {
	for _, e := range all[s.lo:s.hi] {
		matrices = append(matrices, matricesOf(e)[s.projection])
	}
	return matrices
}

// projections yields every projection that a segment of the layer has.
func (f *fusedLayer) projections() iter.Seq2[*projection, span] {
	return func(yield func(*projection, span) bool) {
		for n := range f.segments {
			s := &f.segments[n]
			for i := projectionCount - len(s.used()); i < projectionCount; i++ {
				if !yield(&s.projections[i], span{i, s.lo, s.hi}) {
					return
				}
			}
		}
	}
}

// outlineLayer also returns the layer's experts with weights, in the order of their numbers.
func outlineLayer(plan experts.Plan) (f *fusedLayer, all []experts.Expert) {
	f = &fusedLayer{
		routing: outlineRouting(plan.Routers, plan.IDs, sharedGateOf(plan)), bankCount: len(plan.Routed()),
		routerNorm: outlineNorm(plan.RouterNorm), inputNorm: outlineNorm(inputNormOf(plan)),
		hidden: plan.Hidden, shared: plan.Shared() != nil, allowsFP8: plan.FP8Activations, invariant: plan.BatchInvariant,
	}
	for group, g := range plan.Groups {
		if len(g.Experts) == 0 {
			f.identity = true
			continue
		}
		next := segment{lo: len(all), hi: len(all) + len(g.Experts), gated: g.Experts[0].HasGate(), activation: activationOf(g.Activation)}
		next.twoOrders = next.gated && slices.ContainsFunc(g.Experts, func(e experts.Expert) bool { return !slices.Equal(e.Gate.Columns, e.Up.Columns) })
		all = append(all, g.Experts...)
		if g.Norm != nil {
			n := expertNorm{norm: outlineNorm(g.Norm), group: group, lo: next.lo, hi: next.hi}
			if len(g.Norm.Weights) > f.hidden {
				n.pitch = 4 * int64(f.hidden)
			}
			f.expertNorms = append(f.expertNorms, n)
		}
		for i := projectionCount - len(next.used()); i < projectionCount; i++ {
			next.projections[i].format = formatOf(span{i, next.lo, next.hi}.matrices(all))
		}
		if last := len(f.segments) - 1; last >= 0 && f.segments[last].joins(&next) {
			f.segments[last].hi = next.hi
		} else {
			f.segments = append(f.segments, next)
		}
		f.width, f.weightInput = max(f.width, g.Experts[0].Width()), f.weightInput || g.WeightInput
	}
	f.experts = len(all)
	for p, span := range f.projections() {
		*p = outlineProjection(span.matrices(all), p.format)
		if f.rank = max(f.rank, p.rank); p.ordered {
			f.orderedCols = max(f.orderedCols, p.cols)
		}
	}
	f.allowsFP8 = f.allowsFP8 && f.rank == 0 && f.orderedCols == 0
	return f, all
}

func sharedGateOf(plan experts.Plan) []float32 {
	if shared := plan.Shared(); shared != nil {
		return shared.Gate
	}
	return nil
}

// banksOf returns the table by which kernels find the expert of an id.
func banksOf(plan experts.Plan) (banks []bank) {
	var first int32
	for _, g := range plan.Routed() {
		entry := bank{lo: g.IDs.Lo, hi: g.IDs.Hi, first: first, weighsOutput: oneIf(!g.WeightInput)}
		if len(g.Experts) == 0 {
			entry.first = identityWork
		}
		banks, first = append(banks, entry), first+int32(len(g.Experts))
	}
	return banks
}

// projection is a table of matrices on the GPU, one for each expert. Floating-point weights keep their
// row-major layout, so borrowed ones run on the same kernels as our own. Quantized ones are packed.
type projection struct {
	format      format
	table       pointer
	codebook    pointer
	rows, cols  int // of the largest matrix
	takesPanels bool
	ragged      bool // some matrix's columns are no multiple of 8
	ordered     bool // some matrix has its own order of inputs
	rank        int  // the largest of the low-rank updates, padded
}

func outlineProjection(matrices []experts.Matrix, f format) projection {
	p := projection{format: f, takesPanels: true}
	for _, m := range matrices {
		rows, cols := m.Weights.Dim(0), m.Weights.Dim(1)
		p.takesPanels = p.takesPanels && takesPanels(m)
		p.ordered, p.rank = p.ordered || m.Columns != nil, max(p.rank, paddedRank(m))
		p.rows, p.cols, p.ragged = max(p.rows, rows), max(p.cols, cols), p.ragged || cols%8 != 0
	}
	return p
}

// routing is a layer's routers on the GPU. Their weights are stacked into one matrix, which has a row for each of
// their ids, and a last one for the shared expert's gate if there is one.
type routing struct {
	routers, ids, topK int
	rows, hidden       int
	widest, groups     int  // the most experts, and groups of them, that any router has
	sharedGated        bool // the shared expert's gate is computed
	inRegisters        bool // every router's rule lets a warp choose without tables of the candidates
	rareRules          bool // some router has a rule that only oneLaunchAny of the two one-launch kernels knows

	pools, bias, expertScales pointer
	weights, logitBias        pointer
	interleaved               pointer // the weights again, in the order of interleave
	terms                     int     // BF16 terms of each weight
}

// outlineRouting needs the number of ids only if there are no routers.
func outlineRouting(routers []router.Router, ids int, sharedGate []float32) routing {
	r := routing{routers: len(routers), hidden: len(sharedGate), sharedGated: len(sharedGate) > 0, inRegisters: true}
	for _, from := range routers {
		r.topK, r.rows, r.hidden = from.TopK, r.rows+from.Experts, max(r.hidden, from.Hidden())
		r.widest, r.groups = max(r.widest, from.Experts), max(r.groups, from.Groups.Count)
		needsAllScores := from.Normalize == router.SparseMixer || from.TokenExperts != nil || from.LogitCap != 0
		r.rareRules = r.rareRules || needsAllScores || from.ExpertScales != nil
		r.inRegisters = r.inRegisters && from.Experts <= mostInRegisters && from.Groups.Keep >= from.Groups.Count &&
			from.Score != router.SqrtSoftplus && !needsAllScores
	}
	r.ids = max(ids, r.rows)
	r.rows += int(oneIf(r.sharedGated))
	return r
}
