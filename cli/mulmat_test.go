package cli

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/accuracy"
	"github.com/moe/moe/models/tensorfile"
)

func multiplyOn(t *testing.T, device, path string) (tensors, string) {
	t.Helper()
	out := scratch(t, "out.safetensors")
	text := succeed(t, "mulmat", path, "--output", out, "--device", device)
	return readTensors(t, out), text
}

// smallProduct has two experts of 1 x 2, and two tokens of two slots.
func smallProduct(ids ...int32) tensors {
	return tensors{
		"weights": tensorfile.FromFloat32s("weights", []float32{1, 2, 3, 4}, 2, 1, 2),
		"input":   tensorfile.FromFloat32s("input", []float32{1, 10, 100, 1000}, 2, 1, 2),
		"ids":     tensorfile.FromInt32s("ids", ids, 2, 2),
	}
}

func TestMulmat(t *testing.T) {
	onEachDevice(t, func(t *testing.T, device string) {
		want := readTensors(t, products)
		got, _ := multiplyOn(t, device, products)
		require.Equal(t, want["expected"].Shape, got["output"].Shape)
		_, err := accuracy.Check(got.floats(t, "output"), want.floats(t, "expected"), want["expected"].Shape[2], accuracy.MulMatIDLimit(device, experts.F16))
		require.NoError(t, err)

		small := smallProduct(1, -1, 0, 1)
		got, text := multiplyOn(t, device, small.save(t))
		assert.Equal(t, tensorfile.FromFloat32s("output", []float32{43, 0, 2100, 4300}, 2, 2, 1), got["output"])
		assert.Contains(t, text, "3 run, 1 skipped")

		small["input"] = tensorfile.FromFloat32s("input", small.floats(t, "input"), 2, 1, 1, 2)
		small["ids"] = tensorfile.FromInt32s("ids", small.ints(t, "ids"), 2, 1, 2)
		batched, _ := multiplyOn(t, device, small.save(t))
		assert.Equal(t, got, batched)

		small["input"], small["ids"] = tensorfile.FromFloat32s("input", nil, 0, 1, 2), tensorfile.FromInt32s("ids", nil, 0, 2)
		got, _ = multiplyOn(t, device, small.save(t))
		assert.Equal(t, []int{0, 2, 1}, got["output"].Shape)
	})
}

func TestMulmatOnQuantizedCases(t *testing.T) {
	onEachDevice(t, func(t *testing.T, device string) {
		for name, format := range map[string]experts.Type{"q4_k_broadcast": experts.Q4_K, "q8_0_skips": experts.Q8_0} {
			path := "../testdata/mulmat/" + name + ".gguf"
			want := readTensors(t, path)
			got, text := multiplyOn(t, device, path)
			assert.Contains(t, text, format.String())
			_, err := accuracy.Check(got.floats(t, "output"), want.floats(t, "expected"), want["expected"].Shape[2], accuracy.MulMatIDLimit(device, format))
			assert.NoError(t, err, name)
		}
	})
}

func TestMulmatRefusesBadCases(t *testing.T) {
	with := func(tensor tensorfile.Tensor) string {
		all := smallProduct(0, 1, 0, 1)
		all[tensor.Name] = tensor
		return all.save(t)
	}
	out := scratch(t, "out.safetensors")
	for cause, path := range map[string]string{
		"token 1, slot 0: expert id 2":  smallProduct(0, 1, 2, 1).save(t),
		"token 0, slot 1: expert id -2": smallProduct(0, -2, 0, 1).save(t),
		`no tensor "ids"`:               smallProduct(0, 1, 0, 1).save(t, "ids"),
		"want [tokens rows 2]":          with(tensorfile.FromFloat32s("input", make([]float32, 6), 2, 1, 3)),
		"does not divide":               with(tensorfile.FromFloat32s("input", make([]float32, 12), 2, 3, 2)),
		"want [2 slots]":                with(tensorfile.FromInt32s("ids", make([]int32, 6), 3, 2)),
		"want an integer":               with(tensorfile.FromFloat32s("ids", []float32{0, 0.5, 0, 0}, 2, 2)),
		"I32 is not a supported format": with(tensorfile.FromInt32s("weights", make([]int32, 4), 2, 1, 2)),
		"U8 is not a supported format":  with(tensorfile.Tensor{Name: "weights", DType: "U8", Shape: []int{2, 1, 2}, Data: make([]byte, 4)}),
		"negative or too large":         tensors{"weights": smallProduct(0, 1, 0, 1)["weights"], "input": tensorfile.FromFloat32s("input", nil, 0, 1, 2), "ids": tensorfile.FromInt32s("ids", nil, 0, 1<<40)}.save(t),
		"0 experts":                     with(tensorfile.FromFloat32s("weights", nil, 0, 1, 2)),
	} {
		for _, part := range []string{cause, path} {
			refuse(t, statusFailure, part, "mulmat", path, "--output", out, "--device", "cpu")
		}
		assert.NoFileExists(t, out)
	}
}
