// Package kernels is what package cuda and its drivers know of kernels: their images, and how one is launched.
//
// The images are embedded, so that programs need a driver and no toolkit. Their sources are in kernels/src,
// whose README says how to rebuild them.
package kernels

import (
	"embed"
	"encoding/json"
	"fmt"
	"io"
	"io/fs"
	"sync"

	"github.com/klauspost/compress/zstd"
)

//go:generate go run ../../kernels/internal/build

//go:embed built
var built embed.FS

// Target is the kind of GPU that an image is for.
type Target string

// The targets.
const (
	Hopper   Target = "hopper"   // sm_90a machine code
	Portable Target = "portable" // sm_80 machine code, and PTX for every later GPU
)

// Entry is what the manifest records of an image. Images that resemble each other are compressed together:
// an archive is one zstd stream of its images, one after the other.
type Entry struct {
	Module  string `json:"module"`
	Target  Target `json:"target"`
	Archive string `json:"archive"`
	Offset  int64  `json:"offset"` // in the decompressed archive
	Bytes   int64  `json:"bytes"`
	Sources string `json:"sources"` // the hash of the flags and sources that it was built from
	Sum     string `json:"sum"`     // its own hash
	// Relative says that the archive has the form that [ToRelative] gives.
	Relative bool `json:"relative,omitempty"`
}

// Fatbin returns the image that the entry's bytes of its archive stand for.
func (e Entry) Fatbin(stored []byte) []byte {
	if e.Relative {
		return fromRelative(stored)
	}
	return stored
}

// ManifestPath is where the manifest lies, from this package's folder.
const ManifestPath = "built/manifest.json"

// ReadManifest reads the manifest of a folder that is laid out as this package's is.
func ReadManifest(folder fs.FS) (entries []Entry, err error) {
	text, err := fs.ReadFile(folder, ManifestPath)
	if err != nil {
		return nil, err
	}
	err = json.Unmarshal(text, &entries)
	return entries, err
}

var manifest = sync.OnceValues(func() ([]Entry, error) { return ReadManifest(built) })

// Modules lists the modules that have an image for the target.
func Modules(target Target) ([]string, error) {
	entries, err := manifest()
	var modules []string
	for _, e := range entries {
		if e.Target == target {
			modules = append(modules, e.Module)
		}
	}
	return modules, err
}

// Image returns the fatbin of a module: the name of a .cu file in kernels/src, or of a weight format in
// kernels/src/formats/types.
func Image(module string, target Target) ([]byte, error) {
	entries, err := manifest()
	if err != nil {
		return nil, err
	}
	for _, e := range entries {
		if e.Module == module && e.Target == target {
			return extract(e)
		}
	}
	return nil, fmt.Errorf("there are no %s kernels for %s", target, module)
}

// extract decompresses an archive only as far as the image's end, so the most used images stand first.
func extract(e Entry) ([]byte, error) {
	file, err := built.Open(e.Archive)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	archive, err := zstd.NewReader(file, zstd.WithDecoderConcurrency(1))
	if err != nil {
		return nil, err
	}
	defer archive.Close()
	if _, err := io.CopyN(io.Discard, archive, e.Offset); err != nil {
		return nil, err
	}
	stored := make([]byte, e.Bytes)
	if _, err := io.ReadFull(archive, stored); err != nil {
		return nil, err
	}
	return e.Fatbin(stored), nil
}
