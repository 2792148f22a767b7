package models

import (
	"slices"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/mapped"
)

// The weights that a model converts can also be converted again and again into another's memory, so that they can be streamed.
var _ mapped.Derived = (*lazyMemory)(nil)

// Sources implements [mapped.Derived].
func (m *lazyMemory) Sources() [][]byte {
	var parts [][]byte
	for _, source := range m.sources {
		if share := len(source) / m.stacked; len(source)%m.stacked == 0 {
			source = source[m.expert*share:][:share]
		}
		parts = append(parts, source)
	}
	return slices.DeleteFunc(parts, func(part []byte) bool {
		return !slices.ContainsFunc(m.files, func(f *mapped.File) bool { return f.Contains(part) })
	})
}

// Derive implements [mapped.Derived].
func (m *lazyMemory) Derive(dst []byte) error {
	return m.files.Read(func() error {
		m.fill(dst[:m.size])
		return nil
	})
}

// noteExpert records that a matrix is one expert's in a stack of so many, so that converting it reads only that share of each tensor.
func noteExpert(matrix experts.Matrix, expert, stacked int) {
	for _, b := range [...]experts.Buffer{matrix.Weights, matrix.Scales, matrix.Offsets} {
		memory, _ := b.Memory()
		if m, ok := memory.(*lazyMemory); ok {
			m.expert, m.stacked = expert, stacked
		}
	}
}
