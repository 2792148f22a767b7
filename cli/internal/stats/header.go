package stats

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// absent is the position of a column that a header lacks.
const absent = -1

var (
	notInName = regexp.MustCompile(`[^\pL\pN]+`)
	idSuffix  = regexp.MustCompile(`_?(id|idx|index)$`)

	countNames = []string{"count", "counts", "load"}
)

// header is the names of a trace's columns, in lower case, and the positions of those that are read.
type header struct {
	separator
	names                             []string
	layer, expert, count, phase, step int
	indented                          bool // the line starts with a space
}

// parseHeader returns nil unless one of the separators finds the columns layer and expert in the line.
func parseHeader(line string) *header {
	if !strings.Contains(strings.ToLower(line), "expert") {
		return nil
	}
	for _, s := range separators {
		cells, err := s.parse(line)
		if err != nil {
			continue
		}
		h := &header{separator: s, indented: strings.HasPrefix(line, " ")}
		for _, cell := range cells {
			h.names = append(h.names, columnName(cell))
		}
		for len(h.names) > 0 && h.names[len(h.names)-1] == "" {
			h.names = h.names[:len(h.names)-1]
		}
		if h.locate(); h.layer != absent && h.expert != absent {
			return h
		}
	}
	return nil
}

// locate finds the columns that are read.
func (h *header) locate() {
	h.layer, h.expert, h.count, h.phase, h.step = h.find("layer"), h.find("expert"), h.find(countNames...), h.find("phase"), h.find("step")
}

// withRowNumbers returns the header with a first column that has no name, if the first row starts with a number that the header has
// no cell for. R's write.table quotes that number, and pandas' to_string indents the header above it. Otherwise it returns h.
func (h *header) withRowNumbers(line string) *header {
	wider := *h
	wider.names = slices.Concat([]string{""}, h.names)
	wider.locate()
	marked := h.indented && h.separator == ' ' || strings.HasPrefix(line, `"`)
	if cells, err := h.parse(line); marked && err == nil && !h.spans(cells) && wider.isRow(line) && isNumber(cells[0]) {
		return &wider
	}
	return h
}

func columnName(cell string) string {
	return strings.Trim(notInName.ReplaceAllString(strings.ToLower(plain(cell)), "_"), "_")
}

// find returns the column with the first of the names that has one. It takes layer_id for layer, if there is no layer itself.
func (h *header) find(names ...string) int {
	for _, name := range names {
		if i := slices.Index(h.names, name); i != absent {
			return i
		}
		if i := slices.IndexFunc(h.names, func(own string) bool { return idSuffix.ReplaceAllString(own, "") == name }); i != absent {
			return i
		}
	}
	return absent
}

// validate refuses a header that names a column twice, if that column is read.
func (h *header) validate() error {
	for _, column := range []int{h.layer, h.expert, h.count, h.phase} {
		if column != absent && slices.Contains(h.names[column+1:], h.names[column]) {
			return fmt.Errorf("the header has the column %q twice", h.names[column])
		}
	}
	return nil
}

// spans reports whether a row has a cell for each column, and nothing beyond them.
func (h *header) spans(cells []string) bool {
	return len(cells) >= len(h.names) && !slices.ContainsFunc(cells[len(h.names):], hasContent)
}

// isRow reports whether a line is a row of data when its quotes are taken as ordinary characters.
func (h *header) isRow(line string) bool {
	cells := h.split(line)
	return h.spans(cells) && isNumber(cells[h.layer]) && isNumber(cells[h.expert])
}

// hasContent is false for a blank cell, and for one that only draws a rule or a Markdown fence.
func hasContent(cell string) bool { return strings.Trim(cell, " \t\u00a0-=:`") != "" }
