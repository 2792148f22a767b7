package cuda

import (
	"flag"
	"maps"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/experts/conformance"
	"github.com/moe/moe/internal/kernels"
	"github.com/moe/moe/internal/testkit/backendtest"
	"github.com/moe/moe/internal/testkit/gputest"
)

// device shows tests the back end of a device.
type device struct {
	*experts.Device
	backend *backend
}

func open(t testing.TB, options Options) device {
	t.Helper()
	if options.Driver == nil {
		options.Driver = gputest.Driver(t)
	}
	d, err := Open(options)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, d.Close()) })
	return device{d, must(backendOf(d))}
}

// wholeRun reports whether no flag leaves subtests out.
func wholeRun() bool {
	return !strings.Contains(flag.Lookup("test.run").Value.String(), "/") && flag.Lookup("test.skip").Value.String() == ""
}

// conform runs the suite, and holds each type to the paths that the device's settings allow. In a whole
// run, the type must have taken all of them.
func conform(t *testing.T, d device, options conformance.Options) {
	var lock sync.Mutex
	ran := map[experts.Type]map[string]bool{}
	options.Ran = func(_ *testing.T, weights experts.Type, path string) {
		lock.Lock()
		defer lock.Unlock()
		if ran[weights] == nil {
			ran[weights] = map[string]bool{}
		}
		ran[weights][strings.TrimSuffix(path, "+composed")] = true
	}
	options.Fixtures = backendtest.Fixtures(t)
	options.AllFeatures = true
	conformance.Run(t, d.Device, options)

	whole := !testing.Short() && wholeRun()
	delete(ran, 0) // layers that mix types
	if b := d.backend; whole && b.target == kernels.Hopper && ran[experts.F8E4M3] != nil {
		for _, f := range []format{{fp8: true}, {fp8: true, nibbles: true}} {
			require.Contains(t, b.library.modules, f.module(), "no case took FP8 activations")
		}
	}
	for typ, paths := range ran {
		want := map[string]bool{}
		for _, tokens := range []int{1, 1000} {
			if typ != experts.F32 {
				want[d.backend.pathRule(tokens, 1, 1).path(format{typ: typ}).name] = true
			}
		}
		if b := d.backend; (typ == experts.BF16 || typ == experts.F16) && b.target == kernels.Hopper && b.tuning.oneLaunchTokens > 0 && !b.tuning.plain {
			want[oneLaunchName] = true
		}
		if b := d.backend; typ != experts.F32 && b.target == kernels.Hopper && b.tuning.narrowRows > 0 && (typ.Quantized() || !b.tuning.plain) {
			want[narrowPath.name] = true
		}
		if !typ.Quantized() {
			want[plainPath.name] = true // for misaligned weights
		} else {
			delete(paths, plainPath.name) // for empty matrices, which have no format
		}
		got := slices.Collect(maps.Keys(paths))
		require.Subset(t, slices.Collect(maps.Keys(want)), got, "%v", typ)
		if whole && (!typ.Quantized() || options.Groups == nil || slices.Contains(options.Groups, "Quantized")) {
			require.Len(t, got, len(want), "%v took only %v", typ, got)
		}
	}
}

// placeApart gives each region of scratch memory a block of its own, filled with NaN, so that tests and sanitizers see
// a read past a region's end or of something never written.
func placeApart() func(*queue, sizes) (addresses, error) {
	var earlier sync.Map // each queue's blocks
	return func(q *queue, needed sizes) (at addresses, err error) {
		if old, ok := earlier.Load(q); ok {
			err = old.(blocks).Close()
		}
		var own blocks
		for i, size := range needed {
			if size > 0 && err == nil {
				block := must(q.backend.alloc(size))
				own, at[i] = append(own, block), block.pointer
				err = q.backend.gpu.MemsetAsync(q.stream, block.pointer, 0xff, size)
			}
		}
		earlier.Store(q, own)
		return at, err
	}
}

func TestConformance(t *testing.T) {
	products := []string{"MulMatID", "Layer", "Quantized", "Fixtures"}
	alwaysGrouped := func(b *backend) {
		b.tuning.narrowRows = 0
		b.tuning.fewTokens, b.tuning.oneLaunchTokens, b.tuning.fp8Rows, b.tuning.manyLogits, b.placeScratch = 0, 0, 0, 0, placeApart()
	}
	for _, c := range []struct {
		name    string
		options Options
		suite   conformance.Options
		adjust  func(*backend)
	}{
		{"Default", Options{}, conformance.Options{Large: true}, func(*backend) {}},
		{"AlwaysGrouped", Options{}, conformance.Options{Groups: append(products, "Router")}, alwaysGrouped},
		{"AlwaysPaired", Options{}, conformance.Options{Groups: products[:2]}, func(b *backend) { alwaysGrouped(b); b.tuning.pairRows = 0 }},
		{"FewTokensToTheLimit", Options{}, conformance.Options{Groups: products}, func(b *backend) { b.tuning.fewTokens, b.tuning.oneLaunchTokens, b.placeScratch = 16, 0, placeApart() }},
		{"NarrowToTheLimit", Options{}, conformance.Options{Groups: products[:3]}, func(b *backend) {
			b.tuning.fewTokens, b.tuning.oneLaunchTokens, b.tuning.narrowRows, b.placeScratch = 0, 0, 100, placeApart()
		}},
		{"AlwaysPlain", Options{}, conformance.Options{Groups: products[:2]}, func(b *backend) { b.tuning.plain = true }},
		{"InParts", Options{ScratchLimit: 1 << 20}, conformance.Options{}, func(*backend) {}},
		{"Portable", Options{Portable: true}, conformance.Options{Large: true}, func(*backend) {}},
		{"PortableAlwaysGrouped", Options{Portable: true}, conformance.Options{Groups: products}, alwaysGrouped},
	} {
		t.Run(c.name, func(t *testing.T) {
			d := open(t, c.options)
			c.adjust(d.backend)
			conform(t, d, c.suite)
		})
	}
}
