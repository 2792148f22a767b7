package host

import (
	"cmp"
	"fmt"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/mask"
)

// slotIDs is a dense copy of an operation's ids, [T, slots], and the first bad value that it met.
type slotIDs struct {
	ids   []int32
	slots int
	fault error
}

// admit turns the id at place i into -1 unless it is in valid, and then returns the error for it.
func (s *slotIDs) admit(i int, valid mask.Range) error {
	id := s.ids[i]
	if id == mask.Skip || valid.ID(id) != mask.Skip {
		return nil
	}
	s.ids[i] = mask.Skip
	return &mask.IDError{Token: i / s.slots, Slot: i % s.slots, ID: id, Valid: valid}
}

// check admits the ids of the tokens from lo to hi.
func (s *slotIDs) check(lo, hi int, valid mask.Range) {
	for i := lo * s.slots; i < hi*s.slots; i++ {
		s.fault = cmp.Or(s.fault, s.admit(i, valid))
	}
}

// limit applies a table, if there is one, and then a capacity. Only the entries that are used are checked.
func (s *slotIDs) limit(table mask.Table, capacity int) error {
	if table != nil {
		for i, id := range s.ids {
			s.ids[i] = table.ID(id)
			if err := s.admit(i, mask.Range{Hi: int32(len(table))}); err != nil && s.fault == nil {
				s.fault = fmt.Errorf("table entry %d: %w", id, err)
			}
		}
	}
	if capacity == 0 {
		return nil
	}
	return mask.Capacity(capacity).Apply(s.ids, s.ids)
}

func (q *queue) Mask(dst, ids experts.Buffer, m experts.Mask) error {
	var o opener
	s := slotIDs{ids: o.ints(ids), slots: ids.Dim(1)}
	out, keep, table := o.view(dst), mask.Tokens(o.ints(m.Keep)), o.ints(m.Table)
	if o.err != nil {
		return o.err
	}
	s.check(0, ids.Dim(0), mask.Range{Hi: int32(m.Experts)})
	if keep != nil {
		if err := keep.Apply(s.ids, s.ids); err != nil {
			return err
		}
	}
	if err := s.limit(table, m.Capacity); err != nil {
		return err
	}
	if m.Range != nil {
		if err := m.Range.Apply(s.ids, s.ids); err != nil {
			return err
		}
	}
	out.storeIDs(s.ids, s.slots)
	return s.fault
}
