package models

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/models/internal/description"
)

func describedFamily(d *description.Description, parsed bool) Family {
	return Family{
		Name: d.Name, Aliases: slices.Clone(d.Aliases), Blocks: slices.Clone(d.Fields.Get("block")), description: d, parsed: parsed,
		Layers: func(c *Config) []int { return newRule(d, parsed, c, nil).layers() },
		Layer:  func(b *Block) experts.Spec { return newRule(d, parsed, b.Config, b).spec() },
	}
}

// rule is a description applied to one checkpoint. Its methods take the path of a field, such as "router.scale", and
// look the value up in the config if the field names a key.
type rule struct {
	*Config
	fields description.Fields
	block  *Block // nil while the MoE layers are being listed
	// blames is whether the next failure is to name its field. Users of a built-in family never saw those.
	blames bool
}

func newRule(d *description.Description, blames bool, c *Config, b *Block) *rule {
	r := &rule{Config: c, block: b, blames: blames}
	r.fields = d.Resolve(c.architecture != "", func(fields description.Fields, clause description.Clause) bool {
		r.fields = fields
		return r.holds(clause)
	})
	r.checkRequired()
	return r
}

// reading returns a function to defer. If reading a field fails meanwhile, that function adds the field to the error.
func (r *rule) reading(path string) func() {
	sound := r.err == nil
	return func() {
		if r.blames && sound && r.err != nil {
			r.err, r.blames = inField(r.err, path), false
		}
	}
}

func inField(err error, path string) error {
	return fmt.Errorf("%w (see %s in the family's description)", err, path)
}

func (r *rule) holds(clause description.Clause) bool {
	if clause.Tensor != "" {
		if r.block == nil {
			return false
		}
		b, name := r.block.at(clause.Tensor)
		return b.Has(name)
	}
	_, text := r.setting(clause.Key)
	if clause.Is == nil {
		return truthy(text)
	}
	return isOneOf(text, clause.Is)
}

// truthy reports whether Python would take a value for true.
func truthy(text json.RawMessage) bool {
	return text != nil && !isOneOf(text, []string{description.None, "false", "0", `""`, "[]", "{}"})
}

func isOneOf(text json.RawMessage, terms []string) bool {
	return slices.ContainsFunc(terms, func(term string) bool {
		return text == nil && term == description.None || sameJSON(text, literal(term))
	})
}

// literal returns the JSON of an alternative that names no key.
func literal(term string) json.RawMessage {
	switch {
	case term == description.None:
		return json.RawMessage("null")
	case json.Valid([]byte(term)):
		return json.RawMessage(term)
	}
	return json.RawMessage(strconv.Quote(term))
}

// keys returns the spellings of a key that this kind of file may have. Those of a GGUF start with its architecture.
func (r *rule) keys(key string) []string {
	switch {
	case r.architecture == "":
		return description.Spellings(key)
	case r.raw(key) != nil:
		return []string{key}
	}
	return []string{r.architecture + "." + cmp.Or(ggufKeys[description.Spellings(key)[0]], key)}
}

// setting returns a key as the config spells it, and its value there, which may be null. For an absent key the value is
// the description's default, or nil.
func (r *rule) setting(key string) (string, json.RawMessage) {
	spelled := r.spelled(r.keys(key))
	if text := r.raw(spelled); text != nil {
		return spelled, text
	}
	return spelled, r.defaultOf(key)
}

func (r *rule) defaultOf(key string) json.RawMessage {
	if value := r.fields[description.Defaults+description.Spellings(key)[0]]; value != nil {
		return json.RawMessage(value[0])
	}
	return nil
}

// value returns the first alternative of a field that exists, and the key or field that gave it. It is nil for none.
func (r *rule) value(path string) (source string, text json.RawMessage) {
	defer r.reading(path)()
	terms, key := r.fields.Get(path), ""
	for _, term := range terms {
		switch {
		case term == description.None:
			return path, nil
		case !description.IsKey(term):
			return path, literal(term)
		}
		key = term[1:]
		if source, text = r.setting(key); text != nil && string(text) != "null" {
			return source, text
		}
	}
	// Python takes a null for false or 0, and other readers take it for the default. The two agree on a neutral default.
	switch fallback := r.defaultOf(key); {
	case key == "":
	case fallback == nil:
		r.Failf("%s is missing", strings.Join(r.keys(key), " or "))
	case isOneOf(fallback, description.Usual(path)):
		return source, fallback
	default:
		r.Failf("%s is null, which could mean either its default or none", source)
	}
	return path, nil
}

// scalar returns a field's value, or zero for none. Of a list in the config it takes the entry of the layer being read.
func scalar[T any](r *rule, path string) (value T, source string, found bool) {
	defer r.reading(path)()
	source, text := r.value(path)
	if text != nil && text[0] == '[' && r.block != nil {
		entries := decode[[]json.RawMessage](r.Config, source, text, nil)
		switch layer := r.block.index; {
		case layer < len(entries):
			text = entries[layer]
		case len(slices.CompactFunc(slices.Clone(entries), sameJSON)) > 1 || len(entries) > 0 && len(entries) < r.depth:
			r.Failf("%s has %d entries, and so none for layer %d", source, len(entries), layer)
			text = nil
		case len(entries) > 0: // a prediction layer, of a model whose layers all agree
			text = entries[0]
		default:
			text = nil
		}
	}
	if text == nil || string(text) == "null" {
		return value, source, false
	}
	return decode(r.Config, source, text, value), source, true
}

// integer returns a field that lies within bounds, or 0 if it has no value.
func (r *rule) integer(path string, least, most int) int {
	n, source, found := scalar[int](r, path)
	if !found {
		return 0
	}
	return r.within(source, n, least, most)
}

// size is [rule.integer] for a field that must have a value.
func (r *rule) size(path string, most int) int {
	n := r.integer(path, 1, most)
	if n == 0 {
		r.Failf("the family gives %s no value", path)
	}
	return max(n, 1)
}

func (r *rule) flag(path string) bool {
	value, _, _ := scalar[bool](r, path)
	return value
}

func (r *rule) number(path string) float32 {
	value, _, _ := scalar[float32](r, path)
	return value
}

// positive returns a field whose 0 the engine takes for "not set". A config may say 0 only where its readers take it so
// too: in a list for each layer, in a GGUF file, or where 0 is the default.
func (r *rule) positive(path string) float32 {
	value, source, found := scalar[float32](r, path)
	zeroIsNone := !r.has(source) || r.raw(source)[0] == '[' || r.architecture != "" || isOneOf(r.defaultOf(source), []string{"0"})
	if found && (value < 0 || value == 0 && !zeroIsNone) {
		r.Failf("%s is %v, want a positive number", source, value)
	}
	return value
}

// word returns one of a field's choices, or nothing.
func (r *rule) word(path string) string {
	value, source, found := scalar[any](r, path)
	if !found {
		return ""
	}
	word, choices := fmt.Sprint(value), description.Choices(path)
	if !slices.Contains(choices, word) {
		r.Unsupportedf("%s is %.60q, and only %s are supported", source, word, strings.Join(choices, ", "))
	}
	return word
}

// name returns the alternative of a field that the layer has, as a name relative to the block that it also returns.
// The suffix is "." for a module. If the layer has none, the name is the first, or empty if the field allows none.
func (r *rule) name(path, suffix string) (*Block, string) {
	terms := r.fields.Get(path)
	var found, full []string
	for _, term := range terms {
		// Packed formats add to the name of a weight. Other names must match whole, as MLX's "biases" is no "bias".
		b, name := r.block.at(term)
		if term == "." || b.holds(name) || (suffix != "" || strings.HasSuffix(name, "weight")) && b.Has(name+suffix) {
			found, full = append(found, term), append(full, b.first(name+suffix))
		}
	}
	switch {
	case len(found) > 1:
		r.fail(ambiguous(full[0], full[1]))
	case len(found) == 1:
	case len(terms) == 0 || slices.Contains(terms, description.None):
		return r.block, ""
	case len(terms) > 1 && suffix == "":
		r.fail(fmt.Errorf("%w, and so is its other name, %q", r.block.store.missing(r.block.fullName(terms[0])), r.block.fullName(terms[1])))
	}
	return r.block.at(append(found, terms[0])[0])
}

// module returns the prefix of a module's tensors, which is empty for the block itself.
func (r *rule) module(path string) (*Block, string) {
	b, name := r.name(path, ".")
	if name == "." || name == "" {
		return b, ""
	}
	return b, name + "."
}

// floats reads the tensor that a field names, or returns nil if it names none.
func (r *rule) floats(path string, shape ...int) []float32 {
	defer r.reading(path)()
	b, name := r.name(path, "")
	if name == "" {
		return nil
	}
	return b.Floats(name, shape...)
}
