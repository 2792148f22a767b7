package stats

import (
	"fmt"
	"regexp"
	"slices"
)

// A table of counts may give its column of counts a name that we do not know. Read as one slot a row, it would show loads
// that are even, and wrong. This file tells such a table from a trace, by the names of its columns and the shape of its rows.

var (
	// tokenNames are columns that tell a trace's tokens apart, and slotNames are those that a table of counts has no use for.
	tokenNames = []string{"token", "position", "pos", "step"}
	slotNames  = []string{"token", "position", "pos", "weight"}
	// likeCount matches the names of columns that may hold counts.
	likeCount = regexp.MustCompile(`(^|_)(counts?|cnt|loads?|hits|freq|frequency|usage|occurrences|tokens|slots|activations|selections)(_|$)|^(n|num|len|size|total)$`)
)

// shape is what the rows of a table have shown so far. Its zero value has no columns to watch.
type shape struct {
	columns     []column // those that are not read, and have held only numbers
	keys        []int    // the columns that may set one group of counts off from the next
	first, last []string // rows
	lastExpert  int
	unsorted    bool // in some group, the experts do not ascend
}

// column is what one column of numbers has shown. A jump is a change that no counter of tokens or slots would make.
type column struct {
	index                           int
	fractions, jumps, jumpsInAGroup bool
}

// newShape watches the rows under a header, unless that says what a row is.
func newShape(h *header) (s shape) {
	if h.count != absent || h.find("slot") != absent {
		return s
	}
	s.keys = slices.DeleteFunc([]int{h.layer, h.phase, h.step, h.find("rank")}, func(i int) bool { return i == absent })
	for i, name := range h.names {
		if name != "" && i != h.expert && !slices.Contains(s.keys, i) {
			s.columns = append(s.columns, column{index: i})
		}
	}
	return s
}

func (s *shape) add(cells []string, expert int) {
	if s.columns = slices.DeleteFunc(s.columns, func(c column) bool { return !isNumber(cells[c.index]) }); len(s.columns) == 0 {
		return
	}
	if s.first == nil {
		s.first, s.last, s.lastExpert = cells, cells, expert-1
	}
	sameGroup := !slices.ContainsFunc(s.keys, func(i int) bool { return cells[i] != s.last[i] })
	s.unsorted = s.unsorted || sameGroup && expert <= s.lastExpert
	for i := range s.columns {
		c := &s.columns[i]
		cell, above := cells[c.index], s.last[c.index]
		value, err := whole(cell)
		previous, _ := whole(above)
		jump := cell != above && (err != nil || value != previous+1 && cell != s.first[c.index])
		c.fractions, c.jumps, c.jumpsInAGroup = c.fractions || err != nil, c.jumps || jump, c.jumpsInAGroup || jump && sameGroup
	}
	s.last, s.lastExpert = cells, expert
}

// refuseUnnamedCounts returns an error if a column that is not read may hold counts.
func (t *trace) refuseUnnamedCounts() error {
	if t.rows < 2 {
		return nil
	}
	rowsEach := t.evenLoad()
	ofSlots, ofTokens := t.find(slotNames...) != absent, t.find(tokenNames...) != absent
	for _, c := range t.shape.columns {
		name := t.names[c.index]
		named := !ofSlots && likeCount.MatchString(name)
		listsEachExpert := !ofSlots && rowsEach == 1 && t.find("step", "rank") == absent
		// Fractions beside a column of tokens are a trace's weights. Elsewhere they may be sums.
		even := rowsEach > 0 && c.jumps && (!c.fractions || !ofTokens)
		sorted := !t.shape.unsorted && c.jumpsInAGroup && !c.fractions
		if named || listsEachExpert || even || sorted {
			return fmt.Errorf(`it may hold counts: if they are in the column %q, name it "count"; if each row is one slot, add a column "slot"`, name)
		}
	}
	return nil
}

// evenLoad returns the highest load if, in each layer, all the experts that have slots have equally many. Otherwise it is 0.
func (c *Counts) evenLoad() (highest int) {
	for _, counts := range c.layers {
		most := slices.Max(append(counts[1:], 0))
		if slices.ContainsFunc(counts[1:], func(load int) bool { return load != 0 && load != most }) {
			return 0
		}
		highest = max(highest, most)
	}
	return highest
}
