package models_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/models"
	"github.com/moe/moe/router"
)

// architectures has the smallest case of each family and of each GGUF architecture: see testdata/README.md.
const architectures = "testdata/architectures"

func eachCase(t *testing.T, root string, test func(*testing.T, *checkpoint)) {
	folders := must[[]os.DirEntry](t)(os.ReadDir(root))
	require.NotEmpty(t, folders)
	for _, folder := range folders {
		t.Run(folder.Name(), func(t *testing.T) { test(t, fixtureAt(t, filepath.Join(root, folder.Name()))) })
	}
}

func architecture(t testing.TB, name string) *checkpoint {
	return copyFrom(t, filepath.Join(architectures, name))
}

func TestEveryArchitectureMatchesTransformers(t *testing.T) {
	eachCase(t, architectures, func(t *testing.T, c *checkpoint) {
		c.matches()
		if c.Layers != nil {
			assert.Equal(t, c.Layers, c.model().Layers())
		}
	})
}

// Each of these once gave a wrong result, or was refused.
func TestCheckpointsOfOtherToolsMatch(t *testing.T) {
	eachCase(t, "testdata/cases", func(_ *testing.T, c *checkpoint) { c.matches() })
}

func TestAnAbsentGatingFunctionIsSoftmaxButForGLMFlash(t *testing.T) {
	c := copyFrom(t, "testdata/cases/gguf_gating_absent")
	assert.Equal(t, router.Sigmoid, must[experts.Spec](t)(c.spec()).Routers[0].Score)
	c.replace(c.File, "vocab_size", "vocab_none")
	r := must[experts.Spec](t)(c.spec()).Routers[0]
	assert.Equal(t, router.Softmax, r.Score)
	assert.Equal(t, router.SumPlus, r.Normalize)
	assert.NotNil(t, r.CorrectionBias)
}

func TestRotatedWeightsAreRefusedInTheirLayerOnly(t *testing.T) {
	const manifest = "hadamard_packing.json"
	c := copyOf(t, "olmoe")
	c.write(manifest, []byte(`{"tensors": [{"name": "model.layers.0.self_attn.o_proj.weight"}, {"name": "model.layers.1.mlp.gate.weight"}]}`))
	c.matches()
	c.replace(manifest, "layers.1.", "layers.0.")
	require.ErrorIs(t, c.refuses(manifest, "model.layers.0.mlp.gate.weight"), errors.ErrUnsupported)

	c = copyOf(t, "gguf_olmoe")
	c.addGGUFList("prism.hadamard.weight_names", "blk.1.attn_output.weight", "blk.0.ffn_down_exps.weight")
	c.matches()
	c.replace(c.File, "blk.0.ffn_down_exps", "blk.1.ffn_down_exps")
	require.ErrorIs(t, c.refuses("prism.hadamard.weight_names", "blk.1.ffn_down_exps.weight"), errors.ErrUnsupported)
	c.replace(c.File, "weight_names", "another_name")
	require.ErrorIs(t, c.refuses("prism.hadamard.weight_names"), errors.ErrUnsupported)
}

func TestTensorsBesideTheBlockAreReadOrRefused(t *testing.T) {
	c := architecture(t, "granitemoehybrid")
	names := must[[]string](t)(c.model().Tensors(c.Layer))
	assert.Contains(t, names, "model.layers.5.shared_mlp.input_linear.weight")
	assert.Len(t, names, 5)
	c.set(`"model_type": "granitemoe"`)
	_ = c.refuses("model.layers.5.shared_mlp.input_linear.weight", "unused")

	c = architecture(t, "gemma4")
	c.edit(func(all tensors) { all["model.language_model.layers.5.mlp.up_proj.weight"] = zeros(2) })
	c.matches()
	c.edit(func(all tensors) { all["model.language_model.layers.5.router.bias"] = zeros(16) })
	_ = c.refuses("router.bias", "unused")
}

func TestPredictionLayersOpenApartFromTheDecoders(t *testing.T) {
	c := copyFrom(t, "testdata/cases/mtp_layer")
	assert.Equal(t, []int{2}, c.model().PredictionLayers())
	assert.NotContains(t, c.model().Layers(), 2)
	assert.Equal(t, 2, c.model().First(), "no other layer is there")
	c.set(`"num_nextn_predict_layers": 0`)
	_ = c.refuses("yet there is a tensor")

	c = architecture(t, "qwen3_next")
	c.edit(func(all tensors) { all.rename("model.layers.5.", "mtp.layers.0.") })
	c.Layer = 6
	c.matches()

	c = copyOf(t, "gguf_glm4_moe") // four blocks, the last of which predicts
	c.write(c.File, []byte(strings.ReplaceAll(string(c.read(c.File)), "blk.1.", "blk.3.")))
	c.Layer = 3
	c.matches()
	assert.Equal(t, []int{3}, c.model().PredictionLayers())
}

func TestOtherModelsOfAWrapperArePassedOver(t *testing.T) {
	for _, wrapper := range []string{`{"model_type": "kimi_k25", "text_config": %s}`, `{"llm_config": %s}`, `{"thinker_config": {"text_config": %s}}`} {
		c := architecture(t, "deepseek_v3")
		c.set(`"model_type": "kimi_k2"`)
		c.write("config.json", fmt.Appendf(nil, wrapper, c.read("config.json")))
		c.edit(func(all tensors) {
			all["talker.model.layers.5.mlp.gate.weight"], all["vision_encoder.blocks.5.mlp.experts.0.fc1.weight"] = zeros(2), zeros(2)
		})
		c.matches()
	}
}

func TestPublishersSpellingsOfTheLayersAreRead(t *testing.T) {
	for _, c := range []struct {
		architecture, keys string
		want               []int
	}{
		{"nemotron_h", `"layers_block_type": "-", "hybrid_override_pattern": "ME*E-E"`, []int{1, 3, 5}},
		{"step3p7", `"moe_layers_enum": "1,4,5"`, []int{1, 4, 5}},
		{"mimo_v2_flash", `"moe_layer_freq": [0, 0, 1, 0, 1, 1]`, []int{2, 4, 5}},
		{"axk2", `"moe_layer_freq": 2`, []int{2, 4}},
	} {
		checkpoint := architecture(t, c.architecture)
		checkpoint.set(c.keys)
		assert.Equal(t, c.want, checkpoint.model().Layers(), c.keys)
	}
}

func TestASettingMayDifferByLayer(t *testing.T) {
	for _, keys := range []string{`"moe_topk": [1, 1, 1, 1, 1, 3]`, `"moe_topk": 1, "per_layer_config": {"05": {"moe_topk": 3}}`} {
		c := architecture(t, "hunyuan_v1_moe")
		c.set(keys)
		c.matches()
	}
	c := architecture(t, "hunyuan_v1_moe")
	c.set(`"moe_topk": [3, 3]`)
	_ = c.refuses("moe_topk has 2 entries")
}

var wholeNumber = regexp.MustCompile(`([ \[])(\d+)([,\]\n])`)

func TestIntegersMayBeWrittenAsFloats(t *testing.T) {
	for _, fixture := range []string{"deepseek_v3", "ernie4_5_vl_moe", "qwen3_moe_fp8"} {
		c := copyOf(t, fixture)
		c.write("config.json", wholeNumber.ReplaceAll(c.read("config.json"), []byte("$1$2.0$3")))
		c.matches()
	}
	c := copyOf(t, "deepseek_v3")
	c.set(`"n_group": 2.5`)
	_ = c.refuses("n_group is 2.5, want int")
}

func TestOllamasGPTOSSAlternatesGateAndUp(t *testing.T) {
	c := architecture(t, "gguf_gpt_oss")
	all, layer := c.tensors(c.File), fmt.Sprintf("blk.%d.", c.Layer)
	for _, part := range []string{".weight", ".bias"} {
		gate, up := all[layer+"ffn_gate_exps"+part], all[layer+"ffn_up_exps"+part]
		row, fused := len(gate.Data)/gate.Shape[0]/gate.Shape[1], reshaped(gate, slices.Clone(gate.Shape)...)
		fused.Data, fused.Shape[1] = nil, 2*gate.Shape[1]
		for start := 0; start < len(gate.Data); start += row {
			fused.Data = slices.Concat(fused.Data, gate.Data[start:][:row], up.Data[start:][:row])
		}
		all[layer+"ffn_gate_up_exps"+part] = fused
		delete(all, layer+"ffn_gate_exps"+part)
		delete(all, layer+"ffn_up_exps"+part)
	}
	keys := map[string]int{"block_count": 6, "embedding_length": 16, "expert_count": 16, "expert_used_count": 3}
	c.write(c.File, ggufBytes(t, "gptoss", keys, all))
	c.matches()
}

func TestArchitecturesThatAreNoLayerSayWhy(t *testing.T) {
	c := copyOf(t, "mixtral")
	c.set(`"model_type": "switch_transformers"`)
	assert.ErrorIs(t, c.refuses("capacity for each sequence"), errors.ErrUnsupported)
}

func TestARegisteredFamilyReplacesABuiltInOne(t *testing.T) {
	_, err := models.NearestFamily("testdata/dots1", models.Options{})
	assert.ErrorContains(t, err, "written in Go")
}
