package models

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
)

// scope is the tensors of one block of one layer: their full names, sorted, and the prefix that they share.
type scope struct {
	prefix string
	names  []string
}

// scopes groups sorted names by layer and prefix. For a name outside any block, locate returns no layer.
func scopes(names []string, locate func(name string) (prefix, layer string)) map[int][]scope {
	all := map[int][]scope{}
	for _, name := range names {
		prefix, digits := locate(name)
		layer, err := strconv.Atoi(digits)
		if err != nil {
			continue
		}
		found := all[layer]
		if len(found) == 0 || found[len(found)-1].prefix != prefix {
			found = append(found, scope{prefix: prefix})
		}
		last := &found[len(found)-1]
		last.names = append(last.names, name)
		all[layer] = found
	}
	return all
}

var moeName = regexp.MustCompile(`expert|router|switch_mlp|_exps|^gate\.`)

// evidence returns a tensor that only an MoE block would have, if there is one.
func (s scope) evidence() string {
	for _, name := range s.names {
		if moeName.MatchString(name[len(s.prefix):]) {
			return name
		}
	}
	return ""
}

// chooseScope tells the language model's layer from the dense one of the same number in a vision tower.
func chooseScope(found []scope) (scope, error) {
	if sparse := slices.DeleteFunc(slices.Clone(found), func(s scope) bool { return s.evidence() == "" }); len(sparse) > 0 {
		found = sparse
	}
	switch len(found) {
	case 0:
		return scope{}, errors.New("it has no tensors")
	case 1:
		return found[0], nil
	}
	return scope{}, fmt.Errorf("the layout is ambiguous: there are both %q and %q", found[0].names[0], found[1].names[0])
}
