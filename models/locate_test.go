package models_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/moe/moe/models"
)

func TestAModelInTheCacheOpensByItsIDOrItsFolder(t *testing.T) {
	home := t.TempDir()
	t.Setenv("HF_HOME", home)
	t.Setenv("HF_HUB_CACHE", "")
	t.Setenv("HUGGINGFACE_HUB_CACHE", "")
	cache := &checkpoint{t: t, dir: filepath.Join(home, "hub", "models--an-org--a.model")}
	locate := func(name string) string { return must[string](t)(models.Locate(name)) }
	require.NoError(t, os.CopyFS(cache.path("snapshots/0da7"), os.DirFS(filepath.Join(fixtures, "mixtral"))))
	assert.Equal(t, cache.path("snapshots/0da7"), locate(cache.dir))

	require.NoError(t, os.CopyFS(cache.path("snapshots/f00d"), os.DirFS(filepath.Join(fixtures, "gguf_olmoe"))))
	_, err := models.Locate("an-org/a.model")
	require.ErrorContains(t, err, "several snapshots")

	require.NoError(t, os.Mkdir(cache.path("refs"), 0o755))
	cache.write("refs/main", []byte("0da7\n"))
	assert.Equal(t, cache.path("snapshots/0da7"), locate(cache.dir))
	require.NoError(t, os.MkdirAll(cache.path("refs/refs/pr"), 0o755))
	cache.write("refs/refs/pr/1", []byte("f00d"))
	for name, family := range map[string]string{"an-org/a.model": "mixtral", "an-org/a.model@f0": "olmoe", "an-org/a.model@refs/pr/1": "olmoe"} {
		m := must[*models.Model](t)(models.Open(name, models.Options{}))
		assert.Equal(t, family, m.Family())
		assert.NoError(t, m.Close())
	}
	for name, want := range map[string]string{"an-org/other": "Hugging Face cache", "an-org/a.model@v2": "no snapshot of v2"} {
		_, err := models.Locate(name)
		assert.ErrorIs(t, err, os.ErrNotExist)
		assert.ErrorContains(t, err, want)
	}
}

func TestAFolderStandsForItsOnlyGGUF(t *testing.T) {
	c := copyOf(t, "gguf_qwen3_moe_split")
	c.File = ""
	for _, other := range []string{"mmproj-F16.gguf", "imatrix.gguf", "._model.gguf"} {
		c.write(other, nil)
	}
	c.matches()
	c.write("config.json", []byte("{}"))
	c.matches()
	c.write("other.gguf", nil)
	_ = c.refuses("several GGUF files", "model-00001-of-00003.gguf, other.gguf")
}

func TestAFileOfACheckpointStandsForItsFolder(t *testing.T) {
	for fixture, files := range map[string][]string{
		"mixtral":           {"model.safetensors", "config.json"},
		"qwen3_moe_sharded": {"model-00002-of-00003.safetensors", index},
	} {
		c := copyOf(t, fixture)
		for _, c.File = range files {
			c.matches()
			assert.Equal(t, c.dir, c.model().Path())
		}
		c.File = "case.safetensors"
		_ = c.refuses(c.File, "is not a part of the checkpoint")
	}
}

func TestOnlyAWholeSeriesOfShardsOverridesTheIndex(t *testing.T) {
	c := copyOf(t, "qwen3_moe_sharded")
	c.remove(index)
	c.matches()

	c = copyOf(t, "qwen3_moe_stale_index")
	require.NoError(t, os.Rename(c.path("model-00001-of-00001.safetensors"), c.path("model-00001-of-00002.safetensors")))
	assert.ErrorIs(t, c.refuses("-of-00013.safetensors"), os.ErrNotExist)
}

func TestWeightsThatTheConfigNamesAreNotPassedOver(t *testing.T) {
	for fixture, usual := range map[string]string{"mixtral": "model.safetensors", "qwen3_moe_sharded": index} {
		c := copyOf(t, fixture)
		c.set(`"transformers_weights": "` + usual + `"`)
		c.matches()
		c.set(`"transformers_weights": "tuned.safetensors"`)
		_ = c.refuses("transformers_weights", "tuned.safetensors")
	}
}
