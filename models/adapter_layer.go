package models

import (
	"cmp"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/models/tensorfile"
)

// An adapter names modules as transformers had them in memory, which is often not how the checkpoint names them, and never
// how a GGUF does. So its tensors are matched to the parts of the finished layer by what their names mean.
var (
	layerNumber = regexp.MustCompile(`(\d+)\.$`)
	// blockModule and blockSibling match the start of a name inside a decoder layer that may belong to its MoE layer.
	blockModule  = regexp.MustCompile(`^(mlp|block_sparse_moe|feed_forward|ffn|moe|mixer)\.`)
	blockSibling = regexp.MustCompile(`^(shared?_[a-z]+|experts|router)\.`)
	// moduleWrapper matches what torch.compile, activation checkpointing and data parallelism put into the names of a layer that they wrap.
	moduleWrapper = regexp.MustCompile(`^((_\w+|module)\.)+`)
	// adapterPart splits a tensor's name into its module, the wrappers that PEFT nested inside it, and its part.
	adapterPart = regexp.MustCompile(`^(?:(.*?)\.)??((?:base_layer\.)*)(?:(lora_[AB])(?:\.[^.]+)?\.weight|([^.]+))$`)

	poolModule       = regexp.MustCompile(`^(text|vision)_moe\.`)
	routerModule     = regexp.MustCompile(`^(gate|router)(\.(layer|linear|classifier|wg|proj|gate))?$`)
	expertModule     = regexp.MustCompile(`^experts\.(\d+)\.([^.]+)$`)
	sharedModule     = regexp.MustCompile(`^shared?_(?:experts?|mlp|moe)\.([^.]+)$`)
	stackModule      = regexp.MustCompile(`^(?:experts\.)?(input_linear|output_linear)$|^experts\.(fc[12])$`)
	correctionBiases = []string{"e_score_correction_bias", "expert_bias"}
)

// projectionsNamed lists the matrices, of gate, up and down, whose outputs a module has one after the other.
var projectionsNamed = map[string][]int{
	"gate_proj": {0}, "w1": {0}, "up_proj": {1}, "w3": {1}, "down_proj": {2}, "w2": {2}, "output_linear": {2}, "fc2": {2},
	"gate_up_proj": {0, 1}, "input_linear": {0, 1}, "fc1": {0, 1},
}

// adaptedModule is what an adapter holds for one module or parameter: a pair of factors, or else one tensor that it saved whole.
type adaptedModule struct {
	path   string // in the model, as the adapter's config names it
	role   string // the same, relative to the MoE block
	nested int    // how many wrappers lie around this one
	a, b   tensorfile.Tensor
	part   string // of the whole tensor, such as "weight"
	whole  tensorfile.Tensor
}

func (m adaptedModule) name() string { return cmp.Or(m.a.Name, m.b.Name, m.whole.Name) }

// adaptation applies adapters to one layer. Its errors go to the block.
type adaptation struct {
	*Block
	adapter adapter
	family  Family
	spec    *experts.Spec
	updates map[*experts.Matrix][]factors
}

// adapt applies each tensor of the adapters that lies inside the block's MoE layer, or refuses it by name.
func (b *Block) adapt(spec *experts.Spec, family Family, adapters []adapter) {
	if len(adapters) == 0 {
		return
	}
	l := adaptation{Block: b, family: family, spec: spec, updates: map[*experts.Matrix][]factors{}}
	for _, l.adapter = range adapters {
		modules := l.modules()
		if len(modules) > 0 {
			b.fail(l.adapter.vet())
		}
		var stacks []adaptedModule
		for _, m := range modules {
			if b.err == nil && !l.apply(m, &stacks) {
				l.refuse(m.name())
			}
		}
		if b.err == nil {
			l.applyStacks(stacks)
		}
	}
	if b.err == nil {
		l.attach()
	}
}

func (l *adaptation) refuse(tensor string) {
	l.fail(unsupportedf("%s: the adapter's tensor %.300q is inside this layer, and cannot be applied", l.adapter.config.file, tensor))
}

// modules returns the adapter's modules in this layer, in the order of their names.
func (l *adaptation) modules() []adaptedModule {
	found := map[string]adaptedModule{}
	for _, name := range l.adapter.file.Names() {
		start, ok := l.inside(name)
		if !ok {
			continue
		}
		if wrapper := moduleWrapper.FindString(name[start:]); wrapper != "" { // PEFT cannot load such a name either
			l.fail(unsupportedf("%s: the adapter's tensor %.300q was saved from a wrapped layer: take %.100q out of the names", l.adapter.config.file, name, wrapper))
		}
		t, err := l.adapter.file.Tensor(name)
		parts := adapterPart.FindStringSubmatch(name[start:])
		if l.fail(err); parts == nil {
			l.refuse(name)
			continue
		}
		key := parts[1] + " " + parts[2] + parts[4]
		m := found[key]
		m.path = strings.TrimPrefix(strings.TrimSuffix(name[:start]+parts[1], "."), "base_model.model.")
		m.role, m.nested, m.part = parts[1], strings.Count(parts[2], "."), parts[4]
		slot := map[string]*tensorfile.Tensor{"lora_A": &m.a, "lora_B": &m.b, "": &m.whole}[parts[3]]
		if slot.Name != "" {
			l.fail(ambiguous(slot.Name, name))
		}
		*slot = t
		found[key] = m
	}
	var modules []adaptedModule
	for _, key := range slices.Sorted(maps.Keys(found)) {
		modules = append(modules, found[key])
	}
	return modules
}

// inside reports whether a tensor of the adapter belongs to this MoE layer, and where its name within the block starts.
func (l *adaptation) inside(name string) (start int, ok bool) {
	layer, own := layerName.FindStringSubmatch(name), l.site.layer.prefix
	number := layerNumber.FindStringSubmatch(own)
	if layer == nil || number == nil || layer[1] != number[1] || predictionHead.MatchString(layer[0]) != predictionHead.MatchString(own) ||
		otherModel.FindString(layer[0]) != otherModel.FindString(own) {
		return 0, false
	}
	rest := moduleWrapper.ReplaceAllString(name[len(layer[0]):], "")
	module := cmp.Or(blockModule.FindString(rest), blockSibling.FindString(rest))
	switch {
	case l.site.owns(rest):
	case module == "", len(l.site.layer.under(module).names) > 0: // the checkpoint has that module too, outside the MoE layer
		return 0, false
	case module == "mlp." && slices.Equal(l.family.Blocks, []string{"."}): // a dense MLP, beside experts that hang on the decoder layer
		return 0, false
	}
	return len(layer[0]) + len(blockModule.FindString(name[len(layer[0]):])), true
}

// apply reports whether it knows a module. It leaves the stacks of all experts, which are read together, in stacks.
func (l *adaptation) apply(m adaptedModule, stacks *[]adaptedModule) bool {
	if m.part == "" && (m.a.Name == "" || m.b.Name == "") {
		l.fail(fmt.Errorf("the adapter's tensor %q lacks the other of lora_A and lora_B", m.name()))
		return true
	}
	pool, role := l.poolOf(m.role)
	expert, shared := expertModule.FindStringSubmatch(role), sharedModule.FindStringSubmatch(role)
	switch {
	case m.part != "" && slices.Contains(correctionBiases, m.part) && pool >= 0 && (role == "" || role == "moe_statics" || routerModule.MatchString(role)):
		return l.replace(&l.spec.Routers[pool].CorrectionBias, m.whole)
	case routerModule.MatchString(role) && pool >= 0 && m.part == "bias":
		return l.replace(&l.spec.Routers[pool].LogitBias, m.whole)
	case routerModule.MatchString(role) && pool >= 0 && l.spec.WeightedShared == nil:
		return l.merge(&l.spec.Routers[pool].Weights, m)
	case role == "shared_expert_gate":
		return l.merge(&l.spec.SharedGate, m)
	case shared != nil && l.spec.Shared != nil:
		return l.applyLinear(projectionsOf(l.spec.Shared, shared[1]), m)
	case expert != nil:
		all := l.routed(m.role)
		id, err := strconv.Atoi(expert[1])
		return err == nil && id < len(all) && l.applyLinear(projectionsOf(all[id], expert[2]), m)
	case m.part == "" && (role == "experts" || stackModule.MatchString(role)):
		*stacks = append(*stacks, m)
		return true
	}
	return false
}

// poolOf returns the router that a module's name points to, or -1 if that is not clear, and the rest of the name.
func (l *adaptation) poolOf(role string) (pool int, rest string) {
	named := poolModule.FindStringSubmatch(role)
	switch {
	case named != nil && len(l.spec.Routers) == len(l.spec.Banks):
		return slices.IndexFunc(l.spec.Banks, func(b experts.Bank) bool { return b.Name == named[1] }), role[len(named[0]):]
	case len(l.spec.Routers) == 1:
		return 0, role
	}
	return -1, role
}

// routed returns the experts that a module's name counts: those of the bank that it names, or else all.
func (l *adaptation) routed(role string) (all []*experts.Expert) {
	named := poolModule.FindStringSubmatch(role)
	for _, bank := range l.spec.Banks {
		for i := range bank.Experts {
			if named == nil || named[1] == bank.Name {
				all = append(all, &bank.Experts[i])
			}
		}
	}
	return all
}

// projectionsOf returns the matrices of an expert that a module stands for, or none if the expert lacks one of them.
func projectionsOf(e *experts.Expert, module string) (list []*experts.Matrix) {
	for _, i := range projectionsNamed[module] {
		m := [...]*experts.Matrix{&e.Gate, &e.Up, &e.Down}[i]
		if m.Weights.IsZero() {
			return nil
		}
		list = append(list, m)
	}
	return list
}

// floats returns the values of one of the adapter's tensors. Axes of length 1 do not count.
func (l *adaptation) floats(t tensorfile.Tensor, shape ...int) []float32 {
	if !slices.Equal(squeeze(t.Shape), squeeze(shape)) {
		l.fail(fmt.Errorf("the adapter's tensor %q has shape %v, want %v by %s and this model", t.Name, t.Shape, shape, l.adapter.config.file))
	}
	if l.err != nil {
		return nil
	}
	values, err := t.Float32s()
	l.fail(err)
	return values
}

// replace puts a saved vector in the place of one that the layer has.
func (l *adaptation) replace(values *[]float32, t tensorfile.Tensor) bool {
	if *values == nil {
		return false
	}
	*values = l.floats(t, len(*values))
	return true
}

// merge adapts weights that the layer keeps in float32, [outputs, hidden], such as a router's.
func (l *adaptation) merge(weights *[]float32, m adaptedModule) bool {
	inputs := l.spec.Hidden
	outputs := len(*weights) / inputs
	switch {
	case outputs == 0 || m.part != "" && m.part != "weight":
		return false
	case m.part == "weight":
		*weights = l.floats(m.whole, outputs, inputs)
	default:
		if f := l.linearFactors(m, outputs, inputs); l.err == nil {
			*weights = f.addedTo(*weights)
		}
	}
	return true
}

// applyLinear adapts the matrices that make up one linear module.
func (l *adaptation) applyLinear(list []*experts.Matrix, m adaptedModule) bool {
	if len(list) == 0 {
		return false
	}
	rows, inputs := list[0].Weights.Dim(0), list[0].Weights.Dim(1)
	switch m.part {
	case "":
		l.distribute(list, l.linearFactors(m, len(list)*rows, inputs), false)
	case "weight":
		typ, _ := experts.ParseType(m.whole.DType)
		if l.checkShape(m.whole, len(list)*rows, inputs); !isFloat(typ) {
			return false
		}
		for i := 0; i < len(list) && l.err == nil; i++ {
			weights := l.buffer(array{Tensor: m.whole}, typ, window{i * rows * inputs, rows, inputs, inputs, 1})
			*list[i] = experts.Matrix{Weights: weights, Bias: list[i].Bias}
			delete(l.updates, list[i])
		}
	case "bias":
		if list[0].Bias == nil || len(list) > 1 {
			return false
		}
		return l.replace(&list[0].Bias, m.whole)
	default:
		return false
	}
	return true
}
