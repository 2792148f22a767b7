package main

import (
	"encoding/binary"
	"math"
	"slices"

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
	copyOf(r reg.Register) reg.Register
	// advance adds a field, a register or a constant.
	advance(r reg.Register, by operand.Op)
	// repeat runs a body as often as a field says, which is at least once.
	repeat(count operand.Mem, body func())
	// countDown is repeat for a function that is short of registers. It leaves the field undefined.
	countDown(count operand.Mem, body func())
	// takeSteps runs a body for as long as so many steps can be taken from those that are left, which may be never.
	takeSteps(left reg.Register, steps int, body func())
	prefetch(at operand.Mem)
	// rows points to so many rows of a matrix.
	rows(first reg.Register, stride operand.Mem, count int) rows

	// load gives every lane the same 16 bytes, and loadFloat every float the same value. store writes one lane.
	load(from operand.Mem) value
	loadFloat(from operand.Mem) value
	store(to operand.Mem, v value)
	// loadWide and storeWide move a whole vector.
	loadWide(from operand.Mem) value
	storeWide(to operand.Mem, v value)
	// constant repeats a pattern of bytes.
	constant(pattern ...byte) value
	zero() value

	apply(op operation, operands ...value) value
	shift(op shift, v value, bits int) value
	// update is apply with the result in place of the first operand.
	update(op operation, v, operand value)
	// addProduct adds a·b to the floats of sum, with one rounding.
	addProduct(sum, a, b value)
	// addProductTo is addProduct for a whole vector of floats in memory. It overwrites a.
	addProductTo(sum operand.Mem, a, b value)
	// spread fills each lane with its i-th float.
	spread(v value, i int) value
	// halves returns the values of the first four F16s of each lane.
	halves(v value) value
	// finish writes from + scale·total to consecutive floats, with the total of the floats of each lane of sum.
	finish(to, from operand.Mem, sum, scale value)

	// Sixteen integers make two vectors of words, in an order that is the machine's own: on x86, those at even places
	// and then those at odd ones. pack makes them from four vectors of ints, and widen from one of bytes.
	pack(q []value) []value
	widen(codes value, signed bool) []value
	// multiplier is widen for signed bytes, times the i-th byte of scales.
	multiplier(scales value, i int, kind signs) func(codes value) []value
	// addWordProducts adds to each int of sum two products of words, and returns it. A nil sum starts a new one.
	addWordProducts(sum, a, b value) value
	// negate negates byte i of v if bit i%8 is set in byte i of signs.
	negate(v, signs value) value
	// gather returns what gives 16 bytes of a table's entries: those that the words of indices at the given places name.
	gather(table reg.Register, indices value, entryBytes int) func(places []int) value
}

// signs says which factors of a product of bytes may be negative. x86 is faster if one of them cannot.
type signs int

const (
	unsignedCodes signs = iota
	unsignedScale
	bothSigned
)

// bitOfByte has bit i%8 set in byte i.
var bitOfByte = []byte{1, 2, 4, 8, 16, 32, 64, 128}

// rows is a place in some rows of a matrix.
type rows interface {
	// load gives each lane 16 bytes of another row, from the given one on.
	load(first, offset int) value
	// loadHalves is load for eight F16s of each row. It returns the values of the first four, and those of the last four.
	loadHalves(first, offset int) []value
	// loadFloat fills each lane with four bytes of its row, and loadHalf with the value of their i-th F16.
	loadFloat(offset int) value
	loadHalf(offset, i int) value
	// loadEntry fills each lane with the float of a table that a byte of its row names.
	loadEntry(table reg.Register, offset int) value
	advance(by operand.Op)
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
	xor      = operation{"VXORPS", nil, "eor.16b", 0x6e201c00}
	addBytes = operation{"VPADDB", nil, "add.16b", 0x4e208400}
	addWords = operation{"VPADDW", nil, "add.8h", 0x4e608400}
	mulWords = operation{"VPMULLW", nil, "mul.8h", 0x4e609c00}
	addInts  = operation{"VPADDD", nil, "add.4s", 0x4ea08400}
	maxInts  = operation{"VPMAXSD", nil, "smax.4s", 0x4ea06400}
	add      = operation{"VADDPS", nil, "fadd.4s", 0x4e20d400}
	sub      = operation{"VSUBPS", nil, "fsub.4s", 0x4ea0d400}
	mul      = operation{"VMULPS", nil, "fmul.4s", 0x6e20dc00}
	div      = operation{"VDIVPS", nil, "fdiv.4s", 0x6e20fc00}
	toFloats = operation{"VCVTDQ2PS", nil, "scvtf.4s", 0x4e21d800}
	toInts   = operation{"VCVTPS2DQ", nil, "fcvtns.4s", 0x4e21a800}
	// These take unsigned bytes. The difference stops at 0, and the average rounds up.
	lessBytes    = operation{"VPSUBUSB", nil, "uqsub.16b", 0x6e202c00}
	averageBytes = operation{"VPAVGB", nil, "urhadd.16b", 0x6e201400}
	// These take turns between two operands, by bytes, words, ints or eights of bytes, from the low or the high half of each lane.
	zipLowBytes   = operation{"VPUNPCKLBW", nil, "zip1.16b", 0x4e003800}
	zipHighBytes  = operation{"VPUNPCKHBW", nil, "zip2.16b", 0x4e007800}
	zipLowWords   = operation{"VPUNPCKLWD", nil, "zip1.8h", 0x4e403800}
	zipHighWords  = operation{"VPUNPCKHWD", nil, "zip2.8h", 0x4e407800}
	zipLowInts    = operation{"VPUNPCKLDQ", nil, "zip1.4s", 0x4e803800}
	zipHighInts   = operation{"VPUNPCKHDQ", nil, "zip2.4s", 0x4e807800}
	zipLowHalves  = operation{"VPUNPCKLQDQ", nil, "zip1.2d", 0x4ec03800}
	zipHighHalves = operation{"VPUNPCKHQDQ", nil, "zip2.2d", 0x4ec07800}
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
	signedIntsRight  = shift{"VPSRAD", "sshr.4s", 0x4f000400, 64, -1}
	intsLeft         = shift{"VPSLLD", "shl.4s", 0x4f005400, 32, 1}
)

// byHalves repeats one pattern over the first eight bytes of a lane, and another over the last eight.
func byHalves(first, last []byte) []byte {
	return append(slices.Repeat(first, 8/len(first)), slices.Repeat(last, 8/len(last))...)
}

func words(values ...uint16) (pattern []byte) {
	for _, v := range values {
		pattern = binary.LittleEndian.AppendUint16(pattern, v)
	}
	return pattern
}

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

// symbol is an operand that the assembler works out. avo passes the text of a label through as it is.
type symbol = operand.LabelRef

// moved returns what memory holds, plus an amount.
func moved(m machine, from operand.Mem, by operand.Op) reg.Register {
	r := m.integer(from)
	m.advance(r, by)
	return r
}

// increase adds to a field.
func increase(m machine, field string, by operand.Op) {
	m.save(m.field(field, 0), moved(m, m.field(field, 0), by))
}

// prefetcher spreads the prefetches of a loop's body over it. They start at the field ahead, which then moves by the field pace.
type prefetcher struct {
	machine         machine
	pointer         reg.Register
	bytes           int // of one pass through the body
	wanted, fetched int
}

func newPrefetcher(m machine, bytes int) prefetcher {
	return prefetcher{machine: m, pointer: m.integer(m.field("ahead", 0)), bytes: bytes}
}

// cover prefetches so many more bytes.
func (p *prefetcher) cover(bytes int) {
	for p.wanted = min(p.wanted+bytes, p.bytes); p.fetched < p.wanted; p.fetched += 64 {
		p.machine.prefetch(at(p.pointer, p.fetched))
	}
}

// restart begins another loop, whose body covers so many bytes.
func (p *prefetcher) restart(bytes int) { p.bytes, p.wanted, p.fetched = bytes, 0, 0 }

// next moves on by so many steps, a power of two.
func (p *prefetcher) next(steps int) {
	if steps == 1 {
		p.machine.advance(p.pointer, p.machine.field("pace", 0))
		return
	}
	pace := p.machine.integer(p.machine.field("pace", 0))
	for ; steps > 1; steps /= 2 {
		p.machine.advance(pace, pace)
	}
	p.machine.advance(p.pointer, pace)
}
