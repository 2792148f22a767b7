package main

import (
	"fmt"
	"slices"
	"testing"

	"github.com/alecthomas/kong"

	"github.com/moe/moe/internal/record"
)

func TestCommandsAreAsRecorded(t *testing.T) {
	var facts []string
	for _, command := range newParser().Model.Leaves(false) {
		path, required := command.FullPath(), []string{}
		describe := func(name, kind string, v *kong.Value) {
			facts = append(facts, fmt.Sprintf("%s %s is %s", path, name, kind))
			if v.Required {
				required = append(required, name)
			}
			if v.HasDefault {
				facts = append(facts, fmt.Sprintf("%s %s defaults to %s", path, name, v.Default))
			}
			if v.Enum != "" {
				for _, choice := range v.EnumSlice() {
					facts = append(facts, fmt.Sprintf("%s %s accepts %s", path, name, choice))
				}
			}
		}
		for i, v := range command.Positional {
			describe("<"+v.Name+">", fmt.Sprint("argument ", i+1), v)
		}
		for _, f := range slices.Concat(command.AllFlags(true)...) {
			kind := "a value"
			if f.IsBool() {
				kind = "a switch"
			} else if f.IsSlice() {
				kind = "a list"
			}
			describe("--"+f.Name, kind, f.Value)
			if f.Short != 0 {
				facts = append(facts, fmt.Sprintf("%s --%s is also -%c", path, f.Name, f.Short))
			}
		}
		// All on one line, so that a further requirement is a break.
		facts = append(facts, fmt.Sprintf("%s requires %v", path, slices.Sorted(slices.Values(required))))
	}
	record.Check(t, "../../api/commands.txt", facts)
}
