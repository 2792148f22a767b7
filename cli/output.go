package cli

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io/fs"
	"os"
	"os/signal"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"

	"github.com/moe/moe/internal/outfile"
	"github.com/moe/moe/models"
	"github.com/moe/moe/models/tensorfile"
)

// saving writes an output, unless the command was interrupted. A signal then only cancels the context of the write, since one
// that ended the process would leave the temporary file behind.
func saving(ctx context.Context, write func(context.Context) error) error {
	ctx, stop := signal.NotifyContext(ctx, os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	if err := context.Cause(ctx); err != nil {
		return err
	}
	return cmp.Or(write(ctx), context.Cause(ctx))
}

// needWritable fails before the work, rather than after it, if an output cannot be written, or would mix with what is printed.
func needWritable(output string) error {
	if output == "" {
		return nil
	}
	target, _ := os.Stat(output)
	for _, stream := range []*os.File{os.Stdout, os.Stderr} {
		// A device, such as /dev/null, keeps nothing that the two could spoil.
		if info, _ := stream.Stat(); os.SameFile(target, info) && info.Mode()&fs.ModeDevice == 0 {
			return fmt.Errorf("writing %s: the command prints its report or its errors there: name another file", output)
		}
	}
	return outfile.Check(output)
}

// sparing refuses an output that would replace one of the inputs.
func sparing(output string, inputs ...string) error {
	target, _ := os.Stat(output)
	for _, input := range inputs {
		if source, _ := os.Stat(input); os.SameFile(target, source) {
			return fmt.Errorf("writing %s would replace the input %s", output, input)
		}
	}
	return nil
}

var (
	// otherFormats are extensions under which neither a person nor a program expects safetensors.
	otherFormats = strings.Fields(`.npy .npz .gguf .pt .pth .ckpt .pkl .pickle .onnx .h5 .hdf5 .mat .parquet .arrow .json .jsonl .yaml .yml
		.csv .tsv .txt .md .jinja .model .py .xlsx .png .jpg .svg .pdf .gz .zip .zst`)
	// weightsName matches the names that loaders take for a checkpoint's weights, many of them by a pattern and without its index.
	weightsName = regexp.MustCompile(`(?i)^(model|pytorch_model|adapter_model|adapters|consolidated|weights).*\.(safetensors|bin)$`)
	// weightsTensor matches the names of a checkpoint's tensors.
	weightsTensor = regexp.MustCompile(`\.(q?weight|weight_packed)$|\.experts\.`)
)

// validateOutput refuses a name for a file of results that promises another format, or that would harm a checkpoint:
// the given model, or any other whose folder the file would land in.
func validateOutput(output, model string) error {
	if output == "" {
		return nil
	}
	paths := []string{output}
	if target, err := filepath.EvalSymlinks(output); err == nil {
		paths = append(paths, target)
	}
	for _, path := range paths {
		if extension := filepath.Ext(path); slices.Contains(otherFormats, strings.ToLower(extension)) {
			return fmt.Errorf("--output writes safetensors, not %s: name it %s.safetensors", extension, strings.TrimSuffix(path, extension))
		}
		if folder, name := filepath.Dir(path), filepath.Base(path); isModelFolder(folder) && weightsName.MatchString(name) || indexLists(folder, name) {
			return fmt.Errorf("--output would replace or hide the weights of the checkpoint in %s: choose another name than %s", folder, name)
		}
	}
	if tensorsAt(output, isResult) {
		return nil
	}
	if tensorsAt(output, isWeights) {
		return fmt.Errorf("--output would replace the weights in %s: choose another name", output)
	}
	if located, err := models.Locate(model); err == nil {
		model = located
	}
	files := []string{model}
	entries, _ := os.ReadDir(model) // opening the checkpoint reports what is wrong with it
	for _, entry := range entries {
		files = append(files, filepath.Join(model, entry.Name()))
	}
	return sparing(output, files...)
}

// isModelFolder reports whether a folder has the config of a checkpoint or of an adapter.
func isModelFolder(folder string) bool {
	return slices.ContainsFunc([]string{"config.json", "params.json", "adapter_config.json"}, func(name string) bool {
		_, err := os.Stat(filepath.Join(folder, name))
		return err == nil
	})
}

// indexLists reports whether an index in the folder names a shard, which need not have been downloaded yet.
func indexLists(folder, shard string) bool {
	indexes, _ := fs.Glob(os.DirFS(folder), "*.index.json")
	return slices.ContainsFunc(indexes, func(name string) bool {
		index, _ := os.ReadFile(filepath.Join(folder, name))
		return bytes.Contains(index, []byte(`"`+shard+`"`))
	})
}

// isResult reports whether a file is an earlier output, which may be replaced.
func isResult(f *tensorfile.File) bool {
	return slices.Equal(f.Names(), []string{"ids", "output", "weights"})
}

// isWeights tells a checkpoint's file by its content, since the blobs of Ollama and of the Hugging Face cache have only hashes for names.
func isWeights(f *tensorfile.File) bool {
	return f.Metadata() != nil || slices.ContainsFunc(f.Names(), weightsTensor.MatchString)
}

// tensorsAt reports whether path is a file of tensors that passes a test. It never reads from a pipe.
func tensorsAt(path string, test func(*tensorfile.File) bool) bool {
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() {
		return false
	}
	file, err := tensorfile.Open(path)
	if err != nil {
		return false
	}
	passed := test(file)
	return file.Close() == nil && passed
}
