package offload_test

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/moe/moe/cuda"
	"github.com/moe/moe/experts"
	"github.com/moe/moe/experts/cpu"
	"github.com/moe/moe/internal/mapped"
	"github.com/moe/moe/internal/synthetic"
	"github.com/moe/moe/internal/testkit/gputest"
	"github.com/moe/moe/offload"
)

// gauge measures a disk by plain reads of a file in sequence, with nothing else running.
type gauge struct {
	file   *mapped.File
	memory []byte
	at     int
}

const gaugePiece, gaugeReaders = 4 << 20, 16

func newGauge(b *testing.B, file *mapped.File) *gauge {
	memory := must(mapped.Anonymous(gaugePiece * gaugeReaders))
	b.Cleanup(func() { require.NoError(b, memory.Unmap()) })
	clear(memory)
	return &gauge{file: file, memory: memory}
}

// rate reads about so many bytes, but enough to keep the disk's queue full, and returns the bytes a second.
func (g *gauge) rate(b *testing.B, bytes int) float64 {
	pieces, all := max(bytes/gaugePiece, gaugeReaders), len(g.file.Bytes())/gaugePiece
	var readers errgroup.Group
	start := time.Now()
	for reader := range gaugeReaders {
		readers.Go(func() (err error) {
			for i := reader; i < pieces && err == nil; i += gaugeReaders {
				err = g.file.ReadDirect(g.memory[reader*gaugePiece:][:gaugePiece], (g.at+i)%all*gaugePiece)
			}
			return err
		})
	}
	require.NoError(b, readers.Wait())
	g.at += pieces
	return float64(pieces*gaugePiece) / time.Since(start).Seconds()
}

// BenchmarkStreaming runs about 1 GB of layers, with room for a quarter of their experts in host memory and with none in the page cache.
// A GPU holds another quarter. The layers have Qwen3-30B's shape, and the converted ones are gpt-oss-20b's MXFP4 safetensors.
// The file is written to TMPDIR, which must be on the disk in question.
//
// The floor of a call is the larger of two times: that of the same call with no bound on host memory, and that of its reads at the disk's
// rate, which is measured anew after each call. x-floor is the calls' time over their floors once the budget is full,
// and first-x-floor that of the first call, which also gets its memory from the system.
func BenchmarkStreaming(b *testing.B) {
	for _, model := range []struct {
		name  string
		write func(*testing.B) filed
	}{
		{"bf16", func(b *testing.B) filed { return newFiled(b, experts.BF16, 1, 128, 8, 2048, 768, 1) }},
		{"q4_K", func(b *testing.B) filed { return newFiled(b, experts.Q4_K, 4, 128, 8, 2048, 768, 1) }},
		{"converted", func(b *testing.B) filed { return newGPTOSS(b, 2, 32, 2880) }},
	} {
		b.Run(model.name, func(b *testing.B) {
			f := model.write(b)
			c := comparison{filed: f, copies: f.inMemory(), disk: newGauge(b, f.file)}
			b.Run("cpu", func(b *testing.B) { c.on(b, must(cpu.Open(cpu.Options{})), offload.Options{}) })
			b.Run("cuda", func(b *testing.B) {
				dev := must(cuda.Open(cuda.Options{Driver: gputest.Driver(b)}))
				c.on(b, dev, offload.Options{Memory: must(budget(dev, f.specs, 1, 4))})
			})
		})
	}
}

// inMemory returns the layers with copies of their weights.
func (f filed) inMemory() (specs []experts.Spec) {
	for _, spec := range f.specs {
		bank := experts.Bank{Experts: slices.Clone(spec.Banks[0].Experts)}
		for i := range bank.Experts {
			e := &bank.Experts[i]
			for _, w := range []*experts.Buffer{&e.Gate.Weights, &e.Up.Weights, &e.Down.Weights} {
				*w = must(experts.WrapBytes(w.Type(), slices.Clone(must(w.Bytes())), w.Shape()...))
			}
		}
		spec.Banks = []experts.Bank{bank}
		specs = append(specs, spec)
	}
	return specs
}

// comparison is layers in a file, beside the same ones in memory.
type comparison struct {
	filed
	copies []experts.Spec
	disk   *gauge
}

func (c comparison) on(b *testing.B, dev *experts.Device, options offload.Options) {
	defer dev.Close()
	unbounded := must(offload.New(dev, c.copies, options))
	defer unbounded.Close()
	for _, tokens := range []int{1, 16, 512, 4096} {
		b.Run(fmt.Sprint(tokens), func(b *testing.B) { c.measure(b, unbounded, options, tokens) })
	}
}

func (c comparison) measure(b *testing.B, unbounded *offload.Cache, options offload.Options, tokens int) {
	const spare = 1024 // tokens, so that each call has others
	dev := unbounded.Layers()[0].Device()
	s, hidden := must(dev.NewStream()), c.specs[0].Hidden
	defer s.Close()
	x, y := must(s.Upload(must(synthetic.Gaussian(1, 1, experts.BF16, tokens+spare, hidden)))), must(dev.Alloc(experts.BF16, tokens, hidden))
	call := func(cache *offload.Cache, i int) (seconds float64) {
		first, start := i*37%spare, time.Now()
		require.NoError(b, cache.Layers()[i%len(c.specs)].Forward(b.Context(), s, experts.Batch{Input: must(x.Slice(0, first, first+tokens)), Output: y}))
		must(s.Sync())
		return time.Since(start).Seconds()
	}

	_, most, err := offload.HostNeed(c.specs)
	require.NoError(b, err)
	c.evict(b)
	options.HostMemory = most / 4
	streamed := must(offload.New(dev, c.specs, options))
	var took, bytes, reading, computing, floors []float64
	measure := func() {
		before := streamed.Stats().ReadBytes
		took = append(took, call(streamed, len(took)))
		read := streamed.Stats().ReadBytes - before
		bytes, reading = append(bytes, float64(read)), append(reading, float64(read)/c.disk.rate(b, read))
	}
	for measure(); streamed.Stats().ReadBytes < most/4; {
		measure()
	}
	filled := len(took)
	for b.Loop() {
		measure()
	}
	require.NoError(b, streamed.Close())

	call(unbounded, 0)
	for i := range took {
		computing = append(computing, call(unbounded, i))
		floors = append(floors, max(computing[i], reading[i]))
	}
	mean := func(values []float64) (sum float64) {
		for _, value := range values[filled:] {
			sum += value / float64(len(values)-filled)
		}
		return sum
	}
	b.ReportMetric(0, "ns/op") // which includes the gauge
	b.ReportMetric(mean(bytes)/mean(reading)/1e9, "disk-GB/s")
	b.ReportMetric(1e3*mean(took), "call-ms")
	b.ReportMetric(1e3*mean(reading), "read-ms")
	b.ReportMetric(1e3*mean(computing), "compute-ms")
	b.ReportMetric(mean(took)/mean(floors), "x-floor")
	b.ReportMetric(took[0]/floors[0], "first-x-floor")
}
