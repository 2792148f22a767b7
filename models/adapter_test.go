package models_test

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/moe/moe"
	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/accuracy"
	"github.com/moe/moe/models/tensorfile"
)

const (
	adapterConfig  = "lora/adapter_config.json"
	adapterWeights = "lora/adapter_model.safetensors"
	adaptedBlock   = "base_model.model.model.layers.1.mlp."
)

// adapted returns a copy of a checkpoint that opens with the adapter in its folder "lora".
func adapted(t *testing.T, name string) *checkpoint {
	c := &checkpoint{t: t, dir: t.TempDir(), Layer: 1}
	require.NoError(t, os.CopyFS(c.dir, os.DirFS(filepath.Join("testdata/adapters", name))))
	c.options.LoRA = c.path("lora")
	return c
}

func (c *checkpoint) editAdapter(edit func(tensors)) {
	all := c.tensors(adapterWeights)
	edit(all)
	c.save(adapterWeights, all)
}

// distance returns an error unless a description gives the case's output on the CPU.
func (c *checkpoint) distance(spec experts.Spec, limit float64) error {
	t := c.t
	layer, want := must[*moe.Layer](t)(moe.New(nil, spec)), c.tensors("case.safetensors")
	defer layer.Close()
	got := must[*moe.Result](t)(layer.Run(t.Context(), moe.Input{X: must[[]float32](t)(want["input"].Float32s())}))
	_, err := accuracy.Check(got.Y, must[[]float32](t)(want["output"].Float32s()), spec.Hidden, limit)
	return err
}

func (c *checkpoint) matchesPEFT() {
	c.t.Helper()
	assert.NoError(c.t, c.distance(must[experts.Spec](c.t)(c.spec()), 1e-5))
}

func TestAdaptersMatchPEFT(t *testing.T) {
	for _, name := range []string{"stacks", "saved_modules", "interleaved", "input_major", "per_expert"} {
		t.Run(name, func(t *testing.T) {
			c := adapted(t, name)
			c.matchesPEFT()
			c.options.LoRA = ""
			require.Error(t, c.distance(must[experts.Spec](t)(c.spec()), 0.1), "the adapter must matter")

			for _, file := range []string{adapterConfig, adapterWeights} {
				c.write(filepath.Base(file), c.read(file))
			}
			c.matchesPEFT()
			c.options.LoRA = c.path("adapter_model.safetensors") // the same one, which is applied once
			c.matchesPEFT()
		})
	}
}

func TestAnAdapterLeavesQuantizedWeightsAsTheyAre(t *testing.T) {
	for fixture, module := range map[string]string{"mixtral_fp8_channel": "block_sparse_moe.experts.2.w3", "gguf_qwen3_moe_q4_k": "mlp.experts.2.up_proj"} {
		c := copyOf(t, fixture)
		addsToOneExpert(t, c, fmt.Sprintf("base_model.model.model.layers.%d.%s.", c.Layer, module))
	}
}

// addsToOneExpert adapts the up projection of expert 2.
func addsToOneExpert(t *testing.T, c *checkpoint, module string) {
	plain := must[experts.Spec](t)(c.spec()).Banks[0].Experts
	rows, cols := plain[0].Up.Weights.Dim(0), plain[0].Up.Weights.Dim(1)
	require.NoError(t, os.Mkdir(c.path("lora"), 0o755))
	c.write(adapterConfig, []byte(`{"peft_type": "LORA", "r": 1, "lora_alpha": 2}`))
	a, b := gaussian(t, cols), gaussian(t, rows)
	c.save(adapterWeights, tensors{module + "lora_A.weight": tensorfile.FromFloat32s("", a, 1, cols), module + "lora_B.weight": tensorfile.FromFloat32s("", b, rows, 1)})
	c.options.LoRA = c.path("lora")
	spec := must[experts.Spec](t)(c.spec())
	require.NoError(t, spec.Validate())
	for id, e := range spec.Banks[0].Experts {
		want := must[[]float32](t)(plain[id].Up.Float32s())
		for i := 0; id == 2 && i < len(want); i++ {
			want[i] += 2 * b[i/cols] * a[i%cols]
		}
		assert.True(t, e.Up.Weights.Type().Quantized())
		assert.InDeltaSlice(t, want, must[[]float32](t)(e.Up.Float32s()), 1e-5)
		assert.Nil(t, e.Gate.LowRank)
	}
}

func TestTwoAdaptersAddUp(t *testing.T) {
	c := adapted(t, "per_expert")
	c.editJSON(adapterConfig, func(config map[string]any) { config["lora_alpha"] = 2 })
	c.write("adapter_config.json", c.read(adapterConfig))
	c.write("adapter_model.safetensors", c.read(adapterWeights))
	c.editJSON(adapterConfig, func(config map[string]any) { config["lora_alpha"] = 3 })
	c.matchesPEFT()
}

func TestASquareStackAloneNeedsTheReleaseOfPEFT(t *testing.T) {
	c := adapted(t, "stacks")
	c.editJSON(adapterConfig, func(config map[string]any) { delete(config, "alpha_pattern") })
	want := must[experts.Spec](t)(c.spec()).Banks[0].Experts[1].Up
	c.editAdapter(func(all tensors) {
		maps.DeleteFunc(all, func(name string, _ tensorfile.Tensor) bool { return strings.Contains(name, "experts.lora") })
		all.rename("experts.base_layer.", "experts.")
	})
	_ = c.refuses("target_parameters does not show")
	c.editJSON(adapterConfig, func(config map[string]any) { config["target_parameters"] = []string{"gate_up_proj"} })
	equalValues(t, must[[]float32](t)(want.Float32s()), must[experts.Spec](t)(c.spec()).Banks[0].Experts[1].Up)
	c.editJSON(adapterConfig, func(config map[string]any) { config["peft_version"] = "0.18.1" })
	_ = c.refuses("experts.lora_A.weight", "ambiguous")
}

func TestEachAdapterTensorInsideTheLayerIsAppliedOrRefusedByName(t *testing.T) {
	for _, name := range []string{
		"shared_expert.up_proj.lora_magnitude_vector", "shared_expert.up_proj.lora_B.bias", "shared_expert.up_proj.base_layer.bias",
		"experts.gate_up_proj", "experts.3.up_proj.weight", "gate.e_score_correction_bias", "novel.lora_A.weight", "gate.lora_A.other.weight",
	} {
		c := adapted(t, "stacks")
		c.options.AllowUnused = true
		c.editAdapter(func(all tensors) { all[adaptedBlock+name] = zeros(16, 32) })
		_ = c.refuses(adaptedBlock + name)
	}
	original := adapted(t, "stacks").tensors(adapterWeights)
	for name, tensor := range original {
		if strings.HasPrefix(name, adaptedBlock) {
			c := adapted(t, "stacks")
			c.editAdapter(func(all tensors) { all[name] = zeros(tensor.Shape[0]+1, tensor.Shape[1]+1) })
			_ = c.refuses(adaptedBlock, "has shape")
		}
	}
}

func TestAnAdapterOfAWrappedLayerIsRefused(t *testing.T) {
	for _, wrapper := range []string{"_orig_mod.", "_fsdp_wrapped_module._checkpoint_wrapped_module.", "module."} {
		for _, inner := range []string{wrapper + "mlp.", "mlp." + wrapper} {
			c := adapted(t, "stacks")
			c.editAdapter(func(all tensors) { all.rename(".mlp.", "."+inner) })
			_ = c.refuses(inner, `take "`+wrapper+`" out`)
		}
	}
}

func TestAdapterTensorsOutsideTheLayerAreIgnored(t *testing.T) {
	c := adapted(t, "stacks")
	c.editAdapter(func(all tensors) {
		for _, name := range []string{
			"model.layers.1.self_attn.q_proj.lora_magnitude_vector", "model.layers.1.input_layernorm.weight", "model.layers.11.mlp.novel.weight",
			"vision_tower.layers.1.mlp.fc1.lora_A.weight", "mtp.layers.1.mlp.gate.weight", "lm_head.weight",
		} {
			all["base_model.model."+name] = zeros(1)
		}
	})
	c.matchesPEFT()
}

func TestOtherKindsOfAdapterAreRefusedIfTheyTouchTheLayer(t *testing.T) {
	for key, value := range map[string]any{
		"peft_type": "IA3", "use_dora": true, "init_lora_weights": "pissa", "alora_invocation_tokens": []int{5}, "use_qalora": true, "novel": 1,
	} {
		c := adapted(t, "stacks")
		c.editJSON(adapterConfig, func(config map[string]any) { config[key] = value })
		assert.ErrorIs(t, c.refuses(key), errors.ErrUnsupported)
		c.editAdapter(func(all tensors) {
			maps.DeleteFunc(all, func(name string, _ tensorfile.Tensor) bool { return strings.HasPrefix(name, adaptedBlock) })
		})
		must[experts.Spec](t)(c.spec())
	}
	c := adapted(t, "stacks")
	require.NoError(t, os.Rename(c.path(adapterWeights), c.path("lora/adapter_model.bin")))
	assert.ErrorIs(t, c.refuses("adapter_model.bin", "pickle"), errors.ErrUnsupported)
	c.write(adapterConfig, []byte(`{"target_modules": ["q_proj", "v_proj"]}`))
	must[experts.Spec](t)(c.spec())
	c.options.LoRA = c.path("absent")
	assert.ErrorIs(t, c.refuses("absent"), os.ErrNotExist)
	c.options.LoRA, c.File = "", "lora"
	_ = c.refuses("holds an adapter")
}
