package mask

import (
	"fmt"
	"math"
	"slices"
)

// Table replaces each id by its entry: [Skip] bans an expert, and another id renumbers it.
type Table []int32

// Ban returns the table for ids in [0, experts) that drops the banned ones and keeps the rest.
func Ban(experts int, banned ...int) (Table, error) {
	if experts < 0 || experts > math.MaxInt32 {
		return nil, fmt.Errorf("a table cannot have %d ids", experts)
	}
	table := make(Table, experts)
	for id := range table {
		table[id] = int32(id)
	}
	for _, id := range banned {
		if id < 0 || id >= experts {
			return nil, fmt.Errorf("banned expert %d is not in [0, %d)", id, experts)
		}
		table[id] = Skip
	}
	return table, nil
}

// ID masks one id. An id without an entry becomes [Skip].
func (t Table) ID(id int32) int32 {
	if id < 0 || int(id) >= len(t) {
		return Skip
	}
	return t[id]
}

// Apply masks ids into dst. It refuses a table with an entry below [Skip], and then writes nothing.
func (t Table) Apply(dst, ids []int32) error {
	if err := sameLength(dst, ids); err != nil {
		return err
	}
	if id := slices.IndexFunc(t, func(entry int32) bool { return entry < Skip }); id >= 0 {
		return fmt.Errorf("table entry %d is %d, which is neither -1 nor an id", id, t[id])
	}
	for i, id := range ids {
		dst[i] = t.ID(id)
	}
	return nil
}
