package cuda

import (
	"maps"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/conformance"
	"github.com/moe/moe/internal/gputest"
	"github.com/moe/moe/kernels"
)

func open(t testing.TB, options Options) *Device {
	t.Helper()
	options.Driver = gputest.Driver(t)
	d, err := Open(options)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, d.Close()) })
	return d
}

func (d *Device) groupedPath() *path {
	if d.backend.target == kernels.Hopper {
		return hopperPath
	}
	return portablePath
}

// conform runs the suite, and holds each 16-bit type to exactly the given paths. The plain path is always
// among them, for the suite's misaligned weights.
func conform(t *testing.T, d *Device, large bool, paths ...*path) {
	var lock sync.Mutex
	ran := map[experts.Type]map[string]bool{0: {}, experts.F32: {}, experts.F16: {}, experts.BF16: {}}
	conformance.Run(t, d.Device, conformance.Options{Large: large, Ran: func(_ *testing.T, weights experts.Type, path string) {
		lock.Lock()
		defer lock.Unlock()
		ran[weights][path] = true
	}})
	want := []string{plainPath.name}
	require.ElementsMatch(t, want, slices.Collect(maps.Keys(ran[experts.F32])))
	for _, p := range paths {
		want = append(want, p.name)
	}
	require.ElementsMatch(t, want, slices.Collect(maps.Keys(ran[experts.F16])))
	require.ElementsMatch(t, want, slices.Collect(maps.Keys(ran[experts.BF16])))
}

func TestConformance(t *testing.T) {
	for name, portable := range map[string]bool{"Native": false, "Portable": true} {
		t.Run(name+"/Default", func(t *testing.T) {
			d := open(t, Options{Portable: portable})
			conform(t, d, true, fewTokensPath, d.groupedPath())
		})
		t.Run(name+"/AlwaysGrouped", func(t *testing.T) {
			d := open(t, Options{Portable: portable})
			d.backend.tuning.fewTokens, d.backend.exactScratch = 0, true
			conform(t, d, false, d.groupedPath())
		})
	}
	t.Run("Native/FewTokensToTheLimit", func(t *testing.T) {
		d := open(t, Options{})
		d.backend.tuning.fewTokens, d.backend.exactScratch = fewSlots, true
		conform(t, d, false, fewTokensPath, d.groupedPath())
	})
	t.Run("Native/AlwaysPlain", func(t *testing.T) {
		d := open(t, Options{})
		d.backend.tuning.plain = true
		conform(t, d, true)
	})
	t.Run("Native/InParts", func(t *testing.T) {
		d := open(t, Options{ScratchLimit: 1 << 20})
		conform(t, d, false, fewTokensPath, d.groupedPath())
	})
}
