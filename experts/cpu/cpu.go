// Package cpu is the device for machines without a GPU. It uses AVX2, AVX-512, AMX or NEON where the processor has them,
// and multiplies weights where they lie. A token's result has the same bits at any thread count and in any batch.
// Quantized weights meet input that is rounded to integers, as docs/cpu.md describes.
package cpu

import (
	"cmp"
	"fmt"
	"io"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/experts/cpu/internal/simd"
	"github.com/moe/moe/experts/internal/host"
	"github.com/moe/moe/router"
)

// Options configures a device.
type Options struct {
	// Threads is the most goroutines that one operation uses, and it never uses more than GOMAXPROCS. 0 means GOMAXPROCS.
	Threads int
	// Level is the instructions to use, one of [Levels]. Empty means the first.
	Level string
	// Spin is how long a thread without work waits for more before it sleeps. 0 means 1 ms, which bridges the gap between two
	// layers. A program whose own threads compute in that gap is faster with less.
	Spin time.Duration
}

// maxThreads turns an absurd number into an error.
const maxThreads = 1 << 12

// Levels returns the sets of instructions that the processor can run, the fastest first: "amx", "avx512bf16", "avx512vnni",
// "avx512" and "avx2" on amd64, "neon" on arm64, and everywhere "go".
func Levels() []string {
	var names []string
	for _, level := range simd.Levels {
		names = append(names, level.Name)
	}
	return names
}

// Open returns a CPU device. It takes host buffers as they are, and borrows weights without a copy.
func Open(options Options) (*experts.Device, error) {
	if options.Threads < 0 || options.Threads > maxThreads {
		return nil, fmt.Errorf("the number of threads is %d, want 0 for all, or up to %d", options.Threads, maxThreads)
	}
	if options.Spin < 0 {
		return nil, fmt.Errorf("the time to spin is %v", options.Spin)
	}
	names := Levels()
	i := slices.Index(names, cmp.Or(options.Level, names[0]))
	if i < 0 {
		return nil, fmt.Errorf("this processor has no level %q, only %s", options.Level, strings.Join(names, ", "))
	}
	base := host.NewBackend("cpu", runtime.GOARCH+" "+names[i], cmp.Or(options.Threads, runtime.GOMAXPROCS(0)), options.Spin)
	return experts.NewDevice(&backend{base, simd.Levels[i]}), nil
}

type backend struct {
	*host.Backend
	level *simd.Level
}

// weights is one projection of some experts, by id. An id without weights has the zero matrix.
type weights struct {
	host.Collected
	matrices []simd.Matrix
	forms    simd.Forms // of input, that any of them takes
	rows     int        // the most that any has
	decoded  bool
}

func (w *weights) set(id int, m simd.Matrix) {
	w.matrices[id] = m
	w.forms, w.rows, w.decoded = w.forms|m.Forms(), max(w.rows, m.Rows), w.decoded || m.Decoded()
}

func (w *weights) load(level *simd.Level, id int32, given experts.Matrix) error {
	m, err := level.Load(given)
	if err != nil {
		return fmt.Errorf("expert %d: %w", id, err)
	}
	w.set(int(id), m)
	return nil
}

func (b *backend) LoadWeights(matrices []experts.Matrix) (io.Closer, error) {
	w := &weights{matrices: make([]simd.Matrix, len(matrices))}
	for id, m := range matrices {
		if err := w.load(b.level, int32(id), m); err != nil {
			return nil, err
		}
	}
	return w, nil
}

func (b *backend) LoadRouters(given []router.Router) (io.Closer, error) { return b.loadRouters(given) }
