package offload_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/moe/moe"
	"github.com/moe/moe/experts"
	"github.com/moe/moe/experts/cpu"
	"github.com/moe/moe/internal/accuracy"
	"github.com/moe/moe/internal/synthetic"
	"github.com/moe/moe/internal/testkit/mock"
	"github.com/moe/moe/models"
	"github.com/moe/moe/models/tensorfile"
	"github.com/moe/moe/offload"
)

// reordered is the limit of the error between two float32 sums of the same terms.
const reordered = 1e-6

func onTheCPU(t *testing.T) *rig { return newRig(t, must(cpu.Open(cpu.Options{Threads: 1}))) }

// streaming runs a test on the CPU, and behind each kind of GPU.
func streaming(t *testing.T, test func(*rig)) {
	t.Run("CPU", func(t *testing.T) { test(onTheCPU(t)) })
	everywhere(t, test)
}

// stream gives the layers host memory for a share of their experts, and a GPU room for a quarter of them.
func (r *rig) stream(share float64, options offload.Options, specs ...experts.Spec) model {
	r.Helper()
	least, most, err := offload.HostNeed(specs)
	require.NoError(r, err)
	options.HostMemory = max(least, int(share*float64(most))) + max(options.Pinned, 0)
	if r.dev.Kind() == "cuda" && options.Memory == 0 {
		options.Memory = must(budget(r.dev, specs, 1, 4))
	}
	m := model{rig: r, specs: specs, Cache: must(offload.New(r.dev, specs, options))}
	r.Cleanup(func() { assert.NoError(r, m.Close()) })
	require.Equal(r, options.HostMemory, m.HostMemory())
	for _, spec := range specs {
		m.resident = append(m.resident, must(moe.New(r.dev, spec)))
	}
	return m
}

// smallFile has experts of 48 KiB, of which each token takes two.
func smallFile(t testing.TB, layers, count int) filed {
	return newFiled(t, experts.F32, layers, count, 2, 64, 64, count)
}

func (r *rig) inputFor(spec experts.Spec, tokens int) moe.Input {
	in := moe.Input{X: r.floats(1, tokens*spec.Hidden), Types: synthetic.Types(tokens, len(spec.Routers))}
	if spec.RouterInput {
		in.RouterInput = r.floats(1, tokens*spec.Hidden)
	}
	if rule := spec.Routers[0]; rule.TokenExperts != nil {
		in.TokenIDs = synthetic.TokenIDs(1, tokens, len(rule.TokenExperts)/rule.TopK)
	}
	return in
}

// The fixtures have every format, every layout that is converted as it is read, and every step around the experts.
func TestEveryCheckpointStreamsAsItRunsResident(t *testing.T) {
	for _, path := range must(filepath.Glob("../testdata/models/*")) {
		checkpoint := must(models.Open(path, models.Options{}))
		spec := must(checkpoint.Layer(checkpoint.First()))
		t.Run(filepath.Base(path), func(t *testing.T) {
			r := onTheCPU(t)
			m := r.stream(0.25, offload.Options{}, spec, spec, spec) // one alone may be so small that the least budget holds it all
			for _, tokens := range []int{1, 9} {
				in := r.inputFor(spec, tokens)
				want, got := must(m.resident[0].Run(t.Context(), in)), must(m.Layers()[0].Run(t.Context(), in))
				require.Equal(t, want.IDs, got.IDs)
				require.Equal(t, want.Weights, got.Weights)
				must(accuracy.Check(got.Y, want.Y, spec.Hidden, reordered))
			}
			assert.Positive(t, m.Stats().Reads)
		})
		require.NoError(t, checkpoint.Close())
	}
}

func TestCheckpointsStreamToAGPUThatHoldsSomeOrAllOfThem(t *testing.T) {
	everywhere(t, func(r *rig) {
		for _, name := range []string{"gguf_deepseek_v3_q4_k", "gpt_oss_mxfp4", "qwen3_moe_gptq", "deepseek_v3_fp8", "llama4", "nemotron_h", "muse_spark"} {
			checkpoint := must(models.Open("../testdata/models/"+name, models.Options{}))
			r.Cleanup(func() { assert.NoError(r, checkpoint.Close()) })
			spec := must(checkpoint.Layer(checkpoint.First()))
			for _, memory := range []int{0, 1 << 28} {
				m := r.stream(0.25, offload.Options{Memory: memory}, spec)
				m.run(0, r.inputFor(spec, 2))
				m.run(0, r.inputFor(spec, 20))
				assert.Equal(r, memory == 0, m.Stats().Reads > 0, name)
			}
		}
	})
}

func TestOnlyTheChosenExpertsThatAreAbsentAreRead(t *testing.T) {
	m := onTheCPU(t).stream(0.3, offload.Options{}, smallFile(t, 2, 16).specs...)
	assert.Zero(t, m.Stats())
	m.run(0, m.replay(2, 3, 5, 5, -1))
	assert.Equal(t, 2, m.Stats().Reads)
	m.run(1, m.replay(1, 3))
	m.run(0, m.replay(2, 5, 3, 3, 9))
	stats := m.Stats()
	assert.Equal(t, offload.Stats{Hits: 3, Misses: 5, Reads: 4, ReadBytes: stats.ReadBytes}, stats)
	assert.InEpsilon(t, 4*48<<10, stats.ReadBytes, 0.26) // each matrix is rounded to whole sectors
}

func TestABatchThatChoosesMoreThanFitReadsEachOnceAndLeavesThoseInDemand(t *testing.T) {
	m := onTheCPU(t).stream(0.25, offload.Options{}, smallFile(t, 2, 32).specs...)
	for range 4 {
		m.run(1, m.replay(2, 1, 2))
	}
	var all []int32
	for id := range int32(32) {
		all = append(all, id)
	}
	m.run(0, m.replay(2, all...))
	assert.Equal(t, 2+32, m.Stats().Reads)
	assert.True(t, m.hit(1, 1))
	assert.True(t, m.hit(1, 2))
}

func TestATokensBitsDependNeitherOnTheBudgetNorOnTheBatch(t *testing.T) {
	offload.SetRoundBytes(t, 2048)
	r, spec := onTheCPU(t), newFiled(t, experts.BF16, 1, 24, 6, 64, 64, 24).specs[0]
	x := r.floats(1, 40*64)
	want := r.stream(0, offload.Options{}, spec).run(0, moe.Input{X: x}).Y
	for _, share := range []float64{0.1, 0.25, 0.9} {
		m := r.stream(share, offload.Options{}, spec)
		for token := range 10 {
			require.Equal(t, want[token*64:][:64], m.run(0, moe.Input{X: x[token*64:][:64]}).Y)
			require.Equal(t, want, m.run(0, moe.Input{X: x}).Y)
		}
	}
}

func TestAnyRunOfStreamedCallsAndCancellationsMatchesTheResidentLayers(t *testing.T) {
	offload.SetRoundBytes(t, 4096)
	specs := append(smallFile(t, 2, 12).specs, newFiled(t, experts.F32, 1, 20, 3, 64, 24, 20).specs...)
	streaming(t, func(r *rig) {
		for seed := range uint64(8) {
			rng := rand.New(rand.NewPCG(seed, 0))
			options := offload.Options{CPUTokens: oneOf(rng, -1, 0), Pinned: oneOf(rng, 0, 0, 200<<10)}
			if r.dev.Kind() != "cuda" {
				options.Pinned = 0
			} else if rng.IntN(2) == 0 {
				options.Place = func(int, int) offload.Place { return oneOf(rng, offload.Cached, offload.Cached, offload.OnCPU) }
			}
			m := r.stream(oneOf(rng, 0, 0.1, 0.25, 0.8), options, specs...)
			for range 15 {
				layer, tokens := rng.IntN(len(specs)), oneOf(rng, 1, 1, 1, 3, 20)
				if rng.IntN(3) == 0 {
					ctx, cancel := context.WithCancel(r.Context())
					_, err := m.Layers()[layer].Run(&expiring{ctx, cancel, rng.IntN(30)}, r.inputFor(specs[layer], tokens))
					require.True(r, err == nil || errors.Is(err, context.Canceled), err)
					cancel()
				}
				m.routed(layer, tokens)
			}
		}
	})
}

// expiring is a context that cancels itself when it has been asked so many times.
type expiring struct {
	context.Context
	cancel func()
	left   int
}

var asking sync.Mutex

func (e *expiring) Err() error {
	asking.Lock()
	defer asking.Unlock()
	if e.left--; e.left < 0 {
		e.cancel()
	}
	return e.Context.Err()
}

func TestGoroutinesMayShareStreamedLayers(t *testing.T) {
	m := onTheCPU(t).stream(0.1, offload.Options{}, smallFile(t, 3, 8).specs...)
	in := moe.Input{X: m.floats(1, 5*64)}
	var callers sync.WaitGroup
	for i, layer := range m.Layers() {
		want := m.run(i, in).Y
		callers.Go(func() {
			for range 10 {
				assert.Equal(t, want, must(layer.Run(t.Context(), in)).Y)
			}
		})
	}
	callers.Wait()
}

func TestAFileThatIsCutRewrittenOrClosedIsAnError(t *testing.T) {
	for name, c := range map[string]struct {
		damage func(filed) error
		want   error
	}{
		"cut":       {func(f filed) error { return os.Truncate(f.path, 5000) }, tensorfile.ErrChanged},
		"rewritten": {func(f filed) error { return os.WriteFile(f.path, make([]byte, len(f.file.Bytes())), 0o600) }, tensorfile.ErrChanged},
		"closed":    {func(f filed) error { return f.file.Close() }, experts.ErrClosed},
	} {
		t.Run(name, func(t *testing.T) {
			streaming(t, func(r *rig) {
				f := smallFile(r, 1, 16)
				m := r.stream(0.25, offload.Options{}, f.specs...)
				m.run(0, m.replay(1, 15))
				require.NoError(r, c.damage(f))
				for _, in := range []moe.Input{m.replay(1, 15), m.replay(1, 14), {X: r.floats(1, 40*64)}} {
					_, err := m.Layers()[0].Run(r.Context(), in)
					require.ErrorIs(r, err, c.want)
				}
			})
		})
	}
}

func TestAFileThatWasReplacedGoesOnStreamingAsItWas(t *testing.T) {
	f := smallFile(t, 1, 16)
	m := onTheCPU(t).stream(0.25, offload.Options{}, f.specs...)
	require.NoError(t, os.Rename(smallFile(t, 1, 4).path, f.path))
	m.routed(0, 20)
}

func TestExpertsAreStreamedByDefaultOnlyIfTheyOutgrowTheProcess(t *testing.T) {
	r, specs := onTheCPU(t), smallFile(t, 2, 8).specs
	least, most, err := offload.HostNeed(specs)
	require.NoError(t, err)
	for _, c := range []struct{ available, option, want int }{
		{most, 0, 0}, {most - 2, 0, most/2 - 1}, {1, 0, least}, {1, -1, 0}, {1, most, 0}, {2 * most, most - 1, most - 1},
	} {
		offload.SetAvailableHostBytes(t, c.available)
		cache := must(offload.New(r.dev, specs, offload.Options{HostMemory: c.option}))
		assert.Equal(t, c.want, cache.HostMemory(), c)
		require.NoError(t, cache.Close())
	}
	_, err = offload.New(r.dev, specs, offload.Options{HostMemory: least - 1})
	require.ErrorContains(t, err, fmt.Sprintf("(%d bytes)", least))
}

func TestPinnedCopiesCountTowardHostMemory(t *testing.T) {
	specs := smallFile(t, 1, 16).specs
	_, most, err := offload.HostNeed(specs)
	require.NoError(t, err)
	pinned := func(options offload.Options) int {
		backend := &mock.Backend{}
		dev := newRig(t, backend.Open()).dev
		options.Memory = must(budget(dev, specs, 1, 4))
		defer must(offload.New(dev, specs, options)).Close()
		return backend.Held()/(48<<10) - 4
	}
	assert.Equal(t, 16, pinned(offload.Options{}))
	assert.Equal(t, 3, pinned(offload.Options{HostMemory: most + 3*48<<10}))
	assert.Equal(t, 0, pinned(offload.Options{HostMemory: most / 2}))
	assert.Equal(t, 2, pinned(offload.Options{HostMemory: most / 2, Pinned: 2 * 48 << 10}))
}
