package main

import (
	"fmt"

	"github.com/mmcloughlin/avo/reg"
)

// highHalf turns an instruction on the low half of its sources into that on their high half.
const highHalf = 1 << 30

// both applies an instruction to the low and to the high halves.
func (n neon) both(name string, encoding uint32, from ...value) []value {
	return []value{n.encode(name+".8h", encoding, n.XMM(), from...), n.encode(name+"2.8h", encoding|highHalf, n.XMM(), from...)}
}

func (n neon) pack(q []value) []value {
	return []value{n.apply(narrow, q[0], q[1]), n.apply(narrow, q[2], q[3])}
}

func (n neon) widen(codes value, signed bool) []value {
	if signed {
		return n.both("sxtl", 0x0f08a400, codes)
	}
	return n.both("uxtl", 0x2f08a400, codes)
}

func (n neon) multiplier(scales value, i int, _ signs) func(codes value) []value {
	scale := n.encode(fmt.Sprintf("dup.16b [%d]", i), 0x4e010400|uint32(i)<<17, n.XMM(), scales)
	return func(codes value) []value { return n.both("smull", 0x0e20c000, codes, scale) }
}

func (n neon) addWordProducts(sum, a, b value) value {
	if sum == nil {
		sum = n.encode("smull.4s", 0x0e60c000, n.XMM(), a, b)
	} else {
		n.encode("smlal.4s", 0x0e608000, sum, a, b, sum)
	}
	return n.encode("smlal2.4s", 0x0e608000|highHalf, sum, a, b, sum)
}

func (n neon) negate(v, signs value) value {
	set := n.encode("cmtst.16b", 0x4e208c00, n.XMM(), signs, n.constant(bitOfByte...))
	return n.encode("sub.16b", 0x6e208400, n.XMM(), n.apply(xor, v, set), set)
}

func (n neon) gather(table reg.Register, indices value, entryBytes int) func(places []int) value {
	size, shift := map[int]string{4: "S", 8: "D"}[entryBytes], entryBytes/4+1
	return func(places []int) value {
		entries := n.XMM()
		for j, place := range places {
			address := fmt.Sprintf("VMOV V%%[2]d.H[%d], R16; ADD R16<<%d, R%%[3]d, R16; ", place, shift)
			if j == 0 {
				n.text(address+"FMOV"+size+" (R16), F%[1]d", []value{entries}, indices, table)
			} else {
				n.text(address+fmt.Sprintf("VLD1 (R16), V%%[1]d.%s[%d]", size, j), []value{entries}, indices, table, entries)
			}
		}
		return entries
	}
}
