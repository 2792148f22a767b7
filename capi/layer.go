//go:build cgo && unix

package main

// #include "moe.h"
import "C"

import (
	"errors"
	"fmt"
	"slices"
	"unsafe"

	"github.com/moe/moe"
	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/prune"
	"github.com/moe/moe/offload"
)

type layer struct {
	counted
	*moe.Layer
	device *device
}

// load returns the handle of a new layer, which keeps the device and its other sources open.
func (d *device) load(spec experts.Spec, sources ...*counted) (C.moe_layer, error) {
	loaded, err := moe.New(d.Device, spec)
	if err != nil {
		return 0, err
	}
	d.countLoaded(spec)
	l := &layer{Layer: loaded, device: d}
	l.start(loaded.Close, append(sources, d.count())...)
	return publish(l), nil
}

// countLoaded adds a layer's experts to the bytes that the CPU has loaded. A GPU counts its uploads instead.
func (d *device) countLoaded(spec experts.Spec) {
	if d.onHost {
		for _, bank := range spec.Banks {
			d.loaded.Add(int64(bytesOf(bank)))
		}
	}
}

//export moeLayerLoad
func moeLayerLoad(deviceHandle C.moe_device, modelHandle C.moe_model, choice *C.moe_choice, out *C.moe_layer) *C.moe_error {
	return call(func() error {
		return withSpecs(deviceHandle, modelHandle, unsafe.Slice(choice, 1), func(d *device, m *model, specs []experts.Spec) (err error) {
			*out, err = d.load(specs[0], m.count())
			return err
		})
	}, unsafe.Pointer(choice), unsafe.Pointer(out))
}

//export moeLayersLoad
func moeLayersLoad(deviceHandle C.moe_device, modelHandle C.moe_model, choices *C.moe_choice, count C.size_t,
	memory, hostMemory C.int64_t, out *C.moe_layer, offloaded *C.int32_t,
) *C.moe_error {
	return call(func() error {
		return withSpecs(deviceHandle, modelHandle, unsafe.Slice(choices, count), func(d *device, m *model, specs []experts.Spec) error {
			cache, err := offload.New(d.Device, specs, offload.Options{
				Memory: int(memory), HostMemory: int(hostMemory), Loaded: func(i int) { d.countLoaded(specs[i]) },
			})
			if err != nil {
				return err
			}
			*offloaded = 0
			if fit, all := cache.Room(); fit < all {
				*offloaded = 1
			}
			var shared counted // the last of the layers closes the cache
			shared.start(cache.Close, m.count(), d.count())
			for i, loaded := range cache.Layers() {
				l := &layer{Layer: loaded, device: d}
				l.start(func() error { return nil }, &shared)
				unsafe.Slice(out, count)[i] = publish(l)
			}
			return shared.release()
		})
	}, unsafe.Pointer(choices), unsafe.Pointer(out), unsafe.Pointer(offloaded))
}

//export moeLayerSizes
func moeLayerSizes(handle C.moe_layer, hidden, topK *C.int32_t) *C.moe_error {
	return call(func() error {
		l, err := enter[*layer]("layer", handle)
		if err != nil {
			return err
		}
		defer l.leave()
		*hidden, *topK = C.int32_t(l.Hidden()), C.int32_t(l.TopK())
		return nil
	}, unsafe.Pointer(hidden), unsafe.Pointer(topK))
}

// withSpecs passes the chosen layers of a model to load, while the device and the model are held open.
func withSpecs(deviceHandle C.moe_device, modelHandle C.moe_model, choices []C.moe_choice, load func(*device, *model, []experts.Spec) error) error {
	d, err := enter[*device]("device", deviceHandle)
	if err != nil {
		return err
	}
	defer d.leave()
	m, err := enter[*model]("model", modelHandle)
	if err != nil {
		return err
	}
	defer m.leave()
	specs := make([]experts.Spec, len(choices))
	for i, choice := range choices {
		if specs[i], err = m.Layer(int(choice.layer)); err != nil {
			return err
		}
		if specs[i], err = apply(choice, specs[i]); err != nil {
			return fmt.Errorf("layer %d: %w", choice.layer, err)
		}
	}
	return load(d, m, specs)
}

// apply returns a layer as a choice changes it.
func apply(choice C.moe_choice, spec experts.Spec) (experts.Spec, error) {
	if choice.bank != 0 {
		return oneBank(spec, int(choice.bank)-1)
	}
	if choice.without_shared != 0 {
		if spec.WeightedShared != nil { // they take part in normalising the other experts' weights
			return spec, fmt.Errorf("leaving out shared experts that the router weights: %w", errors.ErrUnsupported)
		}
		spec.Shared, spec.SharedGate, spec.SharedActivation, spec.SharedNorm = nil, nil, nil, nil
	}
	spec, err := thinned(choice, spec)
	if err != nil {
		return spec, err
	}
	banned, err := array(choice.banned, choice.banned_count)
	if err != nil {
		return spec, err
	}
	spec.Routers = slices.Clone(spec.Routers)
	first := 0 // of the router's pool
	for i := range spec.Routers {
		r := &spec.Routers[i]
		if choice.top_k != 0 {
			r.TopK = int(choice.top_k)
		}
		r.MinShare, r.MinSlots = float32(choice.min_share), int(choice.min_slots)
		for _, id := range banned {
			if id := int(id) - first; id >= 0 && id < r.Experts {
				r.Banned = append(r.Banned, id)
			}
		}
		first += r.Experts
	}
	for _, id := range banned {
		if id < 0 || int(id) >= first {
			return spec, fmt.Errorf("expert %d is banned, but the ids are 0 to %d", id, first-1)
		}
	}
	return spec, nil
}

// thinned returns a layer without the experts that a choice removes, and with the others quantized if it asks for that.
func thinned(choice C.moe_choice, spec experts.Spec) (experts.Spec, error) {
	removed, err := array(choice.removed, choice.removed_count)
	if err == nil && len(removed) > 0 {
		ids := make([]int, len(removed))
		for i, id := range removed {
			ids[i] = int(id)
		}
		spec, err = prune.Remove(spec, ids)
	}
	if err != nil || choice.quantize == nil {
		return spec, err
	}
	t, err := experts.ParseType(C.GoString(choice.quantize))
	if err != nil {
		return spec, err
	}
	floats := false
	for _, bank := range weighted(spec) {
		floats = floats || !bank.Experts[0].Down.Weights.Type().Quantized()
	}
	if !floats {
		return spec, errors.New("its experts are quantized already")
	}
	return spec.Quantize(t)
}

// weighted returns the banks whose experts have weights.
func weighted(spec experts.Spec) []experts.Bank {
	return slices.DeleteFunc(slices.Clone(spec.Banks), func(b experts.Bank) bool { return len(b.Experts) == 0 })
}

// oneBank returns the layer of one bank's experts, without routers or the steps before and after them.
func oneBank(spec experts.Spec, index int) (experts.Spec, error) {
	banks := weighted(spec)
	if index < 0 || index >= len(banks) {
		return spec, fmt.Errorf("there is no bank %d, only 1 to %d", index+1, len(banks))
	}
	if spec.ExpertNorm != nil && len(spec.Banks) > 1 {
		return spec, fmt.Errorf("taking one of several banks that share a norm: %w", errors.ErrUnsupported)
	}
	return experts.Spec{
		Hidden: banks[index].Experts[0].Down.Weights.Dim(0), Banks: banks[index : index+1],
		Activation: spec.Activation, WeightInput: spec.WeightInput, ExpertNorm: spec.ExpertNorm,
	}, nil
}

// bytesOf returns the size of a bank's weights, without their scales.
func bytesOf(bank experts.Bank) int {
	total := 0
	for m := range (experts.Spec{Banks: []experts.Bank{bank}}).Matrices() {
		total += m.Weights.Type().Bytes(m.Weights.Len())
	}
	return total
}
