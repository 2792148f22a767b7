//go:build cgo && unix

package main

// #include "moe.h"
import "C"

import (
	"context"
	"errors"
	"slices"
	"sync"
	"unsafe"

	"github.com/moe/moe/experts"
)

//export moeForward
func moeForward(layerHandle C.moe_layer, streamHandle C.moe_stream, b *C.moe_batch) *C.moe_error {
	return call(func() error {
		return forward(layerHandle, streamHandle, b, func(l *layer, s *experts.Stream, batch experts.Batch) error {
			return l.Forward(context.Background(), s, batch)
		})
	}, unsafe.Pointer(b))
}

// forward passes the caller's batch to run, while the layer is held open and the stream serves no other call.
func forward(layerHandle C.moe_layer, streamHandle C.moe_stream, b *C.moe_batch, run func(*layer, *experts.Stream, experts.Batch) error) error {
	l, err := enter[*layer]("layer", layerHandle)
	if err != nil {
		return err
	}
	defer l.leave()
	s, err := enter[*stream]("stream", streamHandle)
	if err != nil {
		return err
	}
	defer s.leave()
	if b.tokens == 0 {
		b.path = pathText("")
		return nil
	}
	s.busy.Lock()
	defer s.busy.Unlock()
	batch, err := s.batch(l, b)
	if err != nil {
		return err
	}
	err = run(l, s.Stream, batch)
	b.path = pathText(s.Path())
	if l.device.onHost {
		_, deferred := s.Sync()
		err = errors.Join(err, deferred)
	}
	return err
}

// batch wraps the caller's buffers.
func (s *stream) batch(l *layer, b *C.moe_batch) (experts.Batch, error) {
	t, err := floatType(b._type)
	wrap := func(data unsafe.Pointer, t experts.Type, shape ...int) (buffer experts.Buffer) {
		if data != nil && err == nil {
			buffer, err = s.wrap(data, t, shape)
		}
		return buffer
	}
	tokens, slots := int(b.tokens), l.TopK()
	if b.replay_ids != nil {
		slots = int(b.slots)
	}
	batch := experts.Batch{
		Input:         wrap(b.input, t, tokens, l.Hidden()),
		Output:        wrap(b.output, t, tokens, l.Hidden()),
		Types:         wrap(unsafe.Pointer(b.token_types), experts.I32, tokens),
		TokenIDs:      wrap(unsafe.Pointer(b.token_ids), experts.I32, tokens),
		ReplayIDs:     wrap(unsafe.Pointer(b.replay_ids), experts.I32, tokens, slots),
		ReplayWeights: wrap(unsafe.Pointer(b.replay_weights), experts.F32, tokens, slots),
		IDs:           wrap(unsafe.Pointer(b.ids), experts.I32, tokens, slots),
		Weights:       wrap(unsafe.Pointer(b.weights), experts.F32, tokens, slots),
	}
	return batch, err
}

// wrapping is the arguments of a call of wrap.
type wrapping struct {
	data  uintptr
	t     experts.Type
	rank  int
	shape [2]int
}

const mostWrappings = 1024

// wrap is that of the stream's device, but remembers the buffers of a GPU. Asking the driver about an address takes a good part of a
// call's time, and a host program's allocator gives out the same few again and again.
func (s *stream) wrap(data unsafe.Pointer, t experts.Type, shape []int) (experts.Buffer, error) {
	key := wrapping{data: uintptr(data), t: t, rank: len(shape)}
	copy(key.shape[:], shape)
	if buffer, ok := s.wrapped[key]; ok {
		return buffer, nil
	}
	buffer, err := s.device.wrap(data, t, slices.Clone(shape)...)
	if err == nil && !s.device.onHost {
		if len(s.wrapped) == mostWrappings {
			clear(s.wrapped)
		}
		s.wrapped[key] = buffer
	}
	return buffer, err
}

// paths holds the C text of each name of a path. There are few, and they are never freed.
var paths sync.Map

func pathText(name string) *C.char {
	text, ok := paths.Load(name)
	if !ok {
		text, _ = paths.LoadOrStore(name, C.CString(name))
	}
	return text.(*C.char)
}
