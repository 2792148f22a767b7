//go:build linux || darwin

package cpu_test

import (
	"fmt"
	"os"
	"runtime/debug"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/experts/cpu"
	"github.com/moe/moe/internal/synthetic"
)

// fenced returns whole pages between two that cannot be read, as a mapped file may be.
func fenced(t *testing.T, bytes int) []byte {
	page := os.Getpagesize()
	all := must(syscall.Mmap(-1, 0, page+bytes+page, syscall.PROT_NONE, syscall.MAP_ANON|syscall.MAP_PRIVATE))
	t.Cleanup(func() { require.NoError(t, syscall.Munmap(all)) })
	require.NoError(t, syscall.Mprotect(all[page:][:bytes], syscall.PROT_READ|syscall.PROT_WRITE))
	return all[page:][:bytes]
}

func TestNothingOutsideTheWeightsIsRead(t *testing.T) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	const mostTokens = 9 // one more than any tile has
	pages := fenced(t, 1<<16)
	for _, level := range cpu.Levels() {
		dev := must(cpu.Open(cpu.Options{Level: level, Threads: 1}))
		stream := must(dev.NewStream())
		multiply := func(m experts.Matrix, x experts.Buffer) []float32 {
			n := x.Dim(0)
			y := must(dev.Alloc(experts.F32, n, 1, m.Weights.Dim(0)))
			require.NoError(t, stream.MulMatID(y, must(dev.LoadWeights([]experts.Matrix{m})), x, must(experts.Wrap(make([]int32, n), n, 1))))
			return must(y.Float32s())
		}
		for _, typ := range experts.Types() {
			if typ == experts.I32 {
				continue
			}
			for _, shape := range [][2]int{{1, 256}, {16, 256}, {19, max(typ.Block(), 24)}} {
				m := must(synthetic.Matrix(1, 1, typ, shape[0], shape[1]))
				data, x := must(m.Weights.Bytes()), normal(2, mostTokens, 1, shape[1])
				want := multiply(m, x)
				for _, place := range [][]byte{pages[:len(data)], pages[len(pages)-len(data):]} {
					copy(place, data)
					m.Weights = must(experts.WrapBytes(typ, place, shape[:]...))
					for n := 1; n <= mostTokens; n++ {
						name := fmt.Sprintf("%s, %v, %d tokens", level, m.Weights, n)
						require.NotPanics(t, func() {
							require.Equal(t, want[:n*shape[0]], multiply(m, must(x.Slice(0, 0, n))), name)
						}, name)
					}
				}
			}
		}
	}
}
