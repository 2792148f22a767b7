package main

import (
	"encoding/binary"
	"fmt"
	"maps"
	"slices"

	"github.com/mmcloughlin/avo/attr"
	"github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/ir"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// assembly is a file of functions. avo allocates the registers, for NEON too.
type assembly struct {
	*build.Context
	arch      string
	lanes     int
	argument  reg.Register
	structure string
	labels    int
	tables    map[string]operand.Mem
	// The constants of the current function: how often each is used, which to load at its start, and the registers of those.
	uses    map[string]int
	hoisted []string
	held    map[string]value
	// late holds the text of the instructions that avo does not know, given the numbers of their registers.
	late map[*ir.Instruction]func(r []uint32) string
}

func newAssembly(arch string, lanes int) *assembly {
	return &assembly{Context: build.NewContext(), arch: arch, lanes: lanes, tables: map[string]operand.Mem{}, late: map[*ir.Instruction]func([]uint32) string{}}
}

func (a *assembly) declare(name, argument string) {
	a.Function(name)
	a.Attributes(attr.NOSPLIT)
	a.SignatureExpr("func(arg *byte)")
	a.argument, a.structure, a.labels = a.GP64(), argument, 0
	a.uses, a.held = map[string]int{}, map[string]value{}
}

// machine returns the instruction set. If it is crowded, x86 reads each constant that is not hoisted from memory,
// instead of loading it into a register of its own.
func (a *assembly) machine(crowded bool) machine {
	if a.arch == "arm64" {
		return neon{a}
	}
	return &x86{a, crowded}
}

// hoist loads the constants that were chosen for the function, at its start.
func (a *assembly) hoist(load func(pattern []byte) value) {
	for _, pattern := range a.hoisted {
		a.held[pattern] = load([]byte(pattern))
	}
}

// use counts a use of a constant, and returns its register if it is hoisted.
func (a *assembly) use(pattern []byte) value {
	key := string(slices.Repeat(pattern, 16/len(pattern)))
	a.uses[key]++
	return a.held[key]
}

// fit writes a function with as many of its constants hoisted as the registers hold, those of the most uses first.
// avo cannot spill, so the number is found by trial.
func (a *assembly) fit(write func(m machine)) {
	try := func(hoisted []string) (uses map[string]int, spare int) {
		trial := newAssembly(a.arch, a.lanes)
		trial.hoisted = hoisted
		write(trial.machine(true))
		file := must(trial.Result())
		if compile.Execute(file) != nil {
			return trial.uses, -1
		}
		return trial.uses, a.spareVectors(file.Functions()[0])
	}
	uses, spare := try(nil)
	wanted := slices.SortedStableFunc(slices.Values(slices.Sorted(maps.Keys(uses))), func(a, b string) int { return uses[b] - uses[a] })
	for a.hoisted = wanted[:min(max(spare, 0), len(wanted))]; len(a.hoisted) > 0; a.hoisted = a.hoisted[:len(a.hoisted)-1] {
		if _, spare := try(a.hoisted); spare >= 0 {
			break
		}
	}
	write(a.machine(true))
	a.hoisted = nil
}

// spareVectors returns how many vector registers lie above those that a compiled function uses.
func (a *assembly) spareVectors(f *ir.Function) int {
	total, used := 32, 0
	if a.arch == "amd64" && a.lanes < 4 {
		total = 16
	}
	for _, i := range f.Instructions() {
		for _, op := range i.Operands {
			if r, ok := op.(reg.Physical); ok && r.Kind() == reg.KindVector {
				used = max(used, int(r.PhysicalIndex())+1)
			}
		}
	}
	return total - used
}

// field uses the offsets that the compiler gives in go_asm.h.
func (a *assembly) field(name string, offset int) operand.Mem {
	return operand.Mem{Symbol: operand.Symbol{Name: a.structure + "_" + name}, Base: a.argument, Disp: offset}
}

func (a *assembly) newLabel() operand.LabelRef {
	a.labels++
	return operand.LabelRef(fmt.Sprint("loop", a.labels))
}

// label puts a new label before the next instruction.
func (a *assembly) label() operand.LabelRef {
	name := a.newLabel()
	a.Label(string(name))
	return name
}

// table returns read-only data of the given size, which repeats a pattern.
func (a *assembly) table(size int, pattern []byte) operand.Mem {
	data := slices.Repeat(pattern, size/len(pattern))
	if _, known := a.tables[string(data)]; !known {
		a.tables[string(data)] = a.StaticGlobal(fmt.Sprint("constant", len(a.tables)))
		a.DataAttributes(attr.RODATA | attr.NOPTR)
		for word := range slices.Chunk(data, 8) {
			a.AppendDatum(operand.U64(binary.LittleEndian.Uint64(word)))
		}
	}
	return a.tables[string(data)]
}

// spell adds an instruction whose text is made once its registers are known: those written, then those read.
func (a *assembly) spell(written, read []value, text func(r []uint32) string) *ir.Instruction {
	i := &ir.Instruction{Opcode: "WORD", Operands: slices.Concat(written, read), Outputs: written, Inputs: read}
	a.Instruction(i)
	a.late[i] = text
	return i
}
