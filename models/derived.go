package models

import (
	"slices"

	"github.com/moe/moe/internal/mapped"
	"github.com/moe/moe/models/tensorfile"
)

// The weights that a model converts can also be converted again and again in another's memory, so that they can be streamed.
var _ mapped.Derived = (*lazyMemory)(nil)

// Sources implements [mapped.Derived].
func (m *lazyMemory) Sources() (parts [][]byte) {
	for _, t := range m.sources {
		parts = append(parts, t.Data)
	}
	return parts
}

// Derive implements [mapped.Derived].
func (m *lazyMemory) Derive(dst []byte, sources [][]byte) {
	in := slices.Clone(m.sources)
	for i := range in {
		in[i].Data = sources[i]
	}
	m.fill(dst[:m.size], in)
}

// sourcesOf returns the tensors from which a window of the array is extracted, and the window's place in them.
// Of a stack they hold only the one matrix, so that streaming an expert reads no other.
func (a array) sourcesOf(w window) ([]tensorfile.Tensor, window) {
	sources := a.sources
	if a.convert == nil {
		sources = []tensorfile.Tensor{a.Tensor}
	}
	if len(a.Shape) < 3 {
		return sources, w
	}
	size := product(a.Shape[1:])
	index := w.start / size
	if w.last()/size != index {
		return sources, w
	}
	w.start -= index * size
	return sharesOf(index, a.Shape[0], sources...), w
}

// sharesOf returns tensors with the Data of only one of so many equal parts.
func sharesOf(index, count int, tensors ...tensorfile.Tensor) []tensorfile.Tensor {
	shares := slices.Clone(tensors)
	for i, t := range tensors {
		size := len(t.Data) / count
		shares[i].Data = t.Data[index*size:][:size]
	}
	return shares
}
