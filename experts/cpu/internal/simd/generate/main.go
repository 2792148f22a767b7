// Command generate writes the assembly of package simd, and its declarations, into the folder above.
// Each routine is written once, for a [machine], and x86 and NEON turn it into their instructions.
package main

import (
	"bytes"
	"fmt"
	gofmt "go/format"
	"log"
	"os"
	"strings"

	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/pass"
	"github.com/mmcloughlin/avo/printer"
	"github.com/mmcloughlin/avo/reg"
)

// family is the products of some formats for one instruction set, with the largest tile that its registers hold.
type family struct {
	name                   string
	formats                []format
	lanes, vectors, tokens int
}

var architectures = map[string][]family{
	"amd64": {
		{"avx2Floats", floatFormats, 2, 2, 5},
		{"avx2Words", wordFormats, 2, 1, 6},
		{"avx512Floats", floatFormats, 4, 2, 8},
		{"avx512Words", wordFormats, 4, 1, 8},
		{"avx512Pairs", pairFormats, 4, 2, 8},
	},
	"arm64": {
		{"neonFloats", floatFormats, 1, 4, 4},
		{"neonWords", wordFormats, 1, 1, 4},
	},
}

var config = printer.Config{Name: "go generate"}

func main() {
	for arch, families := range architectures {
		var declarations bytes.Buffer
		fmt.Fprintf(&declarations, "// %s\n\npackage simd\n\nimport %q\n\n", config.GeneratedWarning(), "github.com/moe/moe/experts")
		a := newAssembly(1)
		rowwise{a.machine(arch, true)}.write()
		a.print(arch, "rowwise", &declarations)
		for _, f := range families {
			f.write(arch, &declarations)
		}
		check(os.WriteFile("../generated_"+arch+".go", must(gofmt.Source(declarations.Bytes())), 0o666))
	}
}

func (a *assembly) machine(arch string, crowded bool) machine {
	if arch == "arm64" {
		return neon{a}
	}
	return &x86{a, crowded}
}

func (f family) write(arch string, declarations *bytes.Buffer) {
	a := newAssembly(f.lanes)
	fmt.Fprintf(declarations, "var %s = kernels{\n", f.name)
	for _, format := range f.formats {
		var names []string
		for tokens := 1; tokens <= f.tokens; tokens++ {
			names = append(names, fmt.Sprintf("%s%sx%d", f.name, format.name, tokens))
			p := product{machine: a.machine(arch, f.lanes == 2), format: format, lanes: f.lanes, vectors: f.vectors, tokens: tokens}
			p.write(names[tokens-1])
		}
		fmt.Fprintf(declarations, "experts.%s: {layout: %s, rows: %d, step: %d, byTokens: []func(*tile){%s}},\n",
			format.weightType, format.layout, f.lanes*f.vectors, format.weights, strings.Join(names, ", "))
	}
	fmt.Fprint(declarations, "}\n\n")
	a.print(arch, strings.ToLower(f.name), declarations)
}

// print allocates registers, writes the file and declares its functions.
func (a *assembly) print(arch, name string, declarations *bytes.Buffer) {
	file := must(a.Result())
	file.Includes = append(file.Includes, "go_asm.h")
	check(pass.Compile.Execute(file))
	for _, f := range file.Functions() {
		fmt.Fprintf(declarations, "//go:noescape\nfunc %s(arg *%s)\n\n", f.Name, a.structure)
		f.ISA = nil
		for _, i := range f.Instructions() {
			numbers := registersOf(i.Operands)
			for _, number := range numbers {
				if arch == "amd64" && a.lanes < 4 && number >= 16 {
					log.Fatalf("%s needs more registers than AVX2 has", f.Name)
				}
			}
			if text, late := a.late[i]; late {
				i.Opcode, i.Operands = text(numbers), nil
			}
		}
	}
	text := bytes.ReplaceAll(must(printer.NewGoAsm(config).Print(file)), []byte("(arg *byte)"), []byte("(arg *"+a.structure+")"))
	check(os.WriteFile("../generated_"+name+"_"+arch+".s", text, 0o666))
}

func registersOf(operands []operand.Op) (numbers []uint32) {
	for _, op := range operands {
		if r, ok := op.(reg.Physical); ok {
			numbers = append(numbers, uint32(r.PhysicalIndex()))
		}
	}
	return numbers
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}
