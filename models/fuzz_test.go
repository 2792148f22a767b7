package models_test

import (
	"bytes"
	"maps"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/moe/moe"
)

// runsOrIsRefused asserts that an error names the checkpoint, and that a layer which loads also runs.
func (c *checkpoint) runsOrIsRefused() {
	t := c.t
	spec, err := c.spec()
	if err != nil {
		require.ErrorContains(t, err, c.dir)
		return
	}
	layer := must[*moe.Layer](t)(moe.New(nil, spec))
	defer layer.Close()
	in := moe.Input{X: slices.Repeat([]float32{0.5, -1}, spec.Hidden)}
	if len(spec.Routers) > 1 {
		in.Types = []int32{0, 1}
	}
	require.Len(t, must[*moe.Result](t)(layer.Run(t.Context(), in)).Y, len(in.X))
}

// fuzzFile replaces one file of a fixture.
func fuzzFile(f *testing.F, file string, folders ...string) {
	for i, fixture := range folders {
		f.Add(uint8(i), fixtureAt(f, filepath.Join(fixtures, fixture)).read(file))
	}
	f.Fuzz(func(t *testing.T, fixture uint8, content []byte) {
		c := copyOf(t, folders[int(fixture)%len(folders)])
		c.write(file, content)
		c.runsOrIsRefused()
	})
}

func FuzzConfig(f *testing.F) {
	fuzzFile(f, "config.json", slices.Concat(oneOfEachLayout, oneOfEachFormat)...)
}

func FuzzIndex(f *testing.F) { fuzzFile(f, index, "olmoe_odd", "ernie4_5_vl_moe_nested") }

// The input is a patch to a file of weights, which keeps the corpus small and most of the file sound.
func FuzzCheckpoint(f *testing.F) {
	var files []string
	for _, pattern := range []string{"model*.safetensors", "*.gguf"} {
		files = append(files, must[[]string](f)(filepath.Glob(filepath.Join(fixtures, "*", pattern)))...)
	}
	for i := 0; i < len(files); i += 4 {
		f.Add(uint8(i), uint16(97*i), []byte{byte(i)})
	}
	f.Fuzz(func(t *testing.T, which uint8, offset uint16, patch []byte) {
		folder, file := filepath.Split(files[int(which)%len(files)])
		c := copyOf(t, filepath.Base(folder))
		content := c.read(file)
		copy(content[int(offset)%len(content):], patch)
		c.write(file, content)
		c.runsOrIsRefused()
	})
}

// Random bytes seldom make a header that is sound but does not suit the model, so this changes a tensor's type and shape.
func FuzzTensor(f *testing.F) {
	folders := slices.Concat(oneOfEachLayout, oneOfEachFormat)
	dtypes := []string{"F32", "U32", "BF16", "F16", "U8", "F8_E4M3"}
	for i := range folders {
		f.Add(uint8(i), uint16(i), uint8(i), bytes.Repeat([]byte{byte(i / 4)}, i%4))
	}
	f.Fuzz(func(t *testing.T, fixture uint8, which uint16, dtype uint8, dims []byte) {
		c := copyOf(t, folders[int(fixture)%len(folders)])
		c.edit(func(all tensors) {
			name := slices.Sorted(maps.Keys(all))[int(which)%len(all)]
			kind := int(dtype) % len(dtypes)
			tensor, size := all[name], []int{4, 4, 2, 2, 1, 1}[kind]
			tensor.DType, tensor.Shape = dtypes[kind], nil
			for _, n := range dims[:min(len(dims), 4)] {
				if size*int(n) < 1<<20 {
					tensor.Shape, size = append(tensor.Shape, int(n)), size*int(n)
				}
			}
			tensor.Data = append(tensor.Data, make([]byte, size)...)[:size]
			all[name] = tensor
		})
		c.runsOrIsRefused()
	})
}
