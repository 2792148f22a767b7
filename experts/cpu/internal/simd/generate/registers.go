package main

import (
	"errors"
	"maps"
	"slices"

	"github.com/mmcloughlin/avo/ir"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/pass"
	"github.com/mmcloughlin/avo/reg"
)

// compile is avo's pass.Compile with another allocator of registers. The functions here are long runs of instructions in
// nested loops, for which one scan is many times faster than avo's colouring, and needs the fewest registers.
var compile = pass.Concat(
	pass.Verify, pass.FunctionPass(pass.LabelTarget), pass.FunctionPass(allocate), pass.FunctionPass(pass.BindRegisters),
	pass.FunctionPass(pass.EnsureBasePointerCalleeSaved), pass.Func(pass.IncludeTextFlagHeader), pass.FunctionPass(pass.PruneSelfMoves),
)

// life is the first and the last instruction during which a register holds a value.
type life struct{ first, last int }

func lives(f *ir.Function) map[reg.ID]*life {
	all, instructions := map[reg.ID]*life{}, f.Instructions()
	for at, i := range instructions {
		for _, r := range i.Registers() {
			if all[r.ID()] == nil {
				all[r.ID()] = &life{first: at}
			}
			all[r.ID()].last = at
		}
		if !i.IsBranch {
			continue
		}
		top := slices.Index(instructions, f.LabelTarget[ir.Label(i.Operands[0].(operand.LabelRef))])
		for _, l := range all { // what a loop takes from outside must last for its next pass
			if l.first < top && l.last >= top {
				l.last = max(l.last, at)
			}
		}
	}
	maps.DeleteFunc(all, func(id reg.ID, _ *life) bool { return id.IsPhysical() })
	return all
}

// allocate gives each value the lowest register that is free when its life starts.
func allocate(f *ir.Function) error {
	all, busyUntil := lives(f), map[reg.ID]int{}
	f.Allocation = reg.NewEmptyAllocation()
	for _, id := range slices.SortedStableFunc(slices.Values(slices.Sorted(maps.Keys(all))), func(a, b reg.ID) int { return all[a].first - all[b].first }) {
		choices := usable[id.Kind()]
		i := slices.IndexFunc(choices, func(r reg.ID) bool { return busyUntil[r] <= all[id].first })
		if i < 0 {
			return errors.New(f.Name + " needs too many registers")
		}
		f.Allocation[id], busyUntil[choices[i]] = choices[i], max(all[id].last, all[id].first+1)
	}
	return nil
}

// usable lists the registers of each kind. The frame pointer comes last, since a function that uses it must save it.
var usable = func() map[reg.Kind][]reg.ID {
	kinds := map[reg.Kind][]reg.ID{}
	for _, r := range slices.Concat(reg.GeneralPurpose.Registers(), reg.Vector.Registers(), reg.Opmask.Registers()) {
		if !slices.Contains([]reg.ID{reg.RSP.ID(), reg.RBP.ID(), reg.K0.ID()}, r.ID()) && !slices.Contains(kinds[r.Kind()], r.ID()) {
			kinds[r.Kind()] = append(kinds[r.Kind()], r.ID())
		}
	}
	kinds[reg.KindGP] = append(kinds[reg.KindGP], reg.RBP.ID())
	return kinds
}()
