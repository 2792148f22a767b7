package main

import (
	"cmp"
	"path/filepath"
	"strings"
)

// image is one source, built for one target and perhaps one weight format.
type image struct{ source, format, target string }

var codes = map[string][]string{
	"hopper":   {"-gencode=arch=compute_90a,code=sm_90a"},
	"portable": {"-gencode=arch=compute_80,code=sm_80", "-gencode=arch=compute_80,code=compute_80"},
}

// images lists what the sources call for: the common kernels, and the products for each header in src/formats.
func images(root string) []image {
	formats, _ := filepath.Glob(filepath.Join(root, "src", "formats", "*.cuh")) // the pattern is well formed
	all := []image{{"fp8_activations", "", "hopper"}, {"logits_hopper", "", "hopper"}, {"one_launch", "", "hopper"}}
	for _, target := range []string{"hopper", "portable"} {
		for _, source := range []string{"logits", "select", "masks", "plan", "rows", "plain"} {
			all = append(all, image{source, "", target})
		}
		for _, header := range formats {
			all = append(all, image{"products", strings.TrimSuffix(filepath.Base(header), ".cuh"), target})
		}
	}
	return all
}

func (im image) module() string { return cmp.Or(im.format, im.source) }

func (im image) name() string { return im.module() + "." + im.target + ".fatbin.gz" }

// roots returns the files that the compiler starts from.
func (im image) roots() []string {
	if im.format == "" {
		return []string{im.source + ".cu"}
	}
	return []string{im.source + ".cu", "formats/" + im.format + ".cuh"}
}

func (im image) path(root string) string { return filepath.Join(root, "built", im.name()) }

func (im image) arguments() []string {
	arguments := []string{im.source + ".cu", "-ccbin=g++", "-O3", "-std=c++17", "-Werror=all-warnings", "-fatbin", "--no-compress"}
	if im.format != "" {
		arguments = append(arguments, "-I.", `-DFORMAT="`+im.roots()[1]+`"`)
	}
	return append(arguments, codes[im.target]...)
}
