package models

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/moe/moe/experts"
)

// Family tells how to read the MoE layers of one kind of model from a checkpoint folder.
type Family struct {
	// Name is the model_type in config.json.
	Name string
	// Aliases are other values of model_type, and those of architectures[0] for configs without one.
	Aliases []string
	// Blocks are the names that the MoE block goes by in "layers.N.BLOCK.". Nil means "mlp".
	Blocks []string
	// Layers lists the MoE layers in rising order. Nil means all of them.
	Layers func(*Config) []int
	// Layer describes one layer, but for its Hidden, which is filled in.
	Layer func(*Block) experts.Spec

	gguf *ggufRule
}

var registry = struct {
	sync.RWMutex
	families map[string]Family // by name and by alias
}{families: map[string]Family{}}

// Register makes a family known to [Open]. Its name and aliases must be new.
func Register(f Family) error {
	if f.Name == "" || f.Layer == nil {
		return errors.New("a family needs a Name and a Layer function")
	}
	registry.Lock()
	defer registry.Unlock()
	for _, name := range append([]string{f.Name}, f.Aliases...) {
		if other, taken := registry.families[name]; taken {
			return fmt.Errorf("the name %q belongs to family %s", name, other.Name)
		}
	}
	add(f)
	return nil
}

func add(f Family) {
	f.Blocks = slices.Clone(f.Blocks)
	if len(f.Blocks) == 0 {
		f.Blocks = []string{"mlp"}
	}
	for _, name := range append([]string{f.Name}, f.Aliases...) {
		registry.families[name] = f
	}
}

// families returns each family once, by name.
func families() []Family {
	registry.RLock()
	defer registry.RUnlock()
	all := slices.SortedFunc(maps.Values(registry.families), func(a, b Family) int { return strings.Compare(a.Name, b.Name) })
	return slices.CompactFunc(all, func(a, b Family) bool { return a.Name == b.Name })
}

// findFamily returns the family of the first of the names that has one.
func findFamily(names []string) (Family, error) {
	all := families()
	for _, name := range names {
		if i := slices.IndexFunc(all, func(f Family) bool { return f.Name == name || slices.Contains(f.Aliases, name) }); i >= 0 {
			return all[i], nil
		}
	}
	var known []string
	for _, f := range all {
		known = append(known, f.Name)
	}
	if len(names) == 0 {
		return Family{}, fmt.Errorf("it has neither model_type nor architectures: the families are %s", strings.Join(known, ", "))
	}
	return Family{}, unsupportedf("unknown family %q: the families are %s", names[0], strings.Join(known, ", "))
}

func (f Family) moeLayers(c Config) ([]int, error) {
	if f.Layers == nil {
		f.Layers = func(c *Config) []int { return c.LayersWhere(func(int) bool { return true }) }
	}
	layers := f.Layers(&c)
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
