package models

import (
	"encoding/json"
	"fmt"
	"reflect"
	"slices"
	"strings"

	"github.com/moe/moe/router"
)

// Limits on what a config may declare.
const (
	maxLayers = 4096
	maxSize   = 1 << 24
	// maxValueBytes is for a value that is read, unless it is an object.
	maxValueBytes = 256 << 10
)

// The spellings in use, which every family accepts.
var (
	expertKeys = []string{"num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"}
	topKKeys   = []string{"num_experts_per_tok", "moe_k", "moe_topk", "experts_per_token"}
)

// Config is a model's config.json, or its text_config if it has one. A null counts as absent.
//
// Reading returns no errors. The first failure is kept and becomes the error of [Open] or [Model.Layer];
// until then, reads return harmless values.
type Config struct {
	file         string
	values       map[string]json.RawMessage
	quantization quantization

	sizes []string // those read so far, to explain a shape
	err   error
}

// Failf refuses the checkpoint, unless something else already has.
func (c *Config) Failf(format string, args ...any) {
	c.fail(fmt.Errorf("%s: %w", c.file, fmt.Errorf(format, args...)))
}

func (c *Config) fail(err error) {
	if c.err == nil {
		c.err = err
	}
}

// Setting returns the value of a key, decoded as by encoding/json, or fallback if it is absent.
func Setting[T any](c *Config, key string, fallback T) T {
	if !c.has(key) {
		return fallback
	}
	if text := c.values[key]; len(text) > maxValueBytes && text[0] != '{' {
		c.Failf("%s takes %d bytes, and the limit is %d", key, len(text), maxValueBytes)
		return fallback
	}
	var value T
	if err := json.Unmarshal(c.values[key], &value); err != nil {
		c.Failf("%s is %s, want %v", key, c.show(key), reflect.TypeFor[T]())
		return fallback
	}
	return value
}

// Size returns a positive integer that must be present, under any of several spellings. They must agree.
func (c *Config) Size(spellings ...string) int { return c.atMost(maxSize, spellings...) }

func (c *Config) size(most int, spellings []string, read func(key string) int) int {
	found, size := "", 1
	for _, key := range spellings {
		if !c.has(key) {
			continue
		}
		switch n := read(key); {
		case n < 1 || n > most:
			c.Failf("%s is %s, want 1 to %d", key, c.show(key), most)
		case found == "":
			found, size = key, n
			c.note(key)
		case n != size:
			c.Failf("%s is %s, but %s is %s", found, c.show(found), key, c.show(key))
		}
	}
	if found == "" {
		c.Failf("%s is missing", strings.Join(spellings, " or "))
	}
	return size
}

// LayersWhere returns the layers, of num_hidden_layers, that pass a test.
func (c *Config) LayersWhere(test func(layer int) bool) []int {
	return where(c.atMost(maxLayers, "num_hidden_layers"), test)
}

func where(count int, test func(int) bool) []int {
	var layers []int
	for layer := range count {
		if test(layer) {
			layers = append(layers, layer)
		}
	}
	return layers
}

func (c *Config) atMost(most int, spellings ...string) int {
	return c.size(most, spellings, func(key string) int { return Setting(c, key, 1) })
}

func (c *Config) expertCount() int { return c.atMost(router.MaxExperts, expertKeys...) }

func (c *Config) topK() int { return c.atMost(router.MaxTopK, topKKeys...) }

// count reads an optional integer of at least least.
func (c *Config) count(key string, fallback, least int) int {
	n := Setting(c, key, fallback)
	if n < least || n > maxSize {
		c.Failf("%s is %d, want %d to %d", key, n, least, maxSize)
		return fallback
	}
	c.note(key)
	return n
}

// scale reads the factor of the mixing weights. To a router, 0 would mean 1.
func (c *Config) scale(key string, fallback float32) float32 {
	c.refuseNull(key)
	scale := Setting(c, key, fallback)
	if scale <= 0 {
		c.Failf("%s is %v, want a positive number", key, scale)
	}
	return scale
}

// refuseNull is for keys whose null Python would not take for the default.
func (c *Config) refuseNull(keys ...string) {
	for _, key := range keys {
		if c.null(key) {
			c.Failf("%s is null, which could mean either its default or none", key)
		}
	}
}

// expect refuses a setting that is present with another value: one on which implementations disagree,
// or that none of them runs.
func expect[T comparable](c *Config, key string, allowed ...T) {
	if !slices.Contains(allowed, Setting(c, key, allowed[0])) {
		c.Failf("%w", unsupportedf("%s is %s, and only %v is supported", key, c.show(key), allowed[0]))
	}
}

func (c *Config) null(key string) bool { return string(c.values[key]) == "null" }

func (c *Config) has(key string) bool { return c.values[key] != nil && !c.null(key) }

// show returns a value on one short line.
func (c *Config) show(key string) string {
	return fmt.Sprintf("%.60s", strings.Join(strings.Fields(fmt.Sprintf("%.1000s", c.values[key])), " "))
}

func (c *Config) note(key string) {
	if size := key + " " + c.show(key); c.has(key) && !slices.Contains(c.sizes, size) {
		c.sizes = append(c.sizes, size)
	}
}

func (c *Config) sizesRead() string {
	return fmt.Sprintf("%s (%s)", c.file, strings.Join(c.sizes, ", "))
}
