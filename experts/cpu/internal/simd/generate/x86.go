package main

import (
	"fmt"
	"slices"

	"github.com/mmcloughlin/avo/ir"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// x86 is AVX2 with one or two lanes, or AVX-512 with four.
type x86 struct {
	*assembly
	crowded bool
}

func (x *x86) begin(name, argument string) {
	x.declare(name, argument)
	x.MOVQ(operand.NewParamAddr("arg", 0), x.argument)
	x.hoist(func(pattern []byte) value { return x.register(x.table(16*x.lanes, pattern)) })
}

func (x *x86) end() {
	x.VZEROUPPER()
	x.RET()
}

func (x *x86) vector() reg.VecVirtual {
	return map[int]func() reg.VecVirtual{1: x.XMM, 2: x.YMM, 4: x.ZMM}[x.lanes]()
}

// emit writes to a register, and takes its operands in the assembler's order.
func (x *x86) emit(mnemonic string, to reg.Register, operands ...value) reg.Register {
	x.Instruction(&ir.Instruction{Opcode: mnemonic, Operands: append(slices.Clone(operands), to), Inputs: operands, Outputs: []value{to}})
	return to
}

func (x *x86) register(v value) reg.VecVirtual {
	if r, ok := v.(reg.VecVirtual); ok {
		return r
	}
	r := x.vector()
	x.VMOVUPS(v, r)
	return r
}

func (x *x86) integer(from operand.Mem) reg.Register { return x.emit("MOVQ", x.GP64(), from) }
func (x *x86) save(to operand.Mem, r reg.Register)   { x.MOVQ(r, to) }
func (x *x86) copyOf(r reg.Register) reg.Register    { return x.emit("MOVQ", x.GP64(), r) }
func (x *x86) prefetch(at operand.Mem)               { x.PREFETCHT1(at) }

func (x *x86) advance(r reg.Register, by operand.Op) {
	x.Instruction(&ir.Instruction{Opcode: "ADDQ", Operands: []value{by, r}, Inputs: []value{by, r}, Outputs: []value{r}})
}

func (x *x86) repeat(count operand.Mem, body func())    { x.loop(x.integer(count), body) }
func (x *x86) countDown(count operand.Mem, body func()) { x.loop(count, body) }

func (x *x86) loop(counter operand.Op, body func()) {
	top := x.label()
	body()
	x.DECQ(counter)
	x.JNZ(top)
}

func (x *x86) takeSteps(left reg.Register, steps int, body func()) {
	end := x.newLabel()
	x.SUBQ(operand.U32(steps), left)
	x.JLT(end)
	top := x.label()
	body()
	x.SUBQ(operand.U32(steps), left)
	x.JGE(top)
	x.Label(string(end))
	x.advance(left, operand.U32(steps))
}

// x86Rows reaches four rows from each base.
type x86Rows struct {
	*x86
	bases          []reg.Register
	stride, thrice reg.Register
}

func (x *x86) rows(first reg.Register, stride operand.Mem, count int) rows {
	r := x86Rows{x, []reg.Register{first}, x.integer(stride), x.GP64()}
	x.LEAQ(at(r.stride, 0).Idx(r.stride, 2), r.thrice)
	for i := 0; 4*(i+1) < count; i++ {
		r.bases = append(r.bases, x.emit("LEAQ", x.GP64(), at(r.bases[i], 0).Idx(r.stride, 4)))
	}
	return r
}

func (r x86Rows) address(row, offset int) operand.Mem {
	from := at(r.bases[row/4], offset)
	return []operand.Mem{from, from.Idx(r.stride, 1), from.Idx(r.stride, 2), from.Idx(r.thrice, 1)}[row%4]
}

func (r x86Rows) load(first, offset int) value {
	v := r.vector()
	for lane := range r.lanes {
		if from := r.address(first+lane, offset); lane == 0 {
			r.emit(r.either("VBROADCASTF128", "VBROADCASTF32X4"), v, from)
		} else {
			r.emit(r.either("VINSERTF128", "VINSERTF32X4"), v, operand.U8(lane), from, v)
		}
	}
	return v
}

// loadHalves converts straight from memory on AVX2, which spares it two of the slow moves between lanes.
func (r x86Rows) loadHalves(first, offset int) []value {
	if r.lanes == 4 {
		packed := r.lowEightsFirst(r.load(first, offset))
		return []value{r.convertHalves(packed.AsY()), r.convertHalves(r.emit("VEXTRACTF64X4", r.YMM(), operand.U8(1), packed))}
	}
	a, b := r.convertHalves(r.address(first, offset)), r.convertHalves(r.address(first+1, offset))
	return []value{r.emit("VPERM2F128", r.vector(), operand.U8(0x20), b, a), r.emit("VPERM2F128", r.vector(), operand.U8(0x31), b, a)}
}

func (r x86Rows) loadFloat(offset int) value {
	return r.joinLanes(func(row int) value { return r.x86.loadFloat(r.address(row, offset)) })
}

func (r x86Rows) loadEntry(table reg.Register, offset int) value {
	return r.joinLanes(func(row int) value {
		return r.x86.loadFloat(at(table, 0).Idx(r.emit("MOVBQZX", r.GP64(), r.address(row, offset)), 4))
	})
}

// joinLanes takes each lane from its own row's vector, whose lanes are all alike.
func (r x86Rows) joinLanes(each func(row int) value) value {
	if r.lanes == 2 {
		return r.emit("VBLENDPS", r.vector(), operand.U8(0xf0), each(1), each(0))
	}
	pair := func(row int) value { return r.emit("VSHUFF32X4", r.vector(), operand.U8(0), each(row+1), each(row)) }
	return r.emit("VSHUFF32X4", r.vector(), operand.U8(0x88), pair(2), pair(0))
}

func (r x86Rows) loadHalf(offset, i int) value {
	if r.lanes == 4 {
		var order []byte
		for word := range 16 {
			order = append(order, words(uint16(word/4*8+i))...)
		}
		packed := r.vector()
		r.VPERMW(r.loadFloat(offset), r.register(r.table(64, order)), packed)
		return r.convertHalves(packed.AsY())
	}
	each := func(row int) value { return r.emit("VBROADCASTSS", r.XMM(), r.address(row, offset)) }
	both := r.emit("VBLENDPS", r.XMM(), operand.U8(0x0c), each(1), each(0))
	order := slices.Concat(slices.Repeat([]byte{byte(2 * i), byte(2*i + 1)}, 4), slices.Repeat([]byte{byte(8 + 2*i), byte(9 + 2*i)}, 4))
	return r.convertHalves(r.emit("VPSHUFB", r.XMM(), r.table(16, order), both))
}

func (r x86Rows) advance(by operand.Op) {
	for _, base := range r.bases {
		r.x86.advance(base, by)
	}
}

func (x *x86) either(avx2, avx512 string) string {
	if x.lanes == 4 {
		return avx512
	}
	return avx2
}

func (x *x86) load(from operand.Mem) value {
	if x.lanes == 1 {
		return x.register(from)
	}
	return x.emit(x.either("VBROADCASTF128", "VBROADCASTF32X4"), x.vector(), from)
}

func (x *x86) loadFloat(from operand.Mem) value { return x.emit("VBROADCASTSS", x.vector(), from) }
func (x *x86) store(to operand.Mem, v value)    { x.VMOVUPS(x.register(v).AsX(), to) }

func (x *x86) loadWide(from operand.Mem) value   { return x.register(from) }
func (x *x86) storeWide(to operand.Mem, v value) { x.VMOVUPS(x.register(v), to) }

func (x *x86) constant(pattern ...byte) value {
	if held := x.use(pattern); held != nil {
		return held
	}
	if x.crowded {
		return x.table(16*x.lanes, pattern)
	}
	return x.load(x.table(16, pattern))
}

func (x *x86) zero() value {
	v := x.vector()
	x.VXORPS(v, v, v)
	return v
}

func (x *x86) apply(op operation, operands ...value) value {
	if len(operands) == 2 {
		operands = []value{operands[1], x.register(operands[0])}
	}
	if op.immediate != nil {
		operands = append([]value{op.immediate}, operands...)
	}
	return x.emit(op.x86, x.vector(), operands...)
}

func (x *x86) shift(op shift, v value, bits int) value {
	return x.emit(op.x86, x.vector(), operand.U8(bits), x.register(v))
}

func (x *x86) update(op operation, v, operand value) { x.emit(op.x86, x.register(v), operand, v) }
func (x *x86) addProduct(sum, a, b value)            { x.VFMADD231PS(b, x.register(a), sum) }

func (x *x86) addProductTo(sum operand.Mem, a, b value) {
	x.VFMADD213PS(sum, x.register(b), a)
	x.storeWide(sum, a)
}

// addPairs is VDPBF16PS, which Go's assembler lacks: each float of sum gains two products of BF16s.
func (x *x86) addPairs(sum, a, b value) {
	x.spell([]value{sum}, []value{a, b, sum}, func(r []uint32) string {
		prefix := 0x62 | (^r[0]>>3&1<<7|^r[2]>>3&3<<5|^r[0]&16|2)<<8 | (^r[1]&15<<3|6)<<16 | (0x40|^r[1]>>4&1<<3)<<24
		return fmt.Sprintf("LONG $%#08x; WORD $%#04x // VDPBF16PS Z%d, Z%d, Z%d", prefix, 0x52|(0xc0|r[0]&7<<3|r[2]&7)<<8, r[2], r[1], r[0])
	})
}

func (x *x86) spread(v value, i int) value {
	return x.emit("VPSHUFD", x.vector(), operand.U8(0x55*i), v)
}

// lowEightsFirst puts the first eight bytes of every lane in the low half of a vector, and the last eight in its high half.
func (x *x86) lowEightsFirst(v value) reg.VecVirtual {
	packed := x.vector()
	if x.lanes == 2 {
		x.VPERMQ(operand.U8(0xd8), v, packed)
	} else {
		x.VPERMQ(v, x.register(x.table(64, ints(0, 0, 2, 0, 4, 0, 6, 0, 1, 0, 3, 0, 5, 0, 7, 0))), packed)
	}
	return packed
}

func (x *x86) halves(v value) value {
	switch x.lanes {
	case 1:
		return x.convertHalves(v)
	case 2:
		return x.convertHalves(x.lowEightsFirst(v).AsX())
	}
	return x.convertHalves(x.lowEightsFirst(v).AsY())
}

func (x *x86) convertHalves(from value) value { return x.emit("VCVTPH2PS", x.vector(), from) }

func (x *x86) finish(to, from operand.Mem, sum, scale value) {
	for _, swap := range []operand.U8{0xb1, 0x4e} {
		sum = x.apply(add, sum, x.emit("VPERMILPS", x.vector(), swap, sum))
	}
	totals, move := x.vector(), x.either("VMOVSD", "VMOVUPS")
	x.VPERMPS(sum, x.register(x.table(16*x.lanes, ints(0, 4, 8, 12))), totals)
	result := x.emit(move, x.XMM(), from)
	x.VFMADD231PS(totals.AsX(), x.register(scale).AsX(), result)
	x.Instruction(&ir.Instruction{Opcode: move, Operands: []value{result, to}, Inputs: []value{result, to}})
}
