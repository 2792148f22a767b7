// Package kernels is what package cuda and its drivers know of kernels: their images, and how one is launched.
package kernels

import (
	"compress/gzip"
	"errors"
	"io"
	"io/fs"
)

// Built holds the images. Importing the module's top-level package kernels, which lies beside them, sets it.
var Built fs.FS

// Target is the kind of GPU that an image is for.
type Target string

// The targets.
const (
	Hopper   Target = "hopper"   // sm_90a machine code
	Portable Target = "portable" // sm_80 machine code, and PTX for every later GPU
)

// Image returns the fatbin of a module: the name of a source in kernels/src, or of a weight format in
// its formats folder.
func Image(module string, target Target) ([]byte, error) {
	file, err := Built.Open("built/" + module + "." + string(target) + ".fatbin.gz")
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
