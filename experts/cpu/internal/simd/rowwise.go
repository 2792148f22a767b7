package simd

import "github.com/moe/moe/experts/internal/host"

// span is the argument of the functions that pass once over a row: they read x and write y, in so many steps.
type span struct {
	x           *float32
	y           *byte
	other, rest *float32 // further rows, for the functions that need them
	steps       int
	parameters  [5]float32
	result      [3][4]float32
}

// Padded rounds a length up to what the functions on rows read and write. Their slices need that capacity.
func Padded(n int) int { return (n + 15) &^ 15 }

// spanOf returns the argument of a function that treats each value alone. It returns a value, which stays on the caller's stack.
func spanOf(y, x []float32, parameters ...float32) (s span) {
	n := Padded(len(y))
	s.x, s.y, s.steps = &x[:n][0], &bytesOf(y[:n])[0], n/16
	copy(s.parameters[:], parameters)
	return s
}

// AddScaled is [host.AddScaled].
func (l *Level) AddScaled(total []float32, weight float32, row []float32) {
	if !l.rowwise {
		host.AddScaled(total, weight, row[:len(total)])
		return
	}
	s := spanOf(total, row, weight)
	addScaledVector(&s)
}
