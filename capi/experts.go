//go:build cgo && unix

package main

// #include "moe.h"
import "C"

import (
	"errors"
	"fmt"
	"unsafe"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/router"
)

//export moeLayerOfExperts
func moeLayerOfExperts(handle C.moe_device, e *C.moe_experts, out *C.moe_layer) *C.moe_error {
	return call(func() error {
		d, err := enter[*device]("device", handle)
		if err != nil {
			return err
		}
		defer d.leave()
		bank, err := d.bankOf(e)
		if err != nil {
			return err
		}
		activation, err := activationOf(e.activation)
		if err != nil {
			return err
		}
		*out, err = d.load(experts.Spec{Hidden: int(e.hidden), Activation: activation, Banks: []experts.Bank{bank}})
		return err
	}, unsafe.Pointer(e), unsafe.Pointer(out))
}

func activationOf(a C.moe_activation) (experts.Activation, error) {
	functions := [...]experts.Function{
		C.MOE_SILU: experts.SiLU, C.MOE_GELU: experts.GELU, C.MOE_GELU_TANH: experts.GELUTanh,
		C.MOE_RELU: experts.ReLU, C.MOE_RELU2: experts.ReLU2, C.MOE_SIGMOID: experts.Sigmoid,
	}
	if a.function < 0 || int(a.function) >= len(functions) {
		return experts.Activation{}, fmt.Errorf("there is no activation function %d", a.function)
	}
	return experts.Activation{
		Function: functions[a.function], Alpha: float32(a.alpha), Offset: float32(a.offset),
		Limit: float32(a.limit), LimitAfter: a.limit_after != 0, GateCap: float32(a.gate_cap), UpCap: float32(a.up_cap),
	}, nil
}

// bankOf returns views of the caller's stacks.
func (d *device) bankOf(e *C.moe_experts) (experts.Bank, error) {
	count, hidden, width := int(e.count), int(e.hidden), int(e.width)
	t, err := floatType(e._type)
	switch {
	case err != nil:
		return experts.Bank{}, err
	case e.up == nil || e.down == nil:
		return experts.Bank{}, errNull
	case count < 1 || count > router.MaxExperts || hidden < 1 || width < 1:
		return experts.Bank{}, fmt.Errorf("%d experts of width %d and hidden size %d are out of range", count, width, hidden)
	case e.layout < C.MOE_GATE_FIRST || e.layout > C.MOE_UNGATED:
		return experts.Bank{}, fmt.Errorf("there is no layout %d", e.layout)
	}

	// The first stack is seen as matrices of so many rows and columns. Gate and up each take a part along one axis.
	// In the bias, each expert has so many outputs; those of up start gap after those of gate, and both are step apart.
	rows, cols, axis, part := 2*width, hidden, 0, width
	outputs, gap, step := 2*width, width, 1
	switch e.layout {
	case C.MOE_INTERLEAVED:
		rows, cols, axis, part, gap, step = width, 2*hidden, 1, hidden, 1, 2
	case C.MOE_UNGATED:
		rows, outputs = width, width
	}
	first, firstErr := d.wrap(e.up, t, count, rows, cols)
	down, downErr := d.wrap(e.down, t, count, hidden, width)
	if err := errors.Join(firstErr, downErr); err != nil {
		return experts.Bank{}, err
	}
	view := func(stack experts.Buffer, id, axis, start, size int) experts.Buffer {
		whole, indexErr := stack.Index(0, id)
		matrix, sliceErr := whole.Slice(axis, start, start+size)
		err = errors.Join(err, indexErr, sliceErr)
		return matrix
	}

	bank := experts.Bank{Name: "experts", Experts: make([]experts.Expert, count)}
	for id := range bank.Experts {
		half := func(i int) experts.Matrix {
			return experts.Matrix{Weights: view(first, id, axis, i*part, part), Bias: pick(e.up_bias, id*outputs+i*gap, width, step)}
		}
		expert := &bank.Experts[id]
		if e.layout == C.MOE_UNGATED {
			expert.Up = half(0)
		} else {
			expert.Gate, expert.Up = half(0), half(1)
		}
		expert.Down = experts.Matrix{Weights: view(down, id, 0, 0, hidden), Bias: pick(e.down_bias, id*hidden, hidden, 1)}
	}
	return bank, err
}

// pick copies count values, step apart, or returns nil for NULL.
func pick(values *C.float, start, count, step int) []float32 {
	if values == nil {
		return nil
	}
	all, picked := unsafe.Slice(values, start+(count-1)*step+1), make([]float32, count)
	for i := range picked {
		picked[i] = float32(all[start+i*step])
	}
	return picked
}
