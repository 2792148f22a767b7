package models

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/moe/moe/models/internal/description"
)

// NearestFamily returns a description for [ParseFamily] to start from. It is that of the checkpoint's own family, if one is
// known. Otherwise it is that of the built-in family which reads most of the tensors and keys, under the checkpoint's type.
// That is a guess: files do not show every rule, so hold the result against the model's own code.
func NearestFamily(path string, options Options) (string, error) {
	path, open, err := opener(path)
	if err != nil {
		return "", err
	}
	files := checkpoint{store: newStore()}
	defer func() { _ = files.store.close() }() // they were only read
	if err := open(path, &files); err != nil {
		return "", err
	}
	as := func(f *Family) (*Model, error) {
		m := &Model{path: path, checkpoint: files}
		return m, m.readAs(f)
	}
	if own, _ := as(options.Family); own.family.Name != "" {
		if own.family.description == nil {
			return "", unsupportedf("family %s is written in Go, and has no description", own.family.Name)
		}
		return own.family.description.String(), nil
	}
	var best *Model
	var most []int
	for _, f := range builtIn() {
		if m, err := as(&f); err == nil && f.description != nil {
			if fit := m.fit(); slices.Compare(fit, most) > 0 {
				best, most = m, fit
			}
		}
	}
	if best == nil {
		return "", fmt.Errorf("%s: no built-in family finds an MoE block in it", path)
	}
	d := *best.family.description
	note := fmt.Sprintf("# This is a guess: the rule of %s, which fits the checkpoint best. Compare it with the model's own code.\n", d.Name)
	if _, err := best.Layer(best.First()); err != nil {
		note += "# It does not read the checkpoint yet: " + strings.Join(strings.Fields(err.Error()), " ") + "\n"
	}
	d.Name, d.Aliases, d.Architectures, d.GGUF.If = cmp.Or(append(files.types, "")[0], "unnamed"), nil, nil, nil
	if files.config.architecture != "" {
		d.Architectures = files.types
	}
	return note + d.String(), nil
}

// fit ranks how well the family reads the first MoE layer: by success, by the tensors read, by the config's keys that it
// knows, and then by being plain. It is nil if the family finds no block.
func (m *Model) fit() []int {
	_, b, err := m.readLayer(m.First())
	if b == nil || b.site.evidence() == "" {
		return nil
	}
	success, known := 0, 0
	if err == nil {
		success = 1
	}
	r := newRule(m.family.description, false, b.Config, b)
	for key := range r.known() {
		if b.has(key) {
			known++
		}
	}
	// A key that the config lacks is filled in by the family's default, which may be quite wrong for another model.
	assumed := 0
	for path := range r.fields {
		if key, ok := strings.CutPrefix(path, description.Defaults); ok && b.raw(r.spelled(r.keys(key))) == nil {
			assumed++
		}
	}
	return []int{success, len(b.tensorsRead()), known - assumed, -len(r.fields)}
}
