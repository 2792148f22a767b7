package simd

import (
	"cmp"
	"math"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/experts/internal/host"
)

var infinity = float32(math.Inf(1))

// Activate is [host.Activate]. It may overwrite up.
func (l *Level) Activate(a experts.Activation, scale float32, gate, up []float32) {
	limit := cmp.Or(a.Limit, infinity)
	switch {
	case !l.vectorizes(a.Function):
		host.Activate(a, scale, gate, up)
		return
	case a == experts.Activation{Alpha: a.Alpha, Limit: a.Limit, Offset: a.Offset}: // the usual SwiGLU takes a single pass
		s := spanOf(gate, up, scale, limit, -limit, -cmp.Or(a.Alpha, 1), a.Offset)
		swigluVector(&s)
		return
	case a.LimitAfter:
		clamp(gate, scale, -infinity, infinity)
		applyFunction(a, gate)
		clamp(gate, 1, -infinity, limit)
	default:
		clamp(gate, scale, -infinity, limit)
		applyFunction(a, gate)
	}
	up = up[:len(gate)]
	clamp(up, scale, -limit, limit)
	softCap(up, a.UpCap)
	s := spanOf(gate, up, a.Offset)
	productVector(&s)
}

// ActivateUngated is [host.ActivateUngated].
func (l *Level) ActivateUngated(a experts.Activation, scale float32, values []float32) {
	if !l.vectorizes(a.Function) {
		host.ActivateUngated(a, scale, values)
		return
	}
	clamp(values, scale, -infinity, infinity)
	applyFunction(a, values)
}

// vectorizes reports whether applyFunction can run, and knows a function. Any that is added later starts in plain Go.
func (l *Level) vectorizes(f experts.Function) bool { return l.rowwise && f <= experts.Sigmoid }

// applyFunction is [experts.Activation.ApplyUngated] for each value.
func applyFunction(a experts.Activation, values []float32) {
	var room [MaxPanel]float32
	for ; len(values) > len(room); values = values[len(room):] {
		applyFunction(a, values[:len(room)])
	}
	factors := room[:len(values)]
	s := spanOf(factors, values, -cmp.Or(a.Alpha, 1))
	switch a.Function {
	case experts.SiLU:
		sigmoidVector(&s)
	case experts.GELU:
		normalVector(&s)
	case experts.GELUTanh:
		const slope = -2 * math.Sqrt2 / math.SqrtPi
		s.parameters[0], s.parameters[1] = slope, 0.044715*slope
		sigmoidVector(&s)
	case experts.ReLU:
		stepVector(&s)
	case experts.ReLU2:
		copy(factors, values)
		clamp(factors, 1, 0, infinity)
	case experts.Sigmoid:
		sigmoidVector(&s)
		copy(values, factors)
		return
	}
	softCap(values, a.GateCap)
	s = spanOf(values, factors)
	productVector(&s)
}

// clamp multiplies values by a scale, and brings them between two bounds. NaN passes.
func clamp(values []float32, scale, low, high float32) {
	s := spanOf(values, values, scale, low, high)
	clampVector(&s)
}

// softCap replaces each value v by c·tanh(v/c), unless c is 0.
func softCap(values []float32, c float32) {
	if c != 0 {
		s := spanOf(values, values, c, min(2/c, math.MaxFloat32))
		softCapVector(&s)
	}
}
