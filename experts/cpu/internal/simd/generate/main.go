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

// family is the products of some formats for one instruction set.
type family struct {
	name    string
	formats []format
	lanes   int
	// vectors has the height of the tile for one token, two, and so on, up to the most that the registers hold.
	// A tile with few sums waits for its additions.
	vectors []int
}

var architectures = map[string][]family{
	"amd64": {
		{"avx2Floats", floatFormats, 2, []int{4, 2, 2, 2, 2}},
		{"avx2Words", wordFormats, 2, []int{2, 1, 1, 1, 1, 1}},
		{"avx512Floats", floatFormats, 4, []int{2, 2, 2, 2, 2, 2, 2, 2}},
		{"avx512Words", wordFormats, 4, []int{1, 1, 1, 1, 1, 1, 1, 1}},
		{"avx512Pairs", pairFormats, 4, []int{2, 2, 2, 2, 2, 2, 2, 2}},
	},
	"arm64": {
		{"neonFloats", floatFormats, 1, []int{4, 4, 4, 4}},
		{"neonWords", wordFormats, 1, []int{1, 1, 1, 1}},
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
		fmt.Fprintf(declarations, "experts.%s: {%s, %d, []routine{\n", format.weightType, format.layout, format.weights)
		for i, vectors := range f.vectors {
			name := fmt.Sprintf("%s%sx%d", f.name, format.name, i+1)
			p := product{machine: a.machine(arch, f.lanes == 2), format: format, lanes: f.lanes, vectors: vectors, tokens: i + 1}
			p.write(name)
			fmt.Fprintf(declarations, "{%s, %d},\n", name, f.lanes*vectors)
		}
		fmt.Fprint(declarations, "}},\n")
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
