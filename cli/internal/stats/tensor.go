package stats

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/moe/moe/cli/internal/dump"
	"github.com/moe/moe/internal/budget"
	"github.com/moe/moe/internal/capture"
	"github.com/moe/moe/models/tensorfile"
)

// Axes is what the three axes of a tensor of ids mean, in order.
type Axes string

// The orders of axes that are read.
const (
	TokensLayers Axes = "tokens,layers,k"
	LayersTokens Axes = "layers,tokens,k"
	BatchTokens  Axes = "batch,tokens,k"
)

// AllAxes lists the orders.
var AllAxes = []Axes{TokensLayers, LayersTokens, BatchTokens}

// The names of a tensor of ids: ours, and that of vLLM and SGLang.
const (
	ownName    = "ids"
	engineName = "routed_experts"
)

var errNoPhases = errors.New("--phase is for a trace, and this file has no phases")

// HasIDs reports whether a file has ids to count.
func HasIDs(file *tensorfile.File) bool {
	_, ok := idsName(file)
	return ok || capture.Layers(file.Names(), ownName) != nil
}

// idsName returns the name of a file's one tensor of ids.
func idsName(file *tensorfile.File) (name string, ok bool) {
	for _, name := range []string{ownName, engineName, tensorfile.ArrayName, "arr_0"} { // the last is numpy.savez's default
		if file.Has(name) {
			return name, true
		}
	}
	return "", false
}

func (c *Counts) addFile(file *tensorfile.File, o Options) error {
	name, ok := idsName(file)
	if layers := capture.Layers(file.Names(), ownName); !ok && layers != nil || capture.Is(file) {
		return c.addLayers(file, layers, o)
	}
	if !ok {
		return fmt.Errorf("it has no tensor %q or %q, but %.200s", ownName, engineName, cmp.Or(strings.Join(file.Names(), ", "), "nothing"))
	}
	t, err := file.Tensor(name)
	if err != nil {
		return err
	}
	return c.addTensor(t, o)
}

// addTensor counts [tokens, k] as one layer, and three axes as o says or else as the tensor's name implies.
func (c *Counts) addTensor(t tensorfile.Tensor, o Options) error {
	shape, axes := t.Shape, o.Axes
	switch {
	case o.Phase != AnyPhase:
		return errNoPhases
	case o.Layers != 0:
		values := 1
		for _, n := range shape {
			values *= n
		}
		if values%(o.Layers*o.TopK) != 0 || len(shape) == 3 && (shape[1] != o.Layers || shape[2] != o.TopK) {
			return fmt.Errorf("its ids, of the shape %v, are not whole tokens of %d layers and %d slots", shape, o.Layers, o.TopK)
		}
		shape, axes = []int{values / (o.Layers * o.TopK), o.Layers, o.TopK}, TokensLayers
	case len(shape) == 3 && t.Name == ownName:
		axes = cmp.Or(axes, BatchTokens)
	case len(shape) == 3:
		axes = cmp.Or(axes, TokensLayers)
	case len(shape) > 3 || axes != "":
		return fmt.Errorf("its ids have the shape %v, want [%s]", shape, cmp.Or(axes, "tokens,k] or ["+TokensLayers))
	case len(shape) < 2 && t.Name != ownName:
		return errors.New("its ids have no shape: give the model's layers and top-k, as in --dump-shape 48x8")
	default:
		shape = append(slices.Repeat([]int{1}, 3-len(shape)), shape...) // GGUF leaves out leading axes of 1
	}
	if err := budget.Host(4, shape[0], shape[1], shape[2]); err != nil {
		return err
	}
	ids, err := dump.Integers(t)
	if err != nil {
		return err
	}
	if axes != "" {
		c.Reading = "[" + strings.ReplaceAll(string(axes), ",", ", ") + "]"
	}
	for i, id := range ids {
		token, layer := i/shape[2], o.Layer
		switch axes {
		case TokensLayers:
			token, layer = token/shape[1], token%shape[1]
		case LayersTokens:
			token, layer = token%shape[1], token/shape[1]
		}
		if err := c.Add(layer, int(id), 1); err != nil {
			return fmt.Errorf("token %d, slot %d: %w", token, i%shape[2], err)
		}
	}
	if axes != "" && axes != BatchTokens && shape[2] > 1 {
		c.dropDense()
	}
	return nil
}

// dropDense removes the layers whose every slot is expert 0. No router with a top-k above 1 gives that:
// it is what an engine's buffer holds for a layer without experts.
func (c *Counts) dropDense() {
	var dense []int
	for layer, counts := range c.layers {
		if len(counts) == 2 && counts[0] == 0 {
			dense = append(dense, layer)
			delete(c.layers, layer)
		}
	}
	if slices.Sort(dense); dense != nil {
		c.Reading += fmt.Sprintf(", without the dense layers %v, which hold only zeros", dense)
	}
}
