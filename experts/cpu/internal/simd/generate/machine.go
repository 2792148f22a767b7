package main

import (
	"encoding/binary"
	"fmt"
	"math"
	"slices"

	"github.com/mmcloughlin/avo/attr"
	"github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/ir"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// value is a vector, in a register or in memory. It has one or more lanes of 16 bytes, which no operation mixes.
// A lane holds 16 bytes, 8 words, or 4 ints or floats.
type value = operand.Op

// machine is an instruction set, as the routines see it.
type machine interface {
	// begin starts a function whose one argument points to a struct of the given type, and end finishes it.
	begin(name, argument string)
	end()
	// field addresses a field of the argument.
	field(name string, offset int) operand.Mem

	integer(from operand.Mem) reg.Register
	save(to operand.Mem, r reg.Register)
	// advance adds a field or a constant.
	advance(r reg.Register, by operand.Op)
	// repeat runs a body, at least once, until it has counted a field down to 0.
	repeat(counter operand.Mem, body func())
	prefetch(at operand.Mem)
	// rows points to so many rows of a matrix.
	rows(first reg.Register, stride operand.Mem, count int) rows

	// load gives every lane the same 16 bytes, and loadFloat every float the same value. store writes one lane.
	load(from operand.Mem) value
	loadFloat(from operand.Mem) value
	store(to operand.Mem, v value)
	// constant repeats a pattern of bytes, and keep sets a value aside. Both spare a register if there are few.
	constant(pattern ...byte) value
	keep(v value) value
	zero() value

	apply(op operation, operands ...value) value
	shift(op shift, v value, bits int) value
	// update is apply with the result in place of the first operand.
	update(op operation, v, operand value)
	// addProduct adds a·b to the floats of sum, with one rounding.
	addProduct(sum, a, b value)
	// dot returns ints whose total in each lane is the dot product of the words of w and of the vectors at x.
	dot(w []value, x operand.Mem) value
	// spread fills each lane with its i-th float, and spreadHalf with the value of its i-th word, an F16.
	spread(v value, i int) value
	spreadHalf(v value, i int) value
	// halves returns the values of the first or of the last four F16s of each lane.
	halves(v value, part int) value
	// finish writes from + scale·total to consecutive floats, with the total of the floats of each lane of sum.
	finish(to, from operand.Mem, sum, scale value)
}

// rows is a place in some rows of a matrix.
type rows interface {
	// load gives each lane 16 bytes of another row, from the given one on.
	load(first, offset int) value
	advance(bytes int)
}

// operation has a mnemonic for x86, with any immediate operand, and an encoding for NEON.
type operation struct {
	x86       string
	immediate operand.Op
	neon      string
	encoding  uint32
}

var (
	and      = operation{"VANDPS", nil, "and.16b", 0x4e201c00}
	or       = operation{"VORPS", nil, "orr.16b", 0x4ea01c00}
	subWords = operation{"VPSUBW", nil, "sub.8h", 0x6e608400}
	addInts  = operation{"VPADDD", nil, "add.4s", 0x4ea08400}
	maxInts  = operation{"VPMAXSD", nil, "smax.4s", 0x4ea06400}
	add      = operation{"VADDPS", nil, "fadd.4s", 0x4e20d400}
	mul      = operation{"VMULPS", nil, "fmul.4s", 0x6e20dc00}
	div      = operation{"VDIVPS", nil, "fdiv.4s", 0x6e20fc00}
	toFloats = operation{"VCVTDQ2PS", nil, "scvtf.4s", 0x4e21d800}
	toInts   = operation{"VCVTPS2DQ", nil, "fcvtns.4s", 0x4e21a800}
	// A NaN in the second operand passes through these two.
	least = operation{"VMINPS", nil, "fmin.4s", 0x4ea0f400}
	most  = operation{"VMAXPS", nil, "fmax.4s", 0x4e20f400}
	// lookup picks bytes of the first operand by those of the second, where none gives 0.
	lookup = operation{"VPSHUFB", nil, "tbl.16b", 0x4e000000}
	// These take every other float or int of two operands, and all their ints as words.
	evens  = operation{"VSHUFPS", operand.U8(0x88), "uzp1.4s", 0x4e801800}
	odds   = operation{"VSHUFPS", operand.U8(0xdd), "uzp2.4s", 0x4e805800}
	narrow = operation{"VPACKSSDW", nil, "uzp1.8h", 0x4e401800}
)

const none = 0x80

// shift is an operation by a constant number of bits. NEON encodes them as origin + sign·bits.
type shift struct {
	x86, neon    string
	encoding     uint32
	origin, sign int
}

var (
	wordsLeft        = shift{"VPSLLW", "shl.8h", 0x4f005400, 16, 1}
	wordsRight       = shift{"VPSRLW", "ushr.8h", 0x6f000400, 32, -1}
	signedWordsRight = shift{"VPSRAW", "sshr.8h", 0x4f000400, 32, -1}
	intsLeft         = shift{"VPSLLD", "shl.4s", 0x4f005400, 32, 1}
)

func words(w uint16) []byte { return binary.LittleEndian.AppendUint16(nil, w) }

func ints(values ...int32) (pattern []byte) {
	for _, v := range values {
		pattern = binary.LittleEndian.AppendUint32(pattern, uint32(v))
	}
	return pattern
}

func floats(values ...float32) (pattern []byte) {
	for _, v := range values {
		pattern = binary.LittleEndian.AppendUint32(pattern, math.Float32bits(v))
	}
	return pattern
}

func at(r reg.Register, offset int) operand.Mem { return operand.Mem{Base: r, Disp: offset} }

// assembly is one file of it. avo allocates the registers, for NEON too.
type assembly struct {
	*build.Context
	lanes     int
	argument  reg.Register
	structure string
	labels    int
	tables    map[string]operand.Mem
	// late holds the text of the instructions that avo does not know, given the numbers of their registers.
	late map[*ir.Instruction]func(r []uint32) string
}

func newAssembly(lanes int) *assembly {
	return &assembly{Context: build.NewContext(), lanes: lanes, tables: map[string]operand.Mem{}, late: map[*ir.Instruction]func([]uint32) string{}}
}

func (a *assembly) declare(name, argument string) {
	a.Function(name)
	a.Attributes(attr.NOSPLIT)
	a.SignatureExpr("func(arg *byte)")
	a.argument, a.structure, a.labels = a.GP64(), argument, 0
}

// field uses the offsets that the compiler gives in go_asm.h.
func (a *assembly) field(name string, offset int) operand.Mem {
	return operand.Mem{Symbol: operand.Symbol{Name: a.structure + "_" + name}, Base: a.argument, Disp: offset}
}

func (a *assembly) label() operand.LabelRef {
	a.labels++
	name := fmt.Sprint("loop", a.labels)
	a.Label(name)
	return operand.LabelRef(name)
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
