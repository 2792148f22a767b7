package parity

import (
	"context"
	"fmt"
	"math"
	"slices"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/accuracy"
)

// outcome is the port's output beside what it should be.
type outcome struct {
	got, want []float32
	hidden    int
	errs      []float64 // of each row
	rms       float64
}

// compareOutput judges the output of a port that computes in a type, and sets the limit that it applied.
// Only if the routing was right does it look for a cause.
func (c *comparison) compareOutput(ctx context.Context, layer *Replayer, precision experts.Type, routedRight bool) (Stage, error) {
	// A port may round only its result. A known mistake that is smaller than rounding every step then still shows.
	limits := []float64{c.Output}
	if c.Output == 0 {
		limits = slices.Compact([]float64{max(c.promised, rounding(precision)), max(c.promised, roundingLimit(precision, c.plan))})
	}
	c.Output = limits[len(limits)-1]
	if c.port.Output == nil {
		return Stage{Name: "output", Verdict: Absent}, nil
	}
	want, err := c.expected(ctx, layer, routedRight)
	if err != nil {
		return Stage{}, err
	}
	o := c.outcome(want)
	var stage Stage
	for _, c.Output = range limits {
		if stage = o.judge(c.Output); stage.Verdict != Fault {
			return stage, nil
		}
		if routedRight {
			if stage.Cause, err = c.explainOutput(ctx, o, stage.Tokens); stage.Cause != "" || err != nil {
				return stage, err
			}
		}
	}
	if routedRight {
		stage.Cause = o.appearance(stage.Tokens, c.Output)
	}
	return stage, nil
}

// outcome measures the port's rows. A token whose scores hold a NaN is right if its row holds one too.
func (c *comparison) outcome(want []float32) outcome {
	o := outcome{got: slices.Clone(c.port.Output), want: want, hidden: c.port.Hidden}
	for t, token := range c.tokens {
		switch got, want := row(o.got, t, o.hidden), row(o.want, t, o.hidden); {
		case token.spoiled() && slices.ContainsFunc(got, isNaN):
			clear(got)
			clear(want)
		case token.spoiled():
			want[0] = float32(math.NaN())
		}
	}
	o.errs, o.rms = accuracy.Rows(o.got, o.want, o.hidden)
	return o
}

func (o outcome) judge(limit float64) Stage {
	stage, worst := Stage{Name: "output", Verdict: Match}, slices.Max(o.errs)
	bar := limit
	switch {
	case worst > accuracy.RowSlack*limit: // where a few rows stand out, the others' noise is not the fault
		bar *= accuracy.RowSlack
	case o.rms <= limit:
		stage.Detail = fmt.Sprintf("rows are off by %.2g, and the worst by %.2g (limits %.2g and %.2g)", o.rms, worst, limit, accuracy.RowSlack*limit)
		return stage
	}
	for t, off := range o.errs {
		if off > bar || off == worst {
			stage.fault(t, func() string {
				return fmt.Sprintf("its row is off by %.2g, and the rows' root-mean-square is %.2g (limit %.2g)", off, o.rms, limit)
			})
		}
	}
	return stage
}

// What quantizing a layer's weights does to its output.
const (
	mostQuantizationError = 0.5  // that of two or three bits a weight
	errorOfFourBits       = 0.15 // and each further bit halves it
)

// appearance describes a difference that no known mistake reproduces, if it has a telling form.
func (o outcome) appearance(faulty []int, limit float64) string {
	all := func(values []float32, test func([]float32) bool) bool {
		return !slices.ContainsFunc(faulty, func(t int) bool { return !test(row(values, t, o.hidden)) })
	}
	switch {
	case all(o.want, func(want []float32) bool { return slices.ContainsFunc(want, isNaN) }):
		return "a NaN in the input is hidden, but the token's output must be NaN"
	case all(o.got, func(got []float32) bool { return slices.ContainsFunc(got, isNaN) }):
		return "these tokens' rows hold a NaN"
	case all(o.got, isZero):
		return "these tokens' rows are zero"
	case o.rms > limit && o.isNoise(): // within the limit, the noise is only rounding, and a few rows are at fault
		return fmt.Sprintf("no known mistake gives this, but it looks like quantization to about %.0f bits: an even noise on every row. "+
			"If the port quantizes, check it against the quantized checkpoint, or raise --output-limit", 4-math.Log2(o.rms/errorOfFourBits))
	}
	return ""
}

func isZero(row []float32) bool {
	return !slices.ContainsFunc(row, func(v float32) bool { return v != 0 })
}

// isNoise reports whether the difference is spread over the rows and the columns, and does not follow the output itself.
func (o outcome) isNoise() bool {
	if !(o.rms < mostQuantizationError) {
		return false
	}
	lengths, computed := accuracy.Yardsticks(o.want, o.hidden)
	columns, along := make([]float64, o.hidden), 0.0
	for i, want := range o.want {
		if length := lengths[i/o.hidden]; length > 0 {
			miss := float64(o.got[i]-want) / length
			columns[i%o.hidden] += miss * miss
			along += miss * float64(want) / length / float64(computed)
		}
	}
	evenRows, evenColumns := median(o.errs) > o.rms/2, median(columns)*float64(o.hidden) > o.rms*o.rms*float64(computed)/8
	return evenRows && evenColumns && math.Abs(along) < o.rms/3
}
