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

var (
	hubID = regexp.MustCompile(`^(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(\w[\w.-]*(?:/\w[\w.-]*)*))?$`)
	// notAModel matches the GGUF files that stand beside a model: its vision projector and its importance matrix.
	notAModel  = regexp.MustCompile(`(?i)mmproj|(^|/)imatrix|\.imatrix\.gguf$`)
	partNumber = regexp.MustCompile(`-\d{5}(-of-\d{5}\.gguf)$`)
)

// Locate returns the checkpoint folder or the GGUF file that [Open] reads for a name, which may be:
//
//   - that folder or file;
//   - config.json, the index or a shard in that folder;
//   - a folder with one GGUF, whole or in parts;
//   - a model's folder in the Hugging Face cache, which stands for the snapshot of its main branch;
//   - the id of a model in that cache, as in "org/name" or "org/name@revision". Nothing is downloaded.
func Locate(name string) (string, error) {
	if folder, revision, ok := cachedModel(name); ok {
		return locateSnapshot(folder, revision)
	}
	info, err := os.Stat(name)
	switch {
	case errors.Is(err, fs.ErrNotExist) && hubID.MatchString(name):
		if strings.Contains(name, "/") && !exists(filepath.Dir(name)) {
			err = fmt.Errorf("%w, and it is no model in the Hugging Face cache, %s", err, hubCache())
		}
		return "", err
	case err != nil:
		return "", err
	case info.IsDir():
		return locateInFolder(name)
	}
	folder, base := filepath.Dir(name), filepath.Base(name)
	if (base == configFile || base == indexFile || strings.HasSuffix(base, ".safetensors")) && exists(filepath.Join(folder, configFile)) {
		return folder, checkIsShard(folder, name)
	}
	return name, nil
}

// cachedModel returns a model's folder in the cache, if a name is the id of one there and is no path.
func cachedModel(name string) (folder, revision string, ok bool) {
	id := hubID.FindStringSubmatch(name)
	if id == nil || exists(name) {
		return "", "", false
	}
	folder = filepath.Join(hubCache(), "models--"+strings.ReplaceAll(id[1], "/", "--"))
	return folder, id[2], exists(folder)
}

// checkIsShard keeps the name of a stray file of tensors from standing for the checkpoint beside it.
func checkIsShard(folder, name string) error {
	if !strings.HasSuffix(name, ".safetensors") {
		return nil
	}
	s := newStore()
	err := listShards(folder, s)
	if err == nil && !slices.Contains(s.shards(s.names()), filepath.Clean(name)) {
		err = fmt.Errorf("%s is not a part of the checkpoint in its folder: name the folder to open that", name)
	}
	return errors.Join(err, s.close())
}

func locateInFolder(folder string) (string, error) {
	configured := exists(filepath.Join(folder, configFile))
	if configured && len(glob(folder, "model*.safetensors*")) > 0 {
		return folder, nil
	}
	models := ggufModels(folder, "*.gguf")
	if len(models) == 0 {
		models = ggufModels(folder, "*/*.gguf") // repositories keep a split file in a folder of its own
	}
	switch {
	case len(models) == 1:
		return filepath.Join(folder, models[0]), nil
	case len(models) > 1:
		return "", fmt.Errorf("%s holds several GGUF files; name one: %s", folder, someOf(models))
	case !configured && exists(filepath.Join(folder, "snapshots")):
		return locateSnapshot(folder, "")
	case !configured && exists(filepath.Join(folder, adapterConfigFile)):
		return "", fmt.Errorf("%s holds an adapter and no %s: name its base model, and give this folder as the LoRA", folder, configFile)
	}
	return folder, nil
}

// ggufModels returns the first file that is there of each GGUF model.
func ggufModels(folder, pattern string) []string {
	return slices.CompactFunc(slices.DeleteFunc(glob(folder, pattern), notAModel.MatchString), func(a, b string) bool {
		return partNumber.ReplaceAllString(a, "$1") == partNumber.ReplaceAllString(b, "$1")
	})
}

// locateSnapshot opens a branch, tag or commit in a model's folder of the cache. Without one it takes main, or else the only snapshot.
func locateSnapshot(folder, revision string) (string, error) {
	snapshot, err := snapshotOf(folder, revision)
	if err != nil {
		return "", err
	}
	return locateInFolder(snapshot)
}

func snapshotOf(folder, revision string) (string, error) {
	commit := revision
	if text, err := os.ReadFile(filepath.Join(folder, "refs", cmp.Or(revision, "main"))); err == nil {
		commit = strings.TrimSpace(string(text))
	}
	all := glob(folder, "snapshots/*")
	found := slices.DeleteFunc(slices.Clone(all), func(snapshot string) bool { return !strings.HasPrefix(filepath.Base(snapshot), commit) })
	switch {
	case len(found) == 1:
		return filepath.Join(folder, found[0]), nil
	case len(found) > 1:
		return "", fmt.Errorf("%s holds several snapshots; name one: %s", folder, someOf(found))
	}
	return "", fmt.Errorf("%s holds no snapshot of %s: %w", folder, cmp.Or(revision, "main"), fs.ErrNotExist)
}

// hubCache returns the folder in which huggingface_hub keeps models.
func hubCache() string {
	home, _ := os.UserHomeDir() // without one, the cache is not found
	caches := cmp.Or(os.Getenv("XDG_CACHE_HOME"), filepath.Join(home, ".cache"))
	root := cmp.Or(os.Getenv("HF_HOME"), filepath.Join(caches, "huggingface"))
	cache := cmp.Or(os.Getenv("HF_HUB_CACHE"), os.Getenv("HUGGINGFACE_HUB_CACHE"), filepath.Join(root, "hub"))
	if rest, ok := strings.CutPrefix(cache, "~/"); ok {
		return filepath.Join(home, rest)
	}
	return cache
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

// glob returns the names that match inside a folder, sorted. It leaves out hidden files, such as the "._" twins that macOS makes.
func glob(folder, pattern string) []string {
	found, _ := fs.Glob(os.DirFS(folder), pattern) // fails only for a bad pattern
	return slices.DeleteFunc(found, func(name string) bool { return strings.HasPrefix(filepath.Base(name), ".") })
}

// someOf lists the first few names.
func someOf(names []string) string {
	const shown = 8
	if len(names) > shown {
		return fmt.Sprintf("%s and %d more", strings.Join(names[:shown], ", "), len(names)-shown)
	}
	return strings.Join(names, ", ")
}
