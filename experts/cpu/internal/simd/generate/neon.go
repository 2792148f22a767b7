package main

import (
	"fmt"

	"github.com/mmcloughlin/avo/ir"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// neon has one lane. Go's assembler lacks most of its arithmetic, so that is all encoded here. R16 is scratch.
type neon struct{ *assembly }

// text adds an instruction whose format takes the numbers of its registers.
func (n neon) text(format string, written []value, read ...value) *ir.Instruction {
	return n.spell(written, read, func(r []uint32) string {
		var numbers []any
		for _, number := range r {
			numbers = append(numbers, number)
		}
		return fmt.Sprintf(format, numbers...)
	})
}

// address formats memory, whose base is the instruction's register at the given place.
func address(m operand.Mem, place int) string {
	return fmt.Sprintf("%s(R%%[%d]d)", operand.Mem{Symbol: m.Symbol, Disp: m.Disp}.Asm(), place)
}

// encode adds an instruction with a destination and up to two sources. One that accumulates reads all three.
func (n neon) encode(name string, encoding uint32, to value, from ...value) value {
	n.spell([]value{to}, from, func(r []uint32) string {
		for i, number := range r[:min(len(r), 3)] {
			encoding |= number << []int{0, 5, 16}[i]
			name += fmt.Sprintf(" v%d", number)
		}
		return fmt.Sprintf("WORD $%#08x // %s", encoding, name)
	})
	return to
}

func (n neon) fetch(mnemonic, bank string, to reg.Register, from operand.Mem) reg.Register {
	n.text(mnemonic+" "+address(from, 2)+", "+bank+"%[1]d", []value{to}, from.Base)
	return to
}

func (n neon) put(mnemonic, bank string, to operand.Mem, from value) {
	n.text(mnemonic+" "+bank+"%[1]d, "+address(to, 2), nil, from, to.Base)
}

func (n neon) begin(name, argument string) {
	n.declare(name, argument)
	n.text("MOVD arg+0(FP), R%d", []value{n.argument})
	n.hoist(n.loadConstant)
}

func (n neon) end()                                  { n.RET() }
func (n neon) integer(from operand.Mem) reg.Register { return n.fetch("MOVD", "R", n.GP64(), from) }
func (n neon) save(to operand.Mem, r reg.Register)   { n.put("MOVD", "R", to, r) }
func (n neon) prefetch(at operand.Mem)               { n.text("PRFM "+address(at, 1)+", PLDL2KEEP", nil, at.Base) }

func (n neon) advance(r reg.Register, by operand.Op) {
	if field, ok := by.(operand.Mem); ok {
		by = n.integer(field)
	}
	if operand.IsRegister(by) {
		n.text("ADD R%[2]d, R%[1]d", []value{r}, by, r)
	} else {
		n.text("ADD "+by.Asm()+", R%[1]d", []value{r}, r)
	}
}

func (n neon) copyOf(r reg.Register) reg.Register {
	to := n.GP64()
	n.text("MOVD R%[2]d, R%[1]d", []value{to}, r)
	return to
}

func (n neon) countDown(count operand.Mem, body func()) { n.repeat(count, body) }

func (n neon) repeat(counter operand.Mem, body func()) {
	left, top := n.integer(counter), n.label()
	body()
	n.text("SUBS $1, R%[1]d", []value{left}, left)
	n.branch("BNE", top)
}

func (n neon) takeSteps(left reg.Register, steps int, body func()) {
	end, take := n.newLabel(), func() { n.text(fmt.Sprint("SUBS $", steps)+", R%[1]d", []value{left}, left) }
	take()
	n.branch("BLT", end)
	top := n.label()
	body()
	take()
	n.branch("BGE", top)
	n.Label(string(end))
	n.advance(left, operand.U32(steps))
}

func (n neon) branch(mnemonic string, to operand.LabelRef) {
	i := n.text(mnemonic+" "+to.Asm(), nil)
	i.Operands, i.IsBranch, i.IsConditional = []value{to}, true, true
}

// neonRows has a pointer to each row.
type neonRows struct {
	neon
	pointers []reg.Register
}

func (n neon) rows(first reg.Register, stride operand.Mem, count int) rows {
	r := neonRows{n, []reg.Register{first}}
	for i := range count - 1 {
		r.pointers = append(r.pointers, n.GP64())
		n.text("ADD R%[2]d, R%[3]d, R%[1]d", []value{r.pointers[i+1]}, n.integer(stride), r.pointers[i])
	}
	return r
}

func (r neonRows) load(first, offset int) value { return r.neon.load(at(r.pointers[first], offset)) }

func (r neonRows) loadHalves(first, offset int) []value {
	v := r.load(first, offset)
	return []value{r.halves(v), r.encode("fcvtl2.4s", 0x0e217800|highHalf, r.XMM(), v)}
}

func (r neonRows) loadFloat(offset int) value { return r.neon.loadFloat(at(r.pointers[0], offset)) }

func (r neonRows) loadHalf(offset, i int) value {
	return r.spread(r.halves(r.fetch("FMOVS", "F", r.XMM(), at(r.pointers[0], offset))), i)
}

func (r neonRows) loadEntry(table reg.Register, offset int) value {
	entry := r.fetch("MOVBU", "R", r.GP64(), at(r.pointers[0], offset))
	r.text("ADD R%[1]d<<2, R%[2]d, R%[1]d", []value{entry}, table, entry)
	return r.neon.loadFloat(at(entry, 0))
}

func (r neonRows) advance(by operand.Op) {
	for _, pointer := range r.pointers {
		r.neon.advance(pointer, by)
	}
}

func (n neon) load(from operand.Mem) value { return n.fetch("FMOVQ", "F", n.XMM(), from) }

func (n neon) loadFloat(from operand.Mem) value {
	return n.spread(n.fetch("FMOVS", "F", n.XMM(), from), 0)
}

func (n neon) store(to operand.Mem, v value) { n.put("FMOVQ", "F", to, v) }

func (n neon) loadWide(from operand.Mem) value   { return n.load(from) }
func (n neon) storeWide(to operand.Mem, v value) { n.store(to, v) }

func (n neon) constant(pattern ...byte) value {
	if held := n.use(pattern); held != nil {
		return held
	}
	return n.loadConstant(pattern)
}

func (n neon) loadConstant(pattern []byte) value {
	v := n.XMM()
	n.text("MOVD $"+n.table(16, pattern).Asm()+", R16; FMOVQ (R16), F%d", []value{v})
	return v
}

func (n neon) zero() value { return n.encode("movi.4s #0", 0x4f000400, n.XMM()) }

func (n neon) apply(op operation, operands ...value) value {
	return n.encode(op.neon, op.encoding, n.XMM(), operands...)
}

func (n neon) shift(op shift, v value, bits int) value {
	return n.encode(fmt.Sprintf("%s #%d", op.neon, bits), op.encoding|uint32(op.origin+op.sign*bits)<<16, n.XMM(), v)
}

func (n neon) update(op operation, v, operand value) { n.encode(op.neon, op.encoding, v, v, operand) }
func (n neon) addProduct(sum, a, b value)            { n.encode("fmla.4s", 0x4e20cc00, sum, a, b, sum) }

func (n neon) addProductTo(sum operand.Mem, a, b value) {
	total := n.loadWide(sum)
	n.addProduct(total, a, b)
	n.storeWide(sum, total)
}

func (n neon) spread(v value, i int) value {
	return n.encode(fmt.Sprintf("dup.4s [%d]", i), 0x4e040400|uint32(i)<<19, n.XMM(), v)
}

func (n neon) halves(v value) value { return n.encode("fcvtl.4s", 0x0e217800, n.XMM(), v) }

func (n neon) finish(to, from operand.Mem, sum, scale value) {
	for range 2 {
		sum = n.encode("faddp.4s", 0x6e20d400, n.XMM(), sum, sum)
	}
	result := n.fetch("FMOVS", "F", n.XMM(), from)
	n.addProduct(result, sum, scale)
	n.put("FMOVS", "F", to, result)
}
