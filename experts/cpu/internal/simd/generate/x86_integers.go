package main

import (
	"slices"

	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

var (
	// Each word is the sum of two products of bytes, unsigned ones of the first operand and signed ones of the second.
	byteProducts = operation{x86: "VPMADDUBSW"}
	subWords     = operation{x86: "VPSUBW"}
	// narrowWords takes the words of two operands as bytes.
	narrowWords = operation{x86: "VPACKSSWB"}
	// Each word is the high half of a signed product.
	highProducts = operation{x86: "VPMULHW"}
)

func (x *x86) pack(q []value) (w []value) {
	for _, pick := range []operation{evens, odds} {
		w = append(w, x.apply(narrow, x.apply(pick, q[0], q[1]), x.apply(pick, q[2], q[3])))
	}
	return w
}

func (x *x86) widen(codes value, signed bool) []value {
	if signed {
		return []value{x.apply(byteProducts, x.constant(1, 0), codes), x.shift(signedWordsRight, codes, 8)}
	}
	return []value{x.apply(and, codes, x.constant(0xff, 0)), x.shift(wordsRight, codes, 8)}
}

func (x *x86) multiplier(scales value, i int, kind signs) func(codes value) []value {
	high := x.apply(lookup, scales, x.constant(none, byte(i)))
	if kind == bothSigned { // each factor is the high byte of a word
		return func(codes value) []value {
			even, odd := x.shift(wordsLeft, codes, 8), x.apply(and, codes, x.constant(0, 0xff))
			return []value{x.apply(highProducts, even, high), x.apply(highProducts, odd, high)}
		}
	}
	low := x.shift(wordsRight, high, 8)
	return func(codes value) []value {
		if kind == unsignedScale {
			return []value{x.apply(byteProducts, low, codes), x.apply(byteProducts, high, codes)}
		}
		return []value{x.apply(byteProducts, codes, low), x.apply(byteProducts, codes, high)}
	}
}

// addWordProducts takes VNNI for granted with AVX-512.
func (x *x86) addWordProducts(sum, a, b value) value {
	if sum != nil && x.lanes == 4 {
		x.VPDPWSSD(b, a, sum)
		return sum
	}
	product := x.emit("VPMADDWD", x.vector(), b, a)
	if sum == nil {
		return product
	}
	x.update(addInts, sum, product)
	return sum
}

func (x *x86) negate(v, signs value) value {
	if x.lanes == 4 {
		set, result := x.K(), x.vector()
		x.VPTESTMB(x.constant(bitOfByte...), signs, set)
		x.VMOVUPS(v, result)
		x.VPSUBB(result, x.register(x.constant(0)), set, result)
		return result
	}
	// Each byte's bit is carried into its sign. VPSIGNB must not meet a 0.
	carried := x.apply(addBytes, x.apply(and, signs, x.constant(bitOfByte...)), x.constant(127, 126, 124, 120, 112, 96, 64, 1))
	return x.apply(operation{x86: "VPSIGNB"}, v, carried)
}

func (x *x86) gather(table reg.Register, indices value, entryBytes int) func(places []int) value {
	if x.lanes == 4 {
		return func(places []int) value {
			order := slices.Repeat([]byte{none}, 16)
			for n, place := range places {
				order[n*entryBytes], order[n*entryBytes+1] = byte(2*place), byte(2*place+1)
			}
			from := at(table, 0).Idx(x.register(x.apply(lookup, indices, x.constant(order...))), uint8(entryBytes))
			all, entries := x.K(), x.vector()
			x.KXNORW(reg.K0, reg.K0, all)
			x.VXORPS(entries, entries, entries)
			if entryBytes == 8 {
				x.VPGATHERQQ(from, all, entries)
			} else {
				x.VPGATHERDD(from, all, entries)
			}
			return entries
		}
	}
	// AVX2's gathers are slower than single loads on most processors.
	kept := x.AllocLocal(32)
	x.VMOVUPS(indices, kept)
	lane := func(indices operand.Mem, places []int) reg.VecVirtual {
		entries, index := x.XMM(), x.GP64()
		for n, place := range places {
			entry := x.GP64()
			switch {
			case n+1 < len(places) && n%2 == 0 && places[n+1] == place+1: // one load brings the next index too
				x.MOVL(indices.Offset(2*place), index.As32())
				x.MOVWQZX(index.As16(), entry)
			case n%2 == 1 && places[n-1] == place-1:
				x.SHRL(operand.U8(16), index.As32())
				entry = index
			default:
				x.MOVWQZX(indices.Offset(2*place), entry)
			}
			x.insertEntry(entries, n, table, entry, entryBytes)
		}
		return entries
	}
	return func(places []int) value {
		low, high := lane(kept, places), lane(kept.Offset(16), places)
		return x.emit("VINSERTI128", x.vector(), operand.U8(1), high, low.AsY())
	}
}

// gatherByBytes is AVX2's gather for indices that are bytes of the rows, at the given places from an offset on.
func (r x86Rows) gatherByBytes(table reg.Register, offset int, places []int, entryBytes int) value {
	lanes := []reg.VecVirtual{r.XMM(), r.XMM()}
	for n, place := range places {
		for row, entries := range lanes {
			r.insertEntry(entries, n, table, r.emit("MOVBQZX", r.GP64(), r.address(row, offset+place)), entryBytes)
		}
	}
	return r.emit("VINSERTI128", r.vector(), operand.U8(1), lanes[1], lanes[0].AsY())
}

// insertEntry loads an entry of a table into the n-th place of one lane. The first place clears the others.
func (x *x86) insertEntry(entries reg.VecVirtual, n int, table, index reg.Register, entryBytes int) {
	switch from := at(table, 0).Idx(index, uint8(entryBytes)); {
	case n == 0:
		x.emit(map[int]string{4: "VMOVD", 8: "VMOVQ"}[entryBytes], entries, from)
	case entryBytes == 8:
		x.VMOVHPS(from, entries, entries)
	default:
		x.VPINSRD(operand.U8(n), from, entries, entries)
	}
}
