// Package kernels embeds the CUDA kernels, so that programs need a driver and no toolkit.
//
// The sources are in src, and built holds an image of each for each target. With nvcc 12.9 on the PATH,
// go generate rebuilds the images whose sources changed; a test fails while any is stale.
package kernels

import (
	"compress/gzip"
	"embed"
	"errors"
	"io"
)

//go:generate go run ./internal/build

//go:embed built/*.fatbin.gz
var built embed.FS

// Target is the kind of GPU that an image is for.
type Target string

// The targets.
const (
	Hopper   Target = "hopper"   // sm_90a machine code
	Portable Target = "portable" // sm_80 machine code, and PTX for every later GPU
)

// Image returns the fatbin of a module: the name of a source in src, or of a weight format in
// src/formats. Which modules there are is private to package cuda.
func Image(module string, target Target) ([]byte, error) {
	file, err := built.Open("built/" + module + "." + string(target) + ".fatbin.gz")
	if err != nil {
		return nil, err
	}
	plain, err := gzip.NewReader(file)
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	image, err := io.ReadAll(plain)
	return image, errors.Join(err, file.Close())
}
