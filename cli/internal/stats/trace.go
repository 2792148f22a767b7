package stats

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/moe/moe/router"
)

// The phases of a trace. AnyPhase keeps every row.
const (
	AnyPhase = iota - 1
	Prefill
	Decode
)

var (
	declaration = regexp.MustCompile(`\bn_expert=(\d+)`)
	totalLabel  = regexp.MustCompile(`(?i)^\s*(grand )?total\s*$`)
)

// row is the cells of a trace that are read. The phase is Decode and the step 0 unless they are asked for and given.
type row struct{ layer, expert, count, phase, step int }

// trace reads a table with the columns layer and expert. Each row is one slot or, with a column count, that many.
type trace struct {
	Counts
	*header
	lines *lineReader
	only  int // the phase whose rows count
	// each, if set, is called with every row, which then has its phase and step.
	each func(row) error

	rows  int
	shape shape
	sum   row // of the rows so far
	// totalsLine is the line of the latest row, if that row is labelled Total and holds the sums of those above it.
	totalsLine int
}

func (t *trace) read(ctx context.Context, text io.Reader) error {
	t.lines = newLineReader(text)
	if err := t.readPreamble(); err != nil {
		return err
	}
	t.shape = newShape(t.header)
	for line, ok := t.lines.next(); ok; line, ok = t.lines.next() {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		at := t.lines.number
		if err := t.readLine(line); err != nil {
			if cause := t.lines.err(); cause != nil { // the text broke off inside this row
				return cause
			}
			return fmt.Errorf("line %d: %w", at, err)
		}
	}
	if err := t.lines.err(); err != nil {
		return err
	}
	if t.totalsLine > 0 {
		return fmt.Errorf("line %d: it seems to hold the totals of the columns, not a slot: delete it", t.totalsLine)
	}
	return t.refuseUnnamedCounts()
}

// readPreamble reads up to the first row, past titles, comments and the header. The header is the last line there that names
// both columns, since a title may do so too. It may be a comment, as numpy writes it, unless a plain line has named them.
func (t *trace) readPreamble() error {
	var first, latest string // of the lines that are neither blank nor comments
	stray := 0               // the number of such a line below the header
	for line, ok := t.lines.peek(); ok; line, ok = t.lines.peek() {
		content := strings.Trim(line, "\",; \t") // a spreadsheet quotes and pads comments
		isText := content != "" && content[0] != '#'
		named := parseHeader(strings.TrimPrefix(line, "# "))
		if t.header != nil && named == nil {
			if t.header = t.withRowNumbers(line); t.isRow(line) || t.separator != ' ' && content != "" && !t.isComment(line) {
				break
			}
		}
		t.lines.next()
		if err := t.readDeclaration(content); err != nil {
			return fmt.Errorf("line %d: %w", t.lines.number, err)
		}
		switch {
		case named != nil && named.isRow(latest):
			return fmt.Errorf("line %d: the header has rows of data above it", t.lines.number)
		case named != nil && (isText || t.header == nil || latest == ""):
			t.header, stray = named, 0
		case isText && t.header != nil:
			stray = cmp.Or(stray, t.lines.number)
		}
		if isText {
			first, latest = cmp.Or(first, line), line
		}
	}
	switch err := t.lines.err(); {
	case strings.Contains(first, "\x00") && t.header == nil:
		return errors.New("it is not text in UTF-8, or in UTF-16 with a byte-order mark: save a workbook as CSV, and give a file of tensors by its path, not gzipped")
	case err != nil:
		return err
	case t.header == nil && first == "":
		return errNoSlots
	case t.header == nil:
		return fmt.Errorf("it has no header with the columns layer and expert: it starts with %.80q", first)
	case stray > 0:
		return fmt.Errorf("line %d: it is not a row of the columns %.80q", stray, strings.Join(t.names, " "))
	case t.only != AnyPhase && t.phase == absent:
		return errors.New(`--phase needs the column "phase", which the header lacks`)
	}
	return t.validate()
}

func (t *trace) readDeclaration(line string) (err error) {
	if match := declaration.FindStringSubmatch(line); match != nil {
		if t.Declared, err = strconv.Atoi(match[1]); err != nil || t.Declared < 1 || t.Declared > router.MaxExperts {
			return fmt.Errorf("n_expert is %s, want 1 to %d", match[1], router.MaxExperts)
		}
	}
	return nil
}

// readLine reads a line below the header.
func (t *trace) readLine(line string) error {
	if t.isComment(line) {
		return nil
	}
	cells, err := t.cells(line)
	if err != nil || !slices.ContainsFunc(cells, hasContent) {
		return err
	}
	r, err := t.parseRow(cells)
	switch again := err != nil && t.repeats(line); {
	case again, err != nil && min(t.layer, t.expert) == 0 && totalLabel.MatchString(cells[0]): // files that were joined, and the sum under a table of counts
		return nil
	case err != nil:
		return err
	}
	t.shape.add(cells)
	if t.totalsLine = 0; t.rows > 1 && r.layer == t.sum.layer && r.expert == t.sum.expert && totalLabel.MatchString(cells[0]) {
		t.totalsLine = t.lines.number
	}
	t.rows, t.sum.layer, t.sum.expert, t.lines.pending = t.rows+1, t.sum.layer+r.layer, t.sum.expert+r.expert, 0
	if t.only != AnyPhase && r.phase != t.only {
		return nil
	}
	if err := t.Add(r.layer, r.expert, r.count); err != nil || t.each == nil {
		return err
	}
	return t.each(r)
}

// isComment tells a comment from a row whose first cell, such as a token's text, starts with #. Only the row has a cell
// that is a number.
func (t *trace) isComment(line string) bool {
	if !strings.HasPrefix(strings.TrimLeft(line, "\ufeff\" "), "#") {
		return false
	}
	cells, err := t.parse(line)
	if err != nil || t.separator == ' ' && len(cells) != len(t.names) {
		return !t.isRow(line)
	}
	return !slices.ContainsFunc(cells[1:], isNumber)
}

// cells cuts the row that starts with a line. An open quote carries the row on to the next lines, unless the lines are
// rows as they stand: then the writer did not quote at all, and the quote is a token's text.
func (t *trace) cells(line string) ([]string, error) {
	cells, err := t.parse(line)
	if err == nil {
		return cells, nil
	}
	open := strings.Count(line, `"`)%2 == 1
	if next, more := t.lines.peek(); t.isRow(line) && (!open || !more || t.isRow(next)) {
		return t.split(line), nil
	}
	parts := []string{line}
	for open {
		next, more := t.lines.next()
		if !more {
			return nil, errors.New("a quote is never closed")
		}
		parts, open = append(parts, next), strings.Count(next, `"`)%2 == 0
	}
	return t.parse(strings.Join(parts, "\n"))
}

// repeats reports whether a line is the header again.
func (t *trace) repeats(line string) bool {
	again := parseHeader(strings.TrimPrefix(line, "\ufeff"))
	return again != nil && slices.Equal(again.names, t.names)
}

func (t *trace) parseRow(cells []string) (r row, err error) {
	if !t.spans(cells) {
		return r, fmt.Errorf("it has %d fields, and the header has %d", len(cells), len(t.names))
	}
	read := func(column, otherwise int, parse func(string) (int, error)) int {
		if column == absent || err != nil {
			return otherwise
		}
		n, failure := parse(cells[column])
		if failure != nil {
			err = fmt.Errorf("%s is %.40q, %w", t.names[column], cells[column], failure)
		}
		return n
	}
	r = row{layer: read(t.layer, 0, whole), expert: read(t.expert, 0, whole), count: read(t.count, 1, t.parseCount), phase: Decode}
	if t.only != AnyPhase || t.each != nil {
		r.phase = read(t.phase, Decode, parsePhase)
	}
	if t.each != nil {
		r.step = read(t.step, 0, whole)
	}
	return r, err
}

func parsePhase(cell string) (int, error) {
	switch strings.ToLower(strings.TrimSpace(cell)) {
	case "prefill":
		return Prefill, nil
	case "decode":
		return Decode, nil
	}
	n, err := whole(cell)
	if err != nil {
		err = errors.New("want prefill or 0, or decode or 1")
	}
	return n, err
}
