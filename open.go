package moe

import (
	"errors"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/compose"
	"github.com/moe/moe/models"
)

// FirstLayer stands for a checkpoint's first MoE layer that is on disk.
const FirstLayer = -1

// Open loads one layer of a checkpoint, which is a folder or a GGUF file, as [New] does. The layer keeps
// the checkpoint's files mapped until it is closed.
func Open(dev *experts.Device, path string, layer int) (*Layer, error) {
	model, err := models.Open(path, models.Options{})
	if err != nil {
		return nil, err
	}
	l, err := loadFrom(dev, model, layer)
	if err != nil {
		return nil, errors.Join(err, model.Close())
	}
	l.owned = append(compose.Closers{model.Close}, l.owned...)
	return l, nil
}

func loadFrom(dev *experts.Device, model *models.Model, layer int) (*Layer, error) {
	if layer == FirstLayer {
		layer = model.First()
	}
	spec, err := model.Layer(layer)
	if err != nil {
		return nil, err
	}
	return New(dev, spec)
}
