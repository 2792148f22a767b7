package api_test

import (
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// facts describes an API so that a compatible change only adds lines, and a break takes one away.
type facts []string

func (f *facts) add(format string, args ...any) { *f = append(*f, fmt.Sprintf(format, args...)) }

func (f *facts) addPackage(p *types.Package) {
	for _, name := range p.Scope().Names() {
		if !token.IsExported(name) {
			continue
		}
		full := qualify(p) + "." + name
		switch o := p.Scope().Lookup(name).(type) {
		case *types.Const:
			f.add("%s const %s", full, spell(o.Type()))
			if spell(o.Type()) != "moe/experts.Type" { // whose numbers are not promised
				f.add("%s = %s", full, o.Val().ExactString())
			}
		case *types.Var:
			f.add("%s var %s", full, spell(o.Type()))
		case *types.Func:
			f.add("%s %s", full, spell(o.Type()))
		case *types.TypeName:
			f.addType(full, o.Type())
		}
	}
}

func (f *facts) addType(name string, t types.Type) {
	switch u := t.Underlying().(type) {
	case *types.Interface:
		f.addInterface(name, u)
		return
	case *types.Struct:
		f.add("%s type struct", name)
		for field := range u.Fields() {
			if field.Exported() {
				f.add("%s.%s field %s", name, field.Name(), spell(field.Type()))
			}
		}
	default:
		f.add("%s type %s", name, spell(u))
	}
	values, pointers := types.NewMethodSet(t), types.NewMethodSet(types.NewPointer(t))
	for selection := range pointers.Methods() {
		if m := selection.Obj(); m.Exported() {
			receiver := "pointer"
			if values.Lookup(m.Pkg(), m.Name()) != nil {
				receiver = "value"
			}
			f.add("%s.%s %s method %s", name, m.Name(), receiver, spell(m.Type()))
		}
	}
}

// addInterface lists the methods on one line too, unless other packages cannot implement them all: only then may there be more.
func (f *facts) addInterface(name string, u *types.Interface) {
	var names []string
	for m := range u.Methods() {
		if signature := spell(m.Type()); m.Exported() && !strings.Contains(signature, "internal/") {
			names = append(names, m.Name())
			f.add("%s.%s method %s", name, m.Name(), signature)
		}
	}
	if len(names) < u.NumMethods() {
		names = []string{"sealed"}
	}
	f.add("%s type interface { %s }", name, strings.Join(names, ", "))
}

// spell leaves out the names of parameters and results, which no caller depends on.
func spell(t types.Type) string {
	s, ok := t.(*types.Signature)
	if !ok {
		return types.TypeString(t, qualify)
	}
	text := "func"
	for p := range s.TypeParams().TypeParams() {
		text += fmt.Sprintf("[%s %s]", p, spell(p.Constraint()))
	}
	text += spellAll(s.Params(), s.Variadic())
	if s.Results().Len() > 0 {
		text += " " + spellAll(s.Results(), false)
	}
	return text
}

func spellAll(tuple *types.Tuple, variadic bool) string {
	var parts []string
	for v := range tuple.Variables() {
		parts = append(parts, spell(v.Type()))
	}
	if last := len(parts) - 1; variadic {
		parts[last] = "..." + strings.TrimPrefix(parts[last], "[]")
	}
	return "(" + strings.Join(parts, ", ") + ")"
}

func factsOf(t *testing.T, source string) (f facts) {
	files := token.NewFileSet()
	file, err := parser.ParseFile(files, "p.go", "package p; "+source, 0)
	require.NoError(t, err)
	p, err := new(types.Config).Check("p", files, []*ast.File{file}, nil)
	require.NoError(t, err)
	f.addPackage(p)
	return f
}

func TestOnlyABreakTakesAFactAway(t *testing.T) {
	for _, c := range []struct {
		before, after string
		breaks        bool
	}{
		{"func F(a int)", "func F(b int)", false},
		{"func F(a int)", "func F(a int64)", true},
		{"func F(a ...int)", "func F(a []int)", true},
		{"func F[T int | uint]() {}", "func F[T int]() {}", true},
		{"type S struct{ A int }", "type S struct{ A, B, c int }", false},
		{"type S struct{ A, B int }", "type S struct{ A int }", true},
		{"type S int; func (S) M()", "type S int; func (*S) M()", true},
		{"type I interface{ A() }", "type I interface{ A(); B() }", true},
		{"type I interface{ A() }", "type I interface{ A(); b() }", true},
		{"type I interface{ A(); c() }", "type I interface{ A(); B(); c() }", false},
		{"const (A = iota; B)", "const (A = iota; C; B)", true},
		{"var V error", "var v error", true},
	} {
		after := factsOf(t, c.after)
		lost := slices.ContainsFunc(factsOf(t, c.before), func(fact string) bool { return !slices.Contains(after, fact) })
		assert.Equal(t, c.breaks, lost, "%s becomes %s", c.before, c.after)
	}
}
