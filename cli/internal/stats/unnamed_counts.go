package stats

import (
	"fmt"
	"regexp"
	"slices"
)

// A table of counts may give its column of counts a name that we do not know. Read as one slot a row, it would show wrong loads.
// So a further column of numbers is refused, unless its name or its values show that it is something else.

var (
	// tokenNames are the usual names of a column that tells a trace's tokens apart.
	tokenNames = []string{"token", "position", "pos"}
	// likeCount matches the names of columns that may hold counts.
	likeCount = regexp.MustCompile(`(^|_)(counts?|cnt|loads?|hits|freq|frequency|usage|occurrences|tokens|slots|activations|selections)(_|$)|^(n|num|size|total)$`)
)

// shape is what the rows of a table have shown so far. Its zero value watches no column.
type shape struct {
	columns     []column // those that are not read, and start with a number
	keys        []int    // a group is neighbouring rows that agree in these columns
	first, last []string // rows
}

// column is what one column of numbers has shown.
type column struct {
	index           int
	value           int  // of the latest row, or 0 for a fraction
	text            bool // a cell is no number, so its values show nothing, and only its name and the loads count
	fractions, zero bool
	jumps           bool // it changed as no counter would, which goes up by one or back to its start
	rises           bool // it rose somewhere, so the table is not sorted by it from the highest down
	keeps, changes  bool // it kept, or changed, its value from one row of a group to the next
}

// newShape watches the rows under a header, unless a column count or slot says what a row is.
func newShape(h *header) (s shape) {
	if h.count != absent || h.find("slot") != absent {
		return s
	}
	known := []int{h.layer, h.expert, h.phase, h.step, h.find("rank")}
	for i, name := range h.names {
		if name != "" && !slices.Contains(known, i) {
			s.columns = append(s.columns, column{index: i})
		}
	}
	s.keys = slices.DeleteFunc(append(known, h.find(tokenNames...)), func(i int) bool { return i == absent || i == h.expert })
	return s
}

func (s *shape) add(cells []string) {
	if s.first == nil {
		s.first, s.columns = cells, slices.DeleteFunc(s.columns, func(c column) bool { return !isNumber(cells[c.index]) })
	}
	for i := range s.columns {
		c := &s.columns[i]
		inGroup := !slices.ContainsFunc(s.keys, func(key int) bool { return key != c.index && !s.repeats(cells, key) })
		if s.repeats(cells, c.index) {
			c.keeps = c.keeps || inGroup
		} else if !c.text {
			c.changes = c.changes || inGroup
			c.moveTo(cells[c.index], s.first[c.index])
		}
	}
	s.last = cells
}

// moveTo notes a cell that differs from the one above it.
func (c *column) moveTo(cell, first string) {
	value, err := whole(cell)
	c.text = err != nil && !isNumber(cell)
	c.fractions, c.zero = c.fractions || err != nil, c.zero || err == nil && value == 0
	if cell != first {
		c.jumps, c.rises = c.jumps || err != nil || value != c.value+1, c.rises || value > c.value
	}
	c.value = value
}

// repeats reports whether a row has the same cell in a column as the row above.
func (s *shape) repeats(cells []string, column int) bool {
	return s.last != nil && cells[column] == s.last[column]
}

// refuseUnnamedCounts returns an error if a column that is not read may hold counts.
func (t *trace) refuseUnnamedCounts() error {
	for _, c := range t.shape.columns {
		if t.rows > 1 && t.mayHoldCounts(c) {
			return fmt.Errorf(`it may hold counts: if they are in the column %q, name it "count"; if each row is one slot, add a column "slot"`, t.names[c.index])
		}
	}
	return nil
}

func (t *trace) mayHoldCounts(c column) bool {
	token, weight := t.find(tokenNames...), t.find("weight")
	ofSlots, varies := token != absent || weight != absent, !c.text && c.jumps && (c.changes || !c.keeps || !c.rises)
	most, even, full := t.coverage()
	switch {
	case likeCount.MatchString(t.names[c.index]) && (!ofSlots || varies):
		return true
	case !ofSlots && most == 1 && t.find("step", "rank") == absent: // each expert is listed once
		return true
	case !varies: // a counter, or a property of the token or step
		return false
	case t.numbersTokens(), c.fractions && token != absent && token != c.index:
		return false
	case most > 1 && !t.hasKeyBeside(c) && (!even || c.index == token || c.index == weight): // rows repeat, and nothing could tell their counts apart
		return false
	case c.fractions, c.zero: // sums, shares and counts of 0 come from a table that lists every expert
		return even && full
	}
	return true
}

// numbersTokens reports whether a column counts the tokens off, which only a trace does.
func (t *trace) numbersTokens() bool {
	return slices.ContainsFunc(t.shape.columns, func(c column) bool {
		return !c.text && !c.jumps && slices.Contains(tokenNames, idSuffix.ReplaceAllString(t.names[c.index], ""))
	})
}

// hasKeyBeside reports whether any column but c, the layer and the expert could say what a row's count is for.
func (t *trace) hasKeyBeside(c column) bool {
	for i, name := range t.names {
		fractions := slices.ContainsFunc(t.shape.columns, func(c column) bool { return c.index == i && c.fractions && !c.text })
		if name != "" && !fractions && !slices.Contains([]int{c.index, t.layer, t.expert}, i) {
			return true
		}
	}
	return false
}

// coverage returns the highest load, whether the experts that have slots have equally many within each layer, and whether most have any.
func (c *Counts) coverage() (highest int, even, full bool) {
	used, even := 0, true
	for _, counts := range c.layers {
		loads := slices.DeleteFunc(slices.Clone(counts[1:]), func(load int) bool { return load == 0 })
		if len(loads) > 0 {
			highest, even, used = max(highest, slices.Max(loads)), even && slices.Min(loads) == slices.Max(loads), used+len(loads)
		}
	}
	return highest, even, 2*used > len(c.layers)*c.seen
}
