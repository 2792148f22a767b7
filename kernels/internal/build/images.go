package main

import (
	"path/filepath"
	"strings"
)

// image is one source, built for one target and perhaps one weight type.
type image struct{ source, weights, target string }

var codes = map[string][]string{
	"hopper":   {"-gencode=arch=compute_90a,code=sm_90a"},
	"portable": {"-gencode=arch=compute_80,code=sm_80", "-gencode=arch=compute_80,code=compute_80"},
}

func images() []image {
	var all []image
	for _, target := range []string{"hopper", "portable"} {
		for _, source := range []string{"logits", "select", "masks", "plan", "rows", "plain"} {
			all = append(all, image{source, "", target})
		}
		for _, weights := range []string{"bf16", "f16"} {
			all = append(all, image{"few_tokens", weights, target}, image{"grouped_" + target, weights, target})
		}
	}
	return all
}

func (im image) name() string {
	if im.weights == "" {
		return im.source + "." + im.target + ".fatbin"
	}
	return im.source + "." + im.weights + "." + im.target + ".fatbin"
}

func (im image) path(root string) string { return filepath.Join(root, "built", im.name()) }

func (im image) arguments() []string {
	arguments := []string{im.source + ".cu", "-ccbin=g++", "-O3", "-std=c++17", "-Werror=all-warnings", "-fatbin", "-Xfatbin=-compress-all"}
	if im.weights != "" {
		arguments = append(arguments, "-DkWeights=k"+strings.ToUpper(im.weights))
	}
	return append(arguments, codes[im.target]...)
}
