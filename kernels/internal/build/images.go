package main

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/moe/moe/internal/kernels"
)

// Folders, from the module's root.
const (
	sourceFolder  = "kernels/src"
	packageFolder = "internal/kernels"
)

// image is one source, built for one target and perhaps one weight format.
type image struct {
	source, format string
	target         kernels.Target
}

var codes = map[kernels.Target][]string{
	kernels.Hopper:   {"-gencode=arch=compute_90a,code=sm_90a"},
	kernels.Portable: {"-gencode=arch=compute_80,code=sm_80", "-gencode=arch=compute_80,code=compute_80"},
}

var (
	commonSources = []string{"route/select", "schedule/sort", "rows/rows", "route/logits", "route/masks", "products/plain", "products/adapters"}
	hopperSources = []string{"products/one_launch", "products/one_launch_any", "route/logits_hopper", "products/latent"}
	// An image takes longer to reach the later it stands in its archive, so the most used formats come first.
	usualFormats = []string{"bf16", "q4_k", "q6_k", "mxfp4", "f8_e4m3_wide", "q4_0", "f16", "int4_g128", "u4_wide", "q8_0", "q5_k", "u4", "nvfp4", "iq4_xs"}
)

// images lists what the sources call for, in the order of the archives: the common kernels, and the products for
// each header in formats/types.
func images(root string) []image {
	formats := slices.Clone(usualFormats)
	headers, _ := filepath.Glob(filepath.Join(root, sourceFolder, "formats", "types", "*.cuh")) // the pattern is well formed
	for _, header := range headers {
		if format := strings.TrimSuffix(filepath.Base(header), ".cuh"); !slices.Contains(formats, format) {
			formats = append(formats, format)
		}
	}
	var all []image
	for _, source := range hopperSources {
		all = append(all, image{source, "", kernels.Hopper})
	}
	for _, target := range []kernels.Target{kernels.Hopper, kernels.Portable} {
		for _, source := range commonSources {
			all = append(all, image{source, "", target})
		}
		for _, format := range formats {
			all = append(all, image{"products/products", format, target})
		}
	}
	// Only Hopper has kernels for FP8 activations, and so a use for the packing that serves them.
	all = slices.DeleteFunc(all, func(im image) bool { return im.format == "mxfp4_nibbles" && im.target != kernels.Hopper })
	return append(all, image{"products/fp8_e4m3", "", kernels.Hopper}, image{"products/fp8_mxfp4", "", kernels.Hopper})
}

func (im image) module() string { return cmp.Or(im.format, path.Base(im.source)) }

func (im image) String() string { return im.module() + "." + string(im.target) }

func (im image) matches(pattern string) bool {
	matched, _ := path.Match(pattern, im.String()) // rebuild has checked the pattern
	return matched
}

// guests are modules that share the archive of one that they resemble. They stand behind it, and so do not delay it.
var guests = map[string]string{"one_launch_any": "one_launch", "masks": "select", "plain": "sort", "adapters": "sort", "latent": "logits_hopper", "fp8_e4m3": "formats", "fp8_mxfp4": "formats"}

// archive returns the path of the image's archive, from packageFolder. The formats share one, which makes them much
// smaller. What most programs load starts an archive, so that reaching it decompresses nothing else.
func (im image) archive() string {
	name := cmp.Or(guests[im.module()], im.module())
	if im.target == kernels.Hopper && (im.format == "bf16" || im.format == "f16") {
		name = "dense"
	} else if im.format != "" {
		name = "formats"
	}
	return "built/" + name + "." + string(im.target) + ".zst"
}

// roots returns the files that the compiler starts from.
func (im image) roots() []string {
	if im.format == "" {
		return []string{im.source + ".cu"}
	}
	return []string{im.source + ".cu", "formats/types/" + im.format + ".cuh"}
}

func (im image) arguments() []string {
	arguments := []string{im.source + ".cu", "-I.", "-ccbin=g++", "-O3", "-std=c++17", "-Werror=all-warnings", "-fatbin", "--no-compress"}
	if im.format != "" {
		arguments = append(arguments, `-DFORMAT="`+im.roots()[1]+`"`)
	}
	return append(arguments, codes[im.target]...)
}

var include = regexp.MustCompile(`^#include "(.+)"`)

// sourceHash covers the flags, and the code of every file that the compiler reads. It leaves out comments and blank
// lines, so that changing those needs no rebuild.
func (im image) sourceHash(root string) (string, error) {
	code := fmt.Append(nil, im.arguments())
	for files, i := im.roots(), 0; i < len(files); i++ {
		text, err := os.ReadFile(filepath.Join(root, sourceFolder, files[i]))
		if err != nil {
			return "", err
		}
		for line := range strings.Lines(string(text)) {
			// A quote in front of the slashes may have opened a string, so such a line counts whole.
			if before, _, _ := strings.Cut(line, "//"); strings.Count(before, `"`)%2 == 0 {
				line = before
			}
			if line = strings.TrimSpace(line); line != "" {
				code = fmt.Appendln(code, line)
			}
			if match := include.FindStringSubmatch(line); match != nil && !slices.Contains(files, match[1]) {
				files = append(files, match[1])
			}
		}
	}
	return hash(code), nil
}

func hash(data []byte) string { return fmt.Sprintf("%.16x", sha256.Sum256(data)) }
