package models

import (
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"
	"sync"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/models/internal/description"
)

// Family tells how to read the MoE layers of one kind of model. [ParseFamily] makes one from a description, which is
// the usual way. A family that is written in Go reads checkpoint folders only, not GGUF files.
type Family struct {
	// Name is the model_type in config.json.
	Name string
	// Aliases are other values of model_type, and those of architectures[0] for configs without one.
	Aliases []string
	// Blocks are the names that the MoE block goes by in "layers.N.BLOCK.". Nil means "mlp", and "." means that the
	// block's tensors lie directly under "layers.N.".
	Blocks []string
	// Layers lists the MoE layers in rising order. Nil means all of them.
	Layers func(*Config) []int
	// Layer describes one layer, but for its Hidden, which is filled in.
	Layer func(*Block) experts.Spec

	description *description.Description // nil for a family in Go
	parsed      bool                     // it comes from [ParseFamily], so its author wants errors to name its fields
}

//go:embed families/*.yaml
var descriptions embed.FS

var parsed sync.Map // the built-in descriptions that have been needed, by name

// builtInDescription parses one file of the folder families, and those that it is like.
func builtInDescription(name string) (*description.Description, error) {
	if d, ok := parsed.Load(name); ok {
		return d.(*description.Description), nil
	}
	text, err := descriptions.ReadFile("families/" + name + ".yaml")
	if err != nil {
		return nil, err
	}
	d, err := description.Parse(text, builtInDescription)
	if err == nil {
		parsed.Store(name, d)
	}
	return d, err
}

// builtIn returns the families of this package, sorted by name.
var builtIn = sync.OnceValue(func() []Family {
	all := []Family{ernieVL}
	files, _ := fs.ReadDir(descriptions, "families")
	for _, file := range files {
		d, err := builtInDescription(strings.TrimSuffix(file.Name(), ".yaml"))
		if err != nil {
			panic(fmt.Sprintf("the built-in family %s: %v", file.Name(), err)) // any test of this package would show it
		}
		all = append(all, describedFamily(d, false))
	}
	slices.SortFunc(all, func(a, b Family) int { return strings.Compare(a.Name, b.Name) })
	return all
})

// refused gives the reason for each MoE architecture of transformers that is no family.
var refused = map[string]string{
	"doge":                "it finds experts of rank 1 by product keys",
	"nllb-moe":            "it drops slots by a capacity for the whole batch, and then normalises the weights again",
	"switch_transformers": "it drops slots by a capacity for each sequence, and a layer sees no sequences",
	"vitpose_backbone":    "it has no router, as the caller names one expert for each image",
	"zaya":                "its router is a network that carries state from layer to layer",
}

var registered struct {
	sync.RWMutex
	families []Family
}

// Register makes a family known to [Open]. Its name and aliases must differ from those registered before. It takes the
// place of a built-in family of the same name, so a program keeps its own when a later release adds that family.
func Register(f Family) error {
	if err := f.check(); err != nil {
		return err
	}
	registered.Lock()
	defer registered.Unlock()
	for _, name := range append([]string{f.Name}, f.Aliases...) {
		if other, taken := named(registered.families, name); taken {
			return fmt.Errorf("the name %q belongs to family %s", name, other.Name)
		}
	}
	f.Aliases, f.Blocks = slices.Clone(f.Aliases), slices.Clone(f.Blocks)
	registered.families = append(registered.families, f)
	return nil
}

// ParseFamily reads a family's description, in YAML or JSON, for [Register] or [Options.Family]. An error names the line
// and the field. docs/adding-a-family.md has the format, and [NearestFamily] gives one to start from.
func ParseFamily(text []byte) (Family, error) {
	d, err := description.Parse(text, func(name string) (*description.Description, error) {
		switch f, found := familyNamed(name); {
		case !found:
			return nil, fmt.Errorf("there is no family %.60q: the families are %s", name, familyNames())
		case f.description == nil:
			return nil, fmt.Errorf("family %s is written in Go, and has no description to build on", f.Name)
		default:
			return f.description, nil
		}
	})
	if err != nil {
		return Family{}, err
	}
	return describedFamily(d, true), nil
}

func (f Family) check() error {
	if f.Name == "" || f.Layer == nil {
		return errors.New("a family needs a Name and a Layer function")
	}
	return nil
}

// families returns the registered families, and then the built-in ones.
func families() []Family {
	registered.RLock()
	defer registered.RUnlock()
	return slices.Concat(registered.families, builtIn())
}

// familyNamed finds a family by its name or an alias. A usual name costs the parsing of a few files, not of all.
func familyNamed(name string) (Family, bool) {
	registered.RLock()
	f, found := named(registered.families, name)
	registered.RUnlock()
	if !found {
		f, found = named([]Family{ernieVL}, name)
	}
	if found {
		return f, true
	}
	if d, err := builtInDescription(name); err == nil {
		return describedFamily(d, false), true
	}
	return named(builtIn(), name)
}

func named(all []Family, name string) (Family, bool) {
	for _, f := range all {
		if f.Name == name || slices.Contains(f.Aliases, name) {
			return f, true
		}
	}
	return Family{}, false
}

func familyNames() string {
	var names []string
	for _, f := range families() {
		names = append(names, f.Name)
	}
	slices.Sort(names)
	return strings.Join(slices.Compact(names), ", ")
}

// findFamily returns the family of the first of the types that has one. The language model of a multimodal type X has
// the type X_text.
func findFamily(types []string) (Family, error) {
	for _, name := range types {
		for _, name := range []string{name, strings.TrimSuffix(name, "_text")} {
			if f, found := familyNamed(name); found {
				return f, nil
			}
		}
		if reason := refused[name]; reason != "" {
			return Family{}, unsupportedf("family %s is not supported: %s", name, reason)
		}
	}
	if len(types) == 0 {
		return Family{}, errors.New("it has neither model_type nor architectures" + describeOne)
	}
	return Family{}, unsupportedf("unknown family %.100q%s; the families are %s", types[0], describeOne, familyNames())
}

const describeOne = ": give its description with --family, starting from what `moe inspect --describe` prints"

func (f Family) blocks() []string {
	if len(f.Blocks) == 0 {
		return []string{"mlp"}
	}
	return f.Blocks
}

// inMemory reports how transformers holds the family's fused experts, whatever form a checkpoint has them in.
func (f Family) inMemory() (major orientation, interleaved bool) {
	if f.description == nil {
		return outputMajor, false
	}
	if f.description.Fields.Get("experts.input_major")[0] == "true" {
		major = inputMajor
	}
	return major, f.description.Fields.Get("experts.interleaved")[0] == "true"
}

func (f Family) moeLayers(c *Config) ([]int, error) {
	if f.Layers == nil {
		f.Layers = func(c *Config) []int { return c.LayersWhere(func(int) bool { return true }) }
	}
	layers := f.Layers(c)
	if len(layers) == 0 {
		c.Failf("it declares no MoE layer")
	}
	return layers, c.err
}

// unsupported is an error about a checkpoint that is sound, but that this package cannot run.
type unsupported string

func unsupportedf(format string, args ...any) error { return unsupported(fmt.Sprintf(format, args...)) }

func (e unsupported) Error() string { return string(e) }
func (unsupported) Unwrap() error   { return errors.ErrUnsupported }
