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
	"github.com/mmcloughlin/avo/printer"
	"github.com/mmcloughlin/avo/reg"
)

// floatFamily is the products of some floating-point formats for one instruction set.
type floatFamily struct {
	name    string
	formats []floatFormat
	lanes   int
	// vectors has the height of the tile for one token, two, and so on, up to the most that the registers hold.
	// A tile with few sums waits for its additions.
	vectors []int
}

// blockFamily is the functions of all the quantized formats for one instruction set.
type blockFamily struct {
	name string
	// The registers hold the sums of so many vectors of rows, for up to so many tokens.
	lanes, vectors, tokens int
	// byteTokens is the same for small codes that are multiplied as bytes, and 0 if words are as fast.
	byteTokens int
}

type family interface {
	write(arch string, declarations *bytes.Buffer)
}

var architectures = map[string][]family{
	"amd64": {
		floatFamily{"avx2Floats", floatFormats, 2, []int{4, 2, 2, 2, 2}},
		floatFamily{"avx512Floats", floatFormats, 4, []int{2, 2, 2, 2, 2, 2, 2, 2}},
		floatFamily{"avx512Pairs", pairFormats, 4, []int{2, 2, 2, 2, 2, 2, 2, 2}},
		blockFamily{"avx2Blocks", 2, 2, 6, 4},
		blockFamily{"avx512Blocks", 4, 4, 6, 0},
	},
	"arm64": {
		floatFamily{"neonFloats", floatFormats, 1, []int{4, 4, 4, 4}},
		blockFamily{"neonBlocks", 1, 4, 5, 0},
	},
}

var config = printer.Config{Name: "go generate"}

func main() {
	for arch, families := range architectures {
		var declarations bytes.Buffer
		fmt.Fprintf(&declarations, "// %s\n\npackage simd\n\nimport %q\n\n", config.GeneratedWarning(), "github.com/moe/moe/experts")
		writeRowwise(arch, &declarations)
		for _, f := range families {
			f.write(arch, &declarations)
		}
		check(os.WriteFile("../generated_"+arch+".go", must(gofmt.Source(declarations.Bytes())), 0o666))
	}
	constants := fmt.Sprintf("// %s\n\npackage simd\n\nconst stripVectors, streamWeights, streamPitch = %d, %d, %d\n",
		config.GeneratedWarning(), stripVectors, streamWeights, streamPitch)
	check(os.WriteFile("../generated_constants.go", []byte(constants), 0o666))
}

func (f floatFamily) write(arch string, declarations *bytes.Buffer) {
	a := newAssembly(arch, f.lanes)
	fmt.Fprintf(declarations, "var %s = kernels{\n", f.name)
	for _, format := range f.formats {
		fmt.Fprintf(declarations, "experts.%s: {layout: %s, step: %d, byTokens: []routine{\n", format.weightType, format.layout, format.weights)
		for i, vectors := range f.vectors {
			name := fmt.Sprintf("%s%sx%d", f.name, format.name, i+1)
			p := floatProduct{machine: a.machine(f.lanes == 2), format: format, lanes: f.lanes, vectors: vectors, tokens: i + 1}
			p.write(name)
			fmt.Fprintf(declarations, "{%s, %d},\n", name, f.lanes*vectors)
		}
		fmt.Fprint(declarations, "}},\n")
	}
	fmt.Fprint(declarations, "}\n\n")
	a.print(strings.ToLower(f.name), declarations)
}

func (f blockFamily) write(arch string, declarations *bytes.Buffer) {
	a := newAssembly(arch, f.lanes)
	fmt.Fprintf(declarations, "var %s = kernels{\n", f.name)
	for _, format := range blockFormats {
		single, unpack := f.name+format.name, f.name+format.name+"Unpack"
		inBytes, layout, kind := f.byteTokens > 0 && format.small, format.layout(), format.kind()
		if inBytes {
			layout, kind = format.byteLayout(), format.byteKind()
		}
		a.fit(func(m machine) {
			if p := (singleProduct{machine: m, format: format, lanes: f.lanes}); inBytes {
				writeBlocks(m, single, format, f.lanes, &byteProduct{p})
			} else {
				writeBlocks(m, single, format, f.lanes, &p)
			}
		})
		a.fit(func(m machine) {
			if u := (unpacker{machine: m, format: format, lanes: f.lanes}); inBytes {
				writeBlocks(m, unpack, format, f.lanes, &byteUnpacker{u})
			} else {
				writeBlocks(m, unpack, format, f.lanes, &u)
			}
		})
		fmt.Fprintf(declarations, "experts.%s: {layout: %s, step: %d, byTokens: []routine{{%s, %d}}, blocks: &blocks{\n",
			format.name, layout, format.weights, single, f.lanes)
		fmt.Fprintf(declarations, "unpack: %s, strips: &%[2]sStrips, groups: %[2]s%[3]s, group: %d, pass: %d, offsets: %d, beside: %v,\n",
			unpack, f.name, kind.name, format.group, kind.weights, format.offsets, format.beside)
		if format.entry > 0 {
			fmt.Fprintf(declarations, "book: %s,\n", format.book)
		}
		fmt.Fprint(declarations, "}},\n")
	}
	fmt.Fprint(declarations, "}\n\n")
	a.print(strings.ToLower(f.name), declarations)
	f.writeStrips(arch, declarations)
}

func (f blockFamily) writeStrips(arch string, declarations *bytes.Buffer) {
	a := newAssembly(arch, f.lanes)
	byTokens := func(kind string, most int, write func(p *stripProduct, name string)) {
		fmt.Fprintf(declarations, "var %s%s = []func(*strip){\n", f.name, kind)
		for tokens := 2; tokens <= most; tokens++ {
			name := fmt.Sprintf("%s%sx%d", f.name, kind, tokens)
			write(&stripProduct{machine: a.machine(true), lanes: f.lanes, vectors: f.vectors, tokens: tokens}, name)
			fmt.Fprintf(declarations, "%d: %s,\n", tokens, name)
		}
		fmt.Fprint(declarations, "}\n\n")
	}
	for _, kind := range groupKinds {
		byTokens(kind.name, f.tokens, func(p *stripProduct, name string) { p.writeGroups(name, kind) })
	}
	for _, kind := range byteKinds {
		if f.byteTokens > 0 {
			byTokens(kind.name, f.byteTokens, func(p *stripProduct, name string) { p.writeByteGroups(name, kind) })
		}
	}
	byTokens("Offsets", f.tokens, (*stripProduct).writeOffsets)
	writeTotals(a.machine(true), f.name+"Totals", f.lanes)
	fmt.Fprintf(declarations, "var %[1]sStrips = strips{lanes: %d, tiles: %d, offsets: %[1]sOffsets, totals: %[1]sTotals}\n\n", f.name, f.lanes, stripVectors/f.vectors)
	a.print(strings.ToLower(strings.TrimSuffix(f.name, "Blocks"))+"strips", declarations)
}

// print allocates registers, writes the file and declares its functions.
func (a *assembly) print(name string, declarations *bytes.Buffer) {
	file := must(a.Result())
	file.Includes = append(file.Includes, "go_asm.h")
	check(compile.Execute(file))
	for _, f := range file.Functions() {
		fmt.Fprintf(declarations, "//go:noescape\nfunc %s(arg *%s)\n\n", f.Name, a.structure)
		f.ISA = nil
		if a.spareVectors(f) < 0 {
			log.Fatalf("%s needs more registers than AVX2 has", f.Name)
		}
		for _, i := range f.Instructions() {
			if text, late := a.late[i]; late {
				i.Opcode, i.Operands = text(registersOf(i.Operands)), nil
			}
		}
	}
	text := bytes.ReplaceAll(must(printer.NewGoAsm(config).Print(file)), []byte("(arg *byte)"), []byte("(arg *"+a.structure+")"))
	check(os.WriteFile("../generated_"+name+"_"+a.arch+".s", text, 0o666))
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
