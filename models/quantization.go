package models

import (
	"cmp"
	"encoding/json"
	"maps"
	"slices"
)

// quantization is what a config says about its quantized tensors. Their types and names say the rest.
type quantization struct {
	method string
	// blocks are the sizes, outputs by inputs, that one FP8 scale may cover.
	blocks [][2]int
	// mlx is MLX's entry: the defaults, and the overrides under their modules' names.
	mlx map[string]json.RawMessage
}

var methods = []string{"", "fp8", "mxfp4", "compressed-tensors", "modelopt"}

// readQuantization takes each entry from the outer config, or else from that of the language model.
func readQuantization(outer, text *Config) quantization {
	entry := func(key string) Config {
		return Config{file: outer.file, values: Setting(outer, key, Setting[map[string]json.RawMessage](text, key, nil))}
	}
	c := entry("quantization_config")
	q := quantization{method: Setting(&c, "quant_method", ""), mlx: entry("quantization").values}
	if !slices.Contains(methods, q.method) {
		return q
	}
	sizes := [][]int{Setting[[]int](&c, "weight_block_size", nil)}
	groups := Setting[map[string]struct {
		Weights struct {
			Block json.RawMessage `json:"block_structure"`
		}
	}](&c, "config_groups", nil)
	for _, name := range slices.Sorted(maps.Keys(groups)) {
		group := Config{file: c.file, values: map[string]json.RawMessage{"block_structure": groups[name].Weights.Block}}
		sizes = append(sizes, Setting[[]int](&group, "block_structure", nil))
		c.fail(group.err)
	}
	for _, size := range sizes {
		switch {
		case size == nil:
		case len(size) != 2 || slices.Min(size) < 1 || slices.Max(size) > maxSize:
			c.Failf("quantization_config has the block size %v, want two numbers from 1 to %d", size, maxSize)
		default:
			q.blocks = append(q.blocks, [2]int(size))
		}
	}
	outer.fail(c.err)
	return q
}

// affine is MLX's setting for one module.
type affine struct {
	Mode      string
	Bits      int
	GroupSize int `json:"group_size"`
}

// affine returns a module's override, or else the defaults. What either leaves out is as in MLX itself.
func (c *Config) affine(module string) affine {
	entry := Config{file: c.file, values: c.quantization.mlx}
	var a affine
	if override := entry.values[module]; len(override) > 0 && override[0] == '{' {
		a = Setting(&entry, module, a)
	} else {
		a = affine{Setting(&entry, "mode", ""), Setting(&entry, "bits", 0), Setting(&entry, "group_size", 0)}
	}
	c.fail(entry.err)
	return affine{cmp.Or(a.Mode, "affine"), cmp.Or(a.Bits, 4), cmp.Or(a.GroupSize, 64)}
}
