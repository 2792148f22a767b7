package models

import (
	"cmp"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/router"
)

// spec reads one layer.
func (r *rule) spec() experts.Spec {
	b := r.block
	b.described, b.hidden = true, r.size("hidden", maxSize)
	spec := experts.Spec{Activation: r.activation("activation"), WeightInput: r.flag("experts.weight_input"), RouterInput: r.flag("router.own_input")}
	count, identity := r.size("experts.count", router.MaxExperts), r.integer("experts.identity", 0, router.MaxExperts)
	inner := b.hidden // what a routed expert takes and gives
	if size := r.integer("latent.size", 0, maxSize); size > 0 {
		inner = size
		spec.Latent = &experts.Latent{In: r.projection("latent.down", size, b.hidden), Out: r.projection("latent.up", b.hidden, size)}
	}
	weighted := 0
	if r.flag("shared.weighted") {
		weighted = r.size("shared.count", router.MaxTopK)
	}
	route, sharedRows := r.router(count+identity, weighted)
	spec.Banks = []experts.Bank{{Name: "experts", Experts: r.experts(count, identity, inner)}}
	if identity > 0 {
		spec.Banks = append(spec.Banks, experts.Bank{Name: "identity", Identity: identity})
	}
	// A GGUF file may hold these as the scales of a quantized down projection, which has then applied them.
	if owner, name := r.name("router.expert_scales", ""); r.architecture == "" || !b.used[owner.scope.prefix+name] {
		route.ExpertScales = r.floats("router.expert_scales", route.Experts)
	}
	if weighted > 0 {
		owner, l := r.sharedLayout()
		l.count, l.width = weighted, r.size("shared.width", maxSize)
		spec.WeightedShared = &experts.WeightedShared{Experts: owner.bank(l), RouterWeights: sharedRows}
	} else {
		r.shared(&spec, &route)
	}
	if own := r.activation("shared_activation"); own != spec.Activation && (spec.Shared != nil || weighted > 0) {
		spec.SharedActivation = &own
	}
	spec.Routers = []router.Router{route}
	r.norms(&spec, count, inner)
	for _, prefix := range r.fields.Get("unused") {
		owner, name := b.at(prefix)
		owner.ignore(name)
	}
	r.checkUnread()
	return spec
}

// experts reads the routed experts. Those of LongCat may be stored with spare entries for its identity experts.
func (r *rule) experts(count, identity, size int) []experts.Expert {
	defer r.reading("experts")()
	b, l := r.layout("experts", size)
	l.count, l.spare, l.width, l.flat = count, identity, r.integer("experts.width", 1, maxSize), r.flag("experts.flat")
	l.orientation = map[string]orientation{"true": inputMajor, "either": eitherMajor}[r.word("experts.input_major")]
	list := b.bank(l)
	// A bias of the whole block equals the same bias on each expert, as long as a token's weights sum to 1.
	if bias := r.floats("experts.output_bias", size); bias != nil {
		normalised := r.flag("router.normalize") || r.flag("router.choose_first") && r.word("router.score") == "softmax"
		if !normalised || r.number("router.scale") != 1 || l.biased || identity > 0 || r.fields.Set("router.expert_scales") {
			r.Unsupportedf("experts.output_bias needs weights that sum to 1, and experts that have no other bias")
		}
		for id := range list {
			list[id].Down.Bias = bias
		}
	}
	return list
}

// layout returns the fields that the sections "experts" and "shared" have in common, and the block that holds the module.
func (r *rule) layout(section string, size int) (*Block, layout) {
	b, prefix := r.module(section + ".module")
	l := layout{
		prefix: prefix, size: size, ungated: !r.flag("experts.gated"),
		interleaved: r.flag(section + ".interleaved"), biased: r.flag(section + ".bias"), mlx: section == "experts",
	}
	for _, term := range r.fields.Get(section + ".projections") {
		var names projections
		words := strings.Fields(term)
		copy(names[len(names)-len(words):], words)
		l.names = append(l.names, names)
	}
	for _, term := range r.fields.Get(section + ".fused") {
		if words := strings.Fields(term); len(words) == 2 {
			l.fused = append(l.fused, [2]string(words))
		}
	}
	return b, l
}

func (r *rule) sharedLayout() (*Block, layout) {
	b, l := r.layout("shared", r.block.hidden)
	if r.flag("shared.input_major") {
		l.orientation = inputMajor
	}
	return b, l
}

// shared adds the shared expert. A count or a width that has no value is left to the tensors.
func (r *rule) shared(spec *experts.Spec, route *router.Router) {
	if !r.fields.Set("shared.module") {
		return
	}
	defer r.reading("shared")()
	b, l := r.sharedLayout()
	count, source, counted := scalar[int](r, "shared.count")
	count = r.within(source, count, 0, router.MaxExperts)
	width, source, sized := scalar[int](r, "shared.width")
	width = r.within(source, width, 0, maxSize)
	// With a part of a GGUF absent, finding no tensors proves nothing, so they are demanded.
	present := b.showsExpert(l) || len(b.store.gaps) > 0
	switch empty := counted && count == 0 || sized && width == 0; {
	case empty && present && r.architecture == "":
		b.single(l) // transformers saves empty tensors
	case empty, !present && (!counted || r.flag("shared.optional")):
	default:
		if l.width = count * width; !counted || !sized {
			l.width = b.widthOf(l)
		}
		spec.Shared = new(b.single(l))
	}
	switch owner, gate := r.name("shared.gate", ""); {
	case spec.Shared == nil && gate != "":
		owner.ignore(gate)
	case spec.Shared == nil:
	case r.flag("shared.average") && gate != "":
		r.Unsupportedf("shared.average and shared.gate do not go together")
	case r.flag("shared.average"): // sigmoid(0) halves the shared expert
		spec.SharedGate, route.Scale = make([]float32, r.block.hidden), cmp.Or(route.Scale, 1)/2
	default:
		spec.SharedGate = r.floats("shared.gate", r.block.hidden)
	}
}

// projection reads one of the latent projections.
func (r *rule) projection(path string, rows, cols int) experts.Matrix {
	defer r.reading(path)()
	b, prefix := r.module(path)
	m := b.Matrix(prefix+"weight", rows, cols)
	if r.flag("latent.bias") {
		m.Bias = b.Floats(prefix+"bias", rows)
	}
	return m
}

// functions gives the meaning of transformers' names for activations.
var functions = map[string]experts.Activation{
	"silu": {}, "swish": {}, "quick_gelu": {Alpha: 1.702},
	"gelu": {Function: experts.GELU}, "gelu_python": {Function: experts.GELU},
	"gelu_pytorch_tanh": {Function: experts.GELUTanh}, "gelu_python_tanh": {Function: experts.GELUTanh},
	"gelu_new": {Function: experts.GELUTanh}, "gelu_fast": {Function: experts.GELUTanh}, "gelu_accurate": {Function: experts.GELUTanh},
	"relu": {Function: experts.ReLU}, "relu2": {Function: experts.ReLU2}, "sigmoid": {Function: experts.Sigmoid},
}

// Activation returns the function that a key such as "hidden_act" names, or SiLU if the key is absent.
func (c *Config) Activation(key string) experts.Activation {
	a, known := functions[Setting(c, key, "silu")]
	if !known {
		c.Unsupportedf("%s is %s, and only %s are supported", key, c.show(key), strings.Join(slices.Sorted(maps.Keys(functions)), ", "))
	}
	return a
}

// namesOf returns all the names of a function.
func namesOf(function string) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(functions)), func(name string) bool { return functions[name] != functions[function] })
}

// activation reads "activation", or "shared_activation", which takes the fields that it lacks from the former.
func (r *rule) activation(section string) experts.Activation {
	path := func(field string) string {
		if r.fields[section+"."+field] == nil {
			return "activation." + field
		}
		return section + "." + field
	}
	a := functions[r.word(path("function"))]
	if source, _ := r.value(path("function")); a.Function == experts.Sigmoid && r.flag("experts.gated") {
		r.Unsupportedf("%s is \"sigmoid\", which only experts without a gate can have", source)
	}
	a.Alpha = cmp.Or(r.positive(path("alpha")), a.Alpha)
	a.Limit, a.Offset = r.positive(path("limit")), r.number(path("offset"))
	a.LimitAfter = a.Limit > 0 && r.flag(path("limit_after"))
	a.GateCap, a.UpCap = r.positive(path("gate_cap")), r.positive(path("up_cap"))
	return a
}

// norms adds the norms inside the layer. There are count routed experts, which take and give rows of inner values.
func (r *rule) norms(spec *experts.Spec, count, inner int) {
	hidden, shape := r.block.hidden, []int{inner}
	if b, name := r.name("expert_norm.weight", ""); name != "" && len(squeeze(b.Shape(name))) > 1 {
		shape = []int{count, inner}
	}
	spec.RouterNorm, spec.InputNorm = r.norm("router_norm", hidden), r.norm("input_norm", inner)
	spec.ExpertNorm, spec.OutputNorm = r.norm("expert_norm", shape...), r.norm("output_norm", hidden)
	if own := r.norm("shared_norm", hidden); spec.Shared != nil || spec.WeightedShared != nil {
		spec.SharedNorm = own
	}
}

func (r *rule) norm(section string, shape ...int) *experts.Norm {
	weights := slices.Clone(r.floats(section+".weight", shape...))
	if weights == nil {
		return nil
	}
	var offset, factor float32 = 0, 1
	if r.flag(section + ".centered") {
		offset = 1
	}
	if r.flag(section + ".unit_length") {
		factor = float32(1 / math.Sqrt(float64(shape[len(shape)-1])))
	}
	for i := range weights {
		weights[i] = (weights[i] + offset) * factor
	}
	return &experts.Norm{Weights: weights, Epsilon: r.positive(section + ".epsilon"), WeightsFirst: r.flag(section + ".weight_first")}
}
