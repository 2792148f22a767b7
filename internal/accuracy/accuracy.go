// Package accuracy holds the error limits that every device promises, and the rule that applies them.
package accuracy

import (
	"fmt"
	"math"

	"github.com/moe/moe/experts"
)

// rowSlack is how many times the limit one row may be off.
const rowSlack = 3

// MulMatIDLimit returns the limit of a grouped product with weights of type t, on a kind of device.
func MulMatIDLimit(kind string, t experts.Type) float64 { return limitsOf(kind, t).product }

// LayerLimit returns the limit of a whole layer with weights of type t, on a kind of device.
func LayerLimit(kind string, t experts.Type) float64 { return limitsOf(kind, t).layer }

// FP8LayerLimit returns the limit of a layer with F8E4M3 weights and FP8Activations, which host devices ignore.
func FP8LayerLimit(kind string) float64 {
	if kind == "reference" || kind == "cpu" {
		return LayerLimit(kind, experts.F8E4M3)
	}
	return 8e-2
}

type limits struct{ product, layer float64 }

func limitsOf(kind string, t experts.Type) limits {
	switch {
	case kind == "reference":
		return limits{1e-6, 1e-5}
	case t == experts.F16 || t == experts.BF16:
		return limits{5e-3, 1e-2}
	case t.Quantized():
		return limits{1e-2, 2.5e-2}
	}
	return limits{1e-5, 1e-4}
}

// Error describes a result that is outside its limit, by its worst row and that row's worst value.
type Error struct {
	Limit, Whole  float64
	BadRows, Rows int
	Row, Column   int
	RowError      float64
	Got, Want     float32
}

func (e *Error) Error() string { return e.Describe(fmt.Sprintf("row %d", e.Row)) }

// Describe returns the message, with the caller's own name for the worst row.
func (e *Error) Describe(row string) string {
	return fmt.Sprintf("%s, column %d: got %g, want %g; that row is off by %.2g, %d of %d rows by over %.2g, and the whole by %.2g (limit %.2g)",
		row, e.Column, e.Got, e.Want, e.RowError, e.BadRows, e.Rows, rowSlack*e.Limit, e.Whole, e.Limit)
}

// Check returns ‖got − want‖ / ‖want‖, and an [*Error] if that is over limit or if any row of rowLen values
// is off by over three times limit. A row that is shorter than the root-mean-square of want's nonzero rows is
// measured against that instead. A NaN or an infinity, on either side, counts as an infinite error.
func Check(got, want []float32, rowLen int, limit float64) (whole float64, err error) {
	switch {
	case len(got) != len(want):
		return math.Inf(1), fmt.Errorf("got %d values, want %d", len(got), len(want))
	case len(want) == 0:
		return 0, nil
	case rowLen < 1 || len(want)%rowLen != 0:
		return math.Inf(1), fmt.Errorf("%d values are not whole rows of %d", len(want), rowLen)
	}
	rows := make([]squares, len(want)/rowLen)
	var total squares
	computed := 0
	for i := range rows {
		rows[i] = squaresOf(got[i*rowLen:][:rowLen], want[i*rowLen:][:rowLen])
		total.miss += rows[i].miss
		total.size += rows[i].size
		if rows[i].size > 0 {
			computed++
		}
	}
	e := Error{Limit: limit, Whole: total.ratio(), Rows: len(rows)}
	for i, row := range rows {
		row.size = max(row.size, total.size/float64(max(computed, 1)))
		off := row.ratio()
		if off > rowSlack*limit {
			e.BadRows++
		}
		if off > e.RowError {
			e.Row, e.RowError = i, off
		}
	}
	if e.Whole <= limit && e.BadRows == 0 {
		return e.Whole, nil
	}
	got, want = got[e.Row*rowLen:][:rowLen], want[e.Row*rowLen:][:rowLen]
	e.Column = furthest(got, want)
	e.Got, e.Want = got[e.Column], want[e.Column]
	return e.Whole, &e
}

// squares holds ‖got − want‖² and ‖want‖². Values that are not finite make the first infinite and the second 0.
type squares struct{ miss, size float64 }

func squaresOf(got, want []float32) squares {
	var s squares
	for i, w := range want {
		d := float64(got[i]) - float64(w)
		s.miss += d * d
		s.size += float64(w) * float64(w)
	}
	if math.IsNaN(s.miss) {
		s.miss = math.Inf(1)
	}
	if math.IsNaN(s.size) || math.IsInf(s.size, 0) {
		s.size = 0
	}
	return s
}

func (s squares) ratio() float64 {
	if s.miss == 0 {
		return 0
	}
	return math.Sqrt(s.miss / s.size)
}

// furthest returns the first position at which got is furthest from want.
func furthest(got, want []float32) int {
	at, worst := 0, 0.0
	for i := range want {
		if miss := squaresOf(got[i:i+1], want[i:i+1]).miss; miss > worst {
			at, worst = i, miss
		}
	}
	return at
}
