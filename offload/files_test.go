package offload_test

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/mapped"
	"github.com/moe/moe/internal/synthetic"
	"github.com/moe/moe/models"
	"github.com/moe/moe/models/tensorfile"
	"github.com/moe/moe/router"
)

// filed is layers whose experts lie in a file, each projection as one stack.
type filed struct {
	path  string
	file  *mapped.File
	specs []experts.Spec
}

// newFiled writes layers of a shape. The matrices of a projection repeat after so many distinct ones.
func newFiled(tb testing.TB, typ experts.Type, layers, count, topK, hidden, width, distinct int) filed {
	tb.Helper()
	const header = 96 // tensors seldom start on a sector
	f, shapes := filed{path: filepath.Join(tb.TempDir(), "experts")}, [3][2]int{{width, hidden}, {width, hidden}, {hidden, width}}
	out := must(os.Create(f.path))
	must(out.Write(make([]byte, header)))
	for stack := range 3 * layers {
		var matrices [][]byte
		for i, shape := 0, shapes[stack%3]; i < distinct; i++ {
			m := must(synthetic.Matrix(uint64(stack*distinct+i), 1/math.Sqrt(float64(shape[1])), typ, shape[0], shape[1]))
			matrices = append(matrices, must(m.Weights.Bytes()))
		}
		for id := range count {
			must(out.Write(matrices[id%distinct]))
		}
	}
	require.NoError(tb, out.Sync())
	require.NoError(tb, out.Close())
	f.file = must(mapped.Open(f.path))
	tb.Cleanup(func() { require.NoError(tb, f.file.Close()) })
	data, size := f.file.Bytes()[header:], typ.Bytes(count*hidden*width)
	for layer := range layers {
		var stacks [3]experts.Buffer
		for i, shape := range shapes {
			stacks[i], data = must(experts.WrapBytes(typ, data[:size], count, shape[0], shape[1])), data[size:]
		}
		weights := must(must(synthetic.Gaussian(uint64(layer), 1/math.Sqrt(float64(hidden)), experts.F32, count*hidden)).Float32s())
		f.specs = append(f.specs, experts.Spec{
			Hidden: hidden, Banks: []experts.Bank{must(experts.StackedBank("experts", stacks[0], stacks[1], stacks[2]))},
			Routers: []router.Router{{Experts: count, TopK: topK, Normalize: router.SumAtLeast, Weights: weights}},
		})
	}
	return f
}

// newGPTOSS writes a checkpoint of square experts in MXFP4, whose codes and scales are joined as they are read.
func newGPTOSS(tb testing.TB, layers, count, size int) filed {
	tb.Helper()
	folder, random := tb.TempDir(), synthetic.Source(1, 0)
	config := fmt.Sprintf(`{"model_type": "gpt_oss", "hidden_size": %d, "intermediate_size": %[1]d, "num_hidden_layers": %d,
		"num_local_experts": %d, "num_experts_per_tok": 4, "quantization_config": {"quant_method": "mxfp4"}}`, size, layers, count)
	require.NoError(tb, os.WriteFile(filepath.Join(folder, "config.json"), []byte(config), 0o600))
	pattern := make([]byte, 10007) // a prime, so that the experts differ
	for i := range pattern {
		pattern[i] = byte(random.Uint32())
	}
	codes, scales := bytes.Repeat(pattern, count*size*size/len(pattern)+1), bytes.Repeat([]byte{120}, count*size*size/16)
	var tensors []tensorfile.Tensor
	for layer := range layers {
		prefix := fmt.Sprintf("model.layers.%d.mlp.", layer)
		floats := func(name string, shape ...int) tensorfile.Tensor {
			values := must(synthetic.Gaussian(random.Uint64(), 1/math.Sqrt(float64(size)), experts.F32, shape...))
			return tensorfile.FromFloat32s(prefix+name, must(values.Float32s()), shape...)
		}
		tensors = append(tensors, floats("router.weight", count, size), floats("router.bias", count))
		for i, name := range []string{"experts.down_proj_", "experts.gate_up_proj_"} {
			shape, groups := []int{count, (i + 1) * size, size / 32}, count*(i+1)*size*size/32
			tensors = append(tensors, floats(name+"bias", shape[:2]...),
				tensorfile.Tensor{Name: prefix + name + "blocks", DType: "U8", Shape: slices.Concat(shape, []int{16}), Data: codes[:16*groups]},
				tensorfile.Tensor{Name: prefix + name + "scales", DType: "U8", Shape: shape, Data: scales[:groups]})
		}
	}
	f := filed{path: filepath.Join(folder, "model.safetensors")}
	require.NoError(tb, tensorfile.Write(f.path, tensors...))
	checkpoint := must(models.Open(folder, models.Options{}))
	tb.Cleanup(func() { require.NoError(tb, checkpoint.Close()) })
	for layer := range layers {
		f.specs = append(f.specs, must(checkpoint.Layer(layer)))
	}
	f.file = mapped.Holding(must(checkpoint.Tensor(tensors[0].Name)).Data)
	return f
}

// moveToFile returns a description whose banks lie in a new file, with the strides that they had.
func moveToFile(tb testing.TB, spec experts.Spec) (_ experts.Spec, file *mapped.File) {
	tb.Helper()
	var moved []*experts.Buffer
	content := make([]byte, 4)
	spec.Banks = slices.Clone(spec.Banks)
	for i := range spec.Banks {
		bank := &spec.Banks[i]
		bank.Experts = slices.Clone(bank.Experts)
		for id := range bank.Experts {
			e := &bank.Experts[id]
			moved = append(moved, &e.Gate.Weights, &e.Up.Weights, &e.Down.Weights, &e.Gate.Scales, &e.Up.Scales, &e.Down.Scales)
		}
	}
	moved = slices.DeleteFunc(moved, func(b *experts.Buffer) bool { return b.Len() == 0 })
	size := func(b *experts.Buffer) int { return b.Type().Bytes(b.Dim(0) * b.Stride(0)) }
	room := func(b *experts.Buffer) int { return (size(b) + 3) / 4 * 4 }
	for _, b := range moved {
		data := must(b.Bytes())
		content = append(append(content, data...), make([]byte, room(b)-len(data))...)
	}
	path, past := filepath.Join(tb.TempDir(), "banks"), time.Now().Add(-time.Minute)
	require.NoError(tb, errors.Join(os.WriteFile(path, content, 0o600), os.Chtimes(path, past, past))) // opening a new file waits
	file = must(mapped.Open(path))
	data := file.Bytes()[4:]
	for _, b := range moved {
		padded := must(experts.WrapBytes(b.Type(), data[:size(b)], b.Dim(0), b.Stride(0)))
		data = data[room(b):]
		*b = must(padded.Slice(1, 0, b.Dim(1)))
	}
	return spec, file
}
