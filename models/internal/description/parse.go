package description

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
)

// Parse reads a description. The callback finds the family that it is like, or returns an error that says why not.
// An error names the line and the field.
func Parse(text []byte, find func(name string) (*Description, error)) (*Description, error) {
	var document yaml.Node
	if err := yaml.Unmarshal(text, &document); err != nil {
		return nil, err
	}
	if len(document.Content) == 0 {
		return nil, errors.New("it is empty")
	}
	root := document.Content[0]
	if err := checkVersion(root); err != nil {
		return nil, err
	}
	d := &Description{Fields: Fields{}, GGUF: Variant{Fields: Fields{}}}
	var parent *Description
	err := each(root, "", func(key string, n *yaml.Node) (err error) {
		switch key {
		case "version":
		case "name":
			d.Name, err = scalar(n)
		case "aliases":
			d.Aliases, err = scalars(n)
		case "like":
			if key, err = scalar(n); err == nil {
				parent, err = find(key)
			}
		case "gguf":
			return d.readGGUF(n)
		case "variants":
			return d.readVariants(n)
		default:
			return d.Fields.read("", key, n)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	if d.Name == "" {
		return nil, errors.New("name is missing")
	}
	if parent != nil {
		d.inherit(parent)
	}
	if err := d.checkNorms(); err != nil {
		return nil, err
	}
	return d, nil
}

// checkNorms refuses a norm whose weights are named nowhere, since it would not be applied.
func (d *Description) checkNorms() error {
	all := maps.Clone(d.Fields)
	for _, v := range append(slices.Clip(d.Variants), d.GGUF) {
		maps.Copy(all, v.Fields)
	}
	for _, f := range fields {
		section, _, _ := strings.Cut(f.path, ".")
		if strings.HasSuffix(section, "_norm") && !slices.Equal(all.Get(f.path), Usual(f.path)) && all[section+".weight"] == nil {
			return fmt.Errorf("%s is given, but %s.weight is missing", f.path, section)
		}
	}
	return nil
}

// checkVersion comes first, since another version may have other fields.
func checkVersion(root *yaml.Node) error {
	found := false
	err := each(root, "", func(key string, n *yaml.Node) error {
		if key == "version" && n.Value != strconv.Itoa(Version) {
			return fmt.Errorf("it is %.20q, and this release reads version %d", n.Value, Version)
		}
		found = found || key == "version"
		return nil
	})
	if err == nil && !found {
		err = fmt.Errorf("version is missing: start with the line \"version: %d\"", Version)
	}
	return err
}

// fieldError is an error that already names its field.
type fieldError struct{ error }

// each visits the entries of a mapping, and adds the line and the field to an error.
func each(n *yaml.Node, prefix string, visit func(key string, value *yaml.Node) error) error {
	if n.Kind != yaml.MappingNode {
		return errors.New(`want lines of the form "field: value"`)
	}
	seen := map[string]bool{}
	for entry := range slices.Chunk(n.Content, 2) {
		key, err := entry[0].Value, errors.New("it is given twice")
		if !seen[key] {
			seen[key], err = true, visit(key, entry[1])
		}
		if _, named := errors.AsType[fieldError](err); err != nil && !named {
			err = fieldError{fmt.Errorf("line %d: %s%.60s: %w", entry[0].Line, prefix, key, err)}
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func scalar(n *yaml.Node) (string, error) {
	if n.Kind != yaml.ScalarNode || n.Tag == "!!null" || strings.TrimSpace(n.Value) == "" {
		return "", errors.New("want one value")
	}
	return n.Value, nil
}

// scalars reads a list, or a single value that stands for a list of one.
func scalars(n *yaml.Node) ([]string, error) {
	items := []*yaml.Node{n}
	if n.Kind == yaml.SequenceNode {
		items = n.Content
	}
	values := make([]string, len(items))
	for i, item := range items {
		var err error
		if values[i], err = scalar(item); err != nil {
			return nil, errors.New("want a list of names")
		}
	}
	return values, nil
}

func (d *Description) readGGUF(n *yaml.Node) error {
	return each(n, "gguf.", func(key string, n *yaml.Node) (err error) {
		if key == "architecture" {
			d.Architectures, err = scalars(n)
			return err
		}
		return d.GGUF.read("gguf.", key, n)
	})
}

func (d *Description) readVariants(n *yaml.Node) error {
	if n.Kind != yaml.SequenceNode {
		return errors.New(`want a list, each entry with an "if"`)
	}
	for i, item := range n.Content {
		v, within := Variant{Fields: Fields{}}, fmt.Sprintf("variants[%d].", i)
		if err := each(item, within, func(key string, n *yaml.Node) error { return v.read(within, key, n) }); err != nil {
			return err
		}
		if v.If == nil {
			return fieldError{fmt.Errorf("line %d: %sif is missing", item.Line, within)}
		}
		d.Variants = append(d.Variants, v)
	}
	return nil
}

func (v *Variant) read(within, key string, n *yaml.Node) error {
	switch key {
	case "block":
		return errors.New(`it cannot vary: give the family's blocks as "block: one or another"`)
	case "if":
	default:
		return v.Fields.read(within, key, n)
	}
	text, err := scalar(n)
	if err != nil {
		return err
	}
	for clause := range strings.SplitSeq(text, " and ") {
		switch words := strings.Fields(clause); {
		case len(words) == 2 && words[0] == "has":
			v.If = append(v.If, Clause{Tensor: words[1]})
		case len(words) == 1 && IsKey(words[0]):
			v.If = append(v.If, Clause{Key: words[0][1:]})
		case len(words) > 2 && IsKey(words[0]) && words[1] == "is":
			v.If = append(v.If, Clause{Key: words[0][1:], Is: alternatives(strings.Join(words[2:], " "))})
		default:
			return fmt.Errorf(`it is %.60q, want "has TENSOR", "$key" or "$key is VALUE"`, clause)
		}
	}
	return nil
}

// read takes a field, or a section of them.
func (all Fields) read(within, path string, n *yaml.Node) error {
	if f, ok := fieldAt(path); ok {
		return all.readValue(f, n)
	}
	section := path + "."
	inside := namesUnder(section)
	switch {
	case inside == nil && section != Defaults && section != Require:
		return fmt.Errorf("there is no such field: here there are %s", strings.Join(namesUnder(path[:strings.Index(path, ".")+1]), ", "))
	case n.Value == None && inside != nil:
		for _, f := range inside {
			all[section+f] = Usual(section + f)
		}
		return nil
	}
	return each(n, within+section, func(key string, n *yaml.Node) error { return all.read(within, section+key, n) })
}

// namesUnder lists the fields of a section. For the empty prefix it lists all that a description starts from.
func namesUnder(prefix string) []string {
	var names []string
	if prefix == "" {
		names = []string{"version", "name", "aliases", "like", "defaults", "require", "variants", "gguf"}
	}
	for _, f := range fields {
		if rest, ok := strings.CutPrefix(f.path, prefix); ok {
			rest, _, _ = strings.Cut(rest, ".")
			names = append(names, rest)
		}
	}
	return slices.Compact(names)
}

func (all Fields) readValue(f field, n *yaml.Node) error {
	if strings.HasPrefix(f.path, Defaults) {
		var value any
		if err := n.Decode(&value); err != nil {
			return err
		}
		text, err := json.Marshal(value)
		all[Defaults+Spellings(f.path[len(Defaults):])[0]] = Value{string(text)}
		return err
	}
	text, err := scalar(n)
	if err != nil {
		return fmt.Errorf(`%w, or several joined by "or"`, err)
	}
	all[f.path] = alternatives(text)
	for _, term := range all[f.path] {
		if err := f.check(term); err != nil {
			return err
		}
	}
	return nil
}
