package models

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

const (
	configFile  = "config.json"
	weightsFile = "model.safetensors"
	indexFile   = "model.safetensors.index.json"
)

var (
	layerName = regexp.MustCompile(`^(?:.*\.)?layers\.(\d+)\.([^.]+)\.`)
	// Multi-token prediction heads have layers of their own, numbered from 0 again.
	predictionHead = regexp.MustCompile(`(^|\.)mtp[._]`)
)

func openFolder(folder string, c *checkpoint) (err error) {
	if c.config, c.family, err = readConfig(folder); err != nil {
		return err
	}
	if err := listShards(folder, c.store); err != nil {
		return err
	}
	c.hiddenKey, c.pattern = "hidden_size", "model.layers.%d."+c.family.Blocks[0]+".*"
	c.blocks = scopes(c.store.names(), func(name string) (prefix, layer string) {
		m := layerName.FindStringSubmatch(name)
		if m == nil || !slices.Contains(c.family.Blocks, m[2]) || predictionHead.MatchString(m[0]) {
			return "", ""
		}
		return m[0], m[1]
	})
	return nil
}

func readConfig(folder string) (Config, Family, error) {
	outer := Config{file: filepath.Join(folder, configFile)}
	if err := readJSON(outer.file, configLimits, &outer.values); err != nil {
		if errors.Is(err, fs.ErrNotExist) {
			err = fmt.Errorf("%w%s", err, nearby(folder))
		}
		return Config{}, Family{}, err
	}
	text := Config{file: outer.file, values: Setting(&outer, "text_config", outer.values)}
	names := slices.DeleteFunc([]string{Setting(&outer, "model_type", ""), Setting(&text, "model_type", "")},
		func(name string) bool { return name == "" })
	if len(names) == 0 {
		names = Setting[[]string](&outer, "architectures", nil)
	}
	text.quantization = readQuantization(&outer, &text)
	family, err := findFamily(names)
	if err != nil {
		outer.Failf("%w", err)
	}
	return text, family, cmp.Or(text.err, outer.err)
}

// nearby points to a checkpoint inside a folder that is not one itself.
func nearby(folder string) string {
	if found, _ := fs.Glob(os.DirFS(folder), "*.gguf"); len(found) > 0 {
		return "; to open a GGUF, name the file, such as " + found[0]
	}
	if found, _ := fs.Glob(os.DirFS(folder), "snapshots/*"); len(found) > 0 {
		return "; in a Hugging Face cache, name a snapshot, such as " + filepath.Join(folder, found[0])
	}
	return ""
}

// listShards takes the single file before the index, as transformers does: a merge can leave a stale index.
func listShards(folder string, s *store) error {
	single := filepath.Join(folder, weightsFile)
	if _, err := os.Lstat(single); err == nil {
		return s.addFile(single)
	}
	var index struct {
		Shards map[string]string `json:"weight_map"`
	}
	path := filepath.Join(folder, indexFile)
	switch err := readJSON(path, indexLimits, &index); {
	case errors.Is(err, fs.ErrNotExist):
		return fmt.Errorf("%s has neither %s nor %s", folder, weightsFile, indexFile)
	case err != nil:
		return err
	case len(index.Shards) == 0:
		return fmt.Errorf("%s: weight_map is missing or empty", path)
	}
	for name, shard := range index.Shards {
		// The name is judged, not its target: a Hugging Face snapshot is all links to files outside it.
		if !filepath.IsLocal(strings.ReplaceAll(shard, `\`, "/")) {
			return fmt.Errorf("%s: the shard %.300q of tensor %.300q is not inside the folder", path, shard, name)
		}
		s.paths[name] = filepath.Join(folder, shard)
	}
	return nil
}
