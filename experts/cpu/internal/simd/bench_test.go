package simd

import (
	"fmt"
	"testing"

	"github.com/moe/moe/experts"
)

// BenchmarkKernels multiplies one panel, which stays in the cache, on one thread.
func BenchmarkKernels(b *testing.B) {
	const rows, cols = 32, 2048
	for _, level := range Levels {
		for _, t := range append(tuned, experts.IQ4_XS) {
			for _, tokens := range []int{1, 2, 4, 24} {
				b.Run(fmt.Sprintf("%s/%v/%d", level.Name, t, tokens), func(b *testing.B) {
					m, _ := weightsOf(b, level, t, rows, cols)
					var s Scratch
					in, inputs := inputOf(&s, m.Forms(), cols, gaussian(2, tokens*cols))
					out := make([]float32, tokens*rows)
					for b.Loop() {
						Panel{&m, 0, rows}.Multiply(&s, out, rows, in, inputs, Panel{})
					}
					b.ReportMetric(float64(2*rows*cols*tokens*b.N)/float64(b.Elapsed()), "GFLOP/s")
					b.ReportMetric(float64(t.Bytes(rows*cols)*b.N)/float64(b.Elapsed()), "GB/s")
				})
			}
		}
	}
}
