package cli

import (
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/models"
)

// layerFlags chooses a layer of a checkpoint.
type layerFlags struct {
	Layer       *layerIndex `help:"The layer's index, or for run and check all (default: the first MoE layer on disk)." placeholder:"N"`
	AllowUnused bool        `help:"Load a layer even if it has tensors that its family does not use."`
	Family      string      `help:"Read the checkpoint by this description of a family, whatever its type." placeholder:"FILE"`
	LoRA        string      `help:"Apply the LoRA that PEFT saved in this folder." name:"lora" placeholder:"DIR"`
}

// arithmeticFlags chooses how a layer rounds.
type arithmeticFlags struct {
	FP8Activations bool `help:"Let the GPU round activations to FP8 in products with f8_e4m3 or mxfp4 weights." name:"fp8-activations"`
	BatchInvariant bool `help:"Give a token the same ids and output bits alone and in any batch."`
}

// modelLayer is one layer of an open checkpoint.
type modelLayer struct {
	*models.Model
	index int
	spec  experts.Spec
}

func (f layerFlags) options() (models.Options, error) {
	options := models.Options{AllowUnused: f.AllowUnused, LoRA: f.LoRA}
	if f.Family == "" {
		return options, nil
	}
	family, err := readFamily(f.Family)
	if err != nil {
		return options, fmt.Errorf("--family %s: %w", f.Family, err)
	}
	options.Family = &family
	return options, nil
}

func readFamily(path string) (models.Family, error) {
	const limit = 1 << 20
	file, err := os.Open(path)
	if err != nil {
		return models.Family{}, err
	}
	defer file.Close()
	description, err := io.ReadAll(io.LimitReader(file, limit+1))
	switch {
	case err != nil:
		return models.Family{}, err
	case len(description) > limit:
		return models.Family{}, fmt.Errorf("it has over %d bytes, so it is no description", limit)
	}
	return models.ParseFamily(description)
}

func (f layerFlags) load(path string) (*modelLayer, error) {
	if f.all() {
		return nil, errAllLayers
	}
	options, err := f.options()
	if err != nil {
		return nil, err
	}
	model, err := models.Open(path, options)
	if err != nil {
		return nil, err
	}
	l := &modelLayer{Model: model}
	if f.Layer != nil {
		l.index = int(*f.Layer)
	} else {
		l.index = model.First()
	}
	if l.spec, err = model.Layer(l.index); err != nil {
		return nil, errors.Join(err, model.Close())
	}
	return l, nil
}
