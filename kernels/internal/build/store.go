package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/klauspost/compress/zstd"

	"github.com/moe/moe/internal/kernels"
)

// built is a fatbin, with the hash of the sources that it came from.
type built struct {
	fatbin  []byte
	sources string
}

// store is the contents of the archives.
type store struct {
	root     string
	images   map[string]built  // by the image's name
	archives map[string][]byte // decompressed, as they are on the disk
}

// openStore leaves out any image whose bytes are not those that the manifest records.
func openStore(root string) (*store, error) {
	folder := os.DirFS(filepath.Join(root, packageFolder))
	entries, err := kernels.ReadManifest(folder)
	if err != nil {
		return nil, err
	}
	decoder, err := zstd.NewReader(nil)
	if err != nil {
		return nil, err
	}
	defer decoder.Close()
	s := &store{root, map[string]built{}, map[string][]byte{}}
	for _, e := range entries {
		archive, known := s.archives[e.Archive]
		if !known {
			packed, err := fs.ReadFile(folder, e.Archive)
			if err == nil {
				archive, err = decoder.DecodeAll(packed, nil)
			}
			if err != nil && !errors.Is(err, fs.ErrNotExist) {
				return nil, fmt.Errorf("reading %s: %w", e.Archive, err)
			}
			s.archives[e.Archive] = archive
		}
		if end := e.Offset + e.Bytes; end <= int64(len(archive)) {
			if fatbin := e.Fatbin(archive[e.Offset:end]); hash(fatbin) == e.Sum {
				s.images[e.Module+"."+string(e.Target)] = built{fatbin, e.Sources}
			}
		}
	}
	return s, nil
}

// stale returns the images that are missing, or were built from other sources.
func (s *store) stale() ([]image, error) {
	var outdated []image
	for _, im := range images(s.root) {
		sources, err := im.sourceHash(s.root)
		if err != nil {
			return nil, err
		}
		if s.images[im.String()].sources != sources {
			outdated = append(outdated, im)
		}
	}
	return outdated, nil
}

// requireCurrent reports the images that are stale.
func (s *store) requireCurrent() error {
	outdated, err := s.stale()
	if len(outdated) > 0 {
		return fmt.Errorf("these images are stale, so run %s: %v", regenerate, outdated)
	}
	return err
}

// save writes the manifest, and the archives whose contents changed. It removes those that no image is in any more.
func (s *store) save() error {
	archives := map[string][]byte{}
	var lines [][]byte
	for _, im := range images(s.root) {
		b, ok := s.images[im.String()]
		if !ok {
			continue
		}
		name, stored, relative := im.archive(), b.fatbin, im.target == kernels.Portable // only those have PTX
		if relative {
			stored = kernels.ToRelative(stored)
		}
		line, err := json.Marshal(kernels.Entry{
			Module: im.module(), Target: im.target, Archive: name, Offset: int64(len(archives[name])), Bytes: int64(len(stored)),
			Sources: b.sources, Sum: hash(b.fatbin), Relative: relative,
		})
		if err != nil {
			return err
		}
		lines, archives[name] = append(lines, line), append(archives[name], stored...)
	}
	for name, archive := range archives {
		if bytes.Equal(archive, s.archives[name]) {
			continue
		}
		if err := compress(filepath.Join(s.root, packageFolder, name), archive); err != nil {
			return err
		}
	}
	for name := range s.archives {
		if archives[name] == nil {
			if err := os.RemoveAll(filepath.Join(s.root, packageFolder, name)); err != nil {
				return err
			}
		}
	}
	manifest := fmt.Appendf(nil, "[\n%s\n]\n", bytes.Join(lines, []byte(",\n")))
	return os.WriteFile(filepath.Join(s.root, packageFolder, kernels.ManifestPath), manifest, 0o644)
}

// compress runs the zstd command, which has stronger levels than the Go package. Its search reaches back 32 MB, which
// is a whole archive. A reader has to allocate that window, so the command is told the size, and asks for no more.
func compress(path string, data []byte) error {
	command := exec.Command("zstd", "-19", "--zstd=wlog=25,clog=26", "--quiet", "--force", fmt.Sprint("--stream-size=", len(data)), "-o", path)
	command.Stdin = bytes.NewReader(data)
	if output, err := command.CombinedOutput(); err != nil {
		return fmt.Errorf("compressing %s: %w: %s", path, err, output)
	}
	return nil
}
