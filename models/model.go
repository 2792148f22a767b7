// Package models reads the MoE layers of published checkpoints into descriptions that any device can load.
//
// A checkpoint is a folder with config.json and safetensors, or a GGUF file. Files are mapped, and a
// layer touches only its own shards and pages. Loading is strict: a tensor of the layer that is missing,
// misshapen or unused is an error that names it. What is well formed but cannot be run, such as a
// setting that no family applies, is an [errors.ErrUnsupported].
//
// A family is a short description: [ParseFamily] reads one, and [Register] or [Options.Family] puts it to use.
package models

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"sync"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/spans"
)

// Options changes how a checkpoint is read. The zero value is strict.
type Options struct {
	// AllowUnused lets a layer have tensors that its family does not read.
	AllowUnused bool
	// Family, if set, reads the checkpoint whatever its type.
	Family *Family
	// LoRA, if set, is the folder of a PEFT adapter, which the layers then include. One in the checkpoint's own folder always is.
	LoRA string
}

// Model is an open checkpoint. It is safe for concurrent use.
type Model struct {
	path    string
	options Options
	checkpoint
	layers   []int
	adapters []adapter

	mu sync.Mutex // guards the store
}

// checkpoint is what a format makes of its files.
type checkpoint struct {
	family      Family
	config      Config
	wholeConfig map[string]json.RawMessage // with what surrounds a text_config
	store       *store
	types       []string       // what the checkpoint calls itself, the most specific name first
	blocks      map[int][]site // for each layer, the places that may be its MoE block

	rotated rotation
}

// Open reads the config and the list of tensors of a checkpoint folder or a GGUF file, which may be named in
// any way that [Locate] knows. Of a GGUF that is split, any part may be named.
func Open(path string, options Options) (*Model, error) {
	path, open, err := opener(path)
	if err != nil {
		return nil, err
	}
	return newModel(path, options, open)
}

// opener locates a checkpoint, and returns the function that reads its config and lists its tensors.
func opener(name string) (path string, open func(string, *checkpoint) error, err error) {
	if path, err = Locate(name); err != nil {
		return "", nil, err
	}
	if info, err := os.Stat(path); err == nil && info.IsDir() {
		return path, openFolder, nil
	}
	return path, openGGUF, nil
}

func newModel(path string, options Options, open func(string, *checkpoint) error) (*Model, error) {
	m := &Model{path: path, options: options}
	m.store = newStore()
	err := open(path, &m.checkpoint)
	if err == nil {
		err = m.readAs(options.Family)
	}
	if err == nil {
		m.adapters, err = openAdapters(path, options.LoRA, m.store)
	}
	if err != nil {
		_ = m.Close() // the first error says more
		return nil, err
	}
	return m, nil
}

// readAs finds the MoE layers and their tensors, by the given family or else by that of the checkpoint's type.
func (m *Model) readAs(given *Family) (err error) {
	gguf := m.config.architecture != ""
	switch {
	case given != nil && gguf && given.description == nil:
		err = unsupportedf("family %s is written in Go, and only a description can read a GGUF file", given.Name)
	case given != nil:
		m.family, err = *given, given.check()
	case gguf:
		m.family, err = findArchitecture(&m.config)
	default:
		m.family, err = findFamily(m.types)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", m.config.file, err)
	}
	if m.layers, err = m.family.moeLayers(&m.config); err != nil {
		return err
	}
	if gguf {
		return m.findGGUFBlocks()
	}
	m.blocks = findSites(m.store.names(), layerName, besideBlock, m.family.blocks(), m.config.depth)
	return nil
}

// orClosed lets a model that was never opened behave as a closed one without layers.
func (m *Model) orClosed() *Model {
	if m == nil || m.store == nil {
		m = &Model{path: "no checkpoint"}
		m.store = newStore()
		m.store.closed.Store(true)
	}
	return m
}

// Family returns the name of the model's family, which for the built-in ones is its model_type in transformers.
func (m *Model) Family() string { return m.orClosed().family.Name }

// Layers returns the MoE layers that the config declares, counted from 0. There is at least one.
func (m *Model) Layers() []int { return slices.Clone(m.orClosed().layers) }

// PredictionLayers returns the multi-token prediction layers that have an MoE block. They are no part of a forward pass, so
// [Model.Layers] leaves them out, but [Model.Layer] reads them. Their numbers follow those of the decoder's layers.
func (m *Model) PredictionLayers() []int {
	m = m.orClosed()
	return slices.DeleteFunc(slices.Sorted(maps.Keys(m.blocks)), func(n int) bool { return !m.predicts(n) })
}

func (m *Model) predicts(n int) bool {
	if m.config.depth == 0 || n < m.config.depth {
		return false
	}
	s, err := chooseSite(m.blocks[n])
	if err != nil || s.evidence() == "" {
		return false
	}
	return n-m.config.depth < m.config.predictionLayers || predictionHead.MatchString(s.layer.prefix)
}

// Present returns those of [Model.Layers] that are on disk, which may be few in an excerpt or a partial download.
func (m *Model) Present() []int {
	m = m.orClosed()
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.present()
}

// First returns the first MoE layer that is on disk. If none is whole, it is the first that the files list,
// so that [Model.Layer] names what that one lacks. Files that list only prediction layers give the first of those.
func (m *Model) First() int {
	listed := slices.DeleteFunc(m.Layers(), func(n int) bool { return len(m.blocks[n]) == 0 })
	return slices.Concat(m.Present(), listed, m.PredictionLayers(), m.Layers(), []int{0})[0]
}

func (m *Model) present() []int {
	return slices.DeleteFunc(m.Layers(), func(n int) bool {
		s, err := chooseSite(m.blocks[n])
		if err == nil && len(m.store.gaps) > 0 {
			_, _, err = m.build(n, s) // no index says what the absent parts of a GGUF hold
		}
		return err != nil || !m.store.onDisk(s.owned())
	})
}

// Layer describes MoE layer n. It reads the routers and biases; the experts' weights are read, and
// rearranged if need be, when something first uses them. They are read-only, and borrowed from the model.
func (m *Model) Layer(n int) (experts.Spec, error) {
	spec, _, err := m.readLayer(n)
	return spec, err
}

// Tensors returns the full names of the tensors that make up MoE layer n, sorted.
func (m *Model) Tensors(n int) ([]string, error) {
	_, b, err := m.readLayer(n)
	if err != nil {
		return nil, err
	}
	return b.tensorsRead(), nil
}

func (m *Model) readLayer(n int) (spec experts.Spec, b *Block, err error) {
	m = m.orClosed()
	m.mu.Lock()
	defer m.mu.Unlock()
	s, err := m.siteOf(n)
	if err == nil {
		spec, b, err = m.build(n, s)
	}
	if err != nil {
		return experts.Spec{}, b, fmt.Errorf("%s: layer %d: %w", m.path, n, err)
	}
	return spec, b, nil
}

// siteOf returns the block of an MoE layer.
func (m *Model) siteOf(n int) (site, error) {
	if m.store.closed.Load() {
		return site{}, errModelClosed
	}
	s, err := chooseSite(m.blocks[n])
	switch declared := slices.Contains(m.layers, n) || m.predicts(n); {
	case !declared && err == nil && s.evidence() != "":
		return site{}, fmt.Errorf("%s makes the MoE layers %s, yet there is a tensor %q", m.config.file, spans.Format(m.layers), s.evidence())
	case !declared:
		return site{}, fmt.Errorf("it is not an MoE layer: the MoE layers are %s", spans.Format(m.layers))
	case len(m.blocks[n]) == 0:
		names := strings.Replace(fmt.Sprintf("model.layers.%d.%s.*", n, m.family.blocks()[0]), "...", ".experts.", 1)
		if m.config.architecture != "" {
			names = fmt.Sprintf("blk.%d.ffn_*", n)
		}
		missing := m.store.missing(names)
		if m.family.parsed && m.config.architecture == "" {
			missing = inField(missing, "block")
		}
		return site{}, fmt.Errorf("%w; the MoE layers present are %s", missing, spans.Format(m.present()))
	}
	return s, err
}

// build has the family read a layer. It returns the block too, which knows what was read.
func (m *Model) build(n int, s site) (experts.Spec, *Block, error) {
	b := &Block{Config: m.config.forLayer(n), store: m.store, site: s, scope: s.block, index: n, used: map[string]bool{}}
	if m.family.description == nil {
		b.hidden = b.Size("hidden_size")
	}
	spec := m.family.Layer(b)
	spec.Hidden = b.hidden
	if act := Setting(b.Config, "hidden_act", "silu"); !b.described && spec.Activation == (experts.Activation{}) && act != "silu" && act != "swish" {
		b.Unsupportedf("hidden_act is %s, and only silu is supported", b.show("hidden_act"))
	}
	b.refuseRotated(m.rotated)
	if !m.options.AllowUnused {
		b.refuseUnused()
	}
	if b.err != nil {
		return experts.Spec{}, b, b.err
	}
	if len(spec.Routers) == 0 {
		return experts.Spec{}, b, errors.New("there is no router")
	}
	if err := spec.Validate(); err != nil {
		return experts.Spec{}, b, fmt.Errorf("%w, by %s", err, b.sizesRead())
	}
	if b.adapt(&spec, m.family, m.adapters); b.err != nil {
		return experts.Spec{}, b, b.err
	}
	return spec, b, nil
}

// Close unmaps the files. It waits for the operations that are reading them, and using a layer's weights
// afterwards is an error, [experts.ErrClosed].
func (m *Model) Close() error {
	m = m.orClosed()
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.store.close()
}
