// Package fault turns a bad value that a device met in a buffer into an error.
package fault

import (
	"fmt"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/mask"
)

// The kinds of a record. 0 is none.
const (
	ID = iota + 1
	TableEntry
	TokenType
)

// Record has the layout in which CUDA kernels and WebGPU shaders write it. Lo and Hi bound the valid ids.
type Record struct{ Kind, Token, Slot, Value, Lo, Hi int32 }

// Err returns nil for the zero Record.
func (r Record) Err() error {
	if r.Kind == 0 {
		return nil
	}
	id := &mask.IDError{Token: int(r.Token), Slot: int(r.Slot), ID: r.Value, Valid: mask.Range{Lo: r.Lo, Hi: r.Hi}}
	switch r.Kind {
	case TableEntry:
		return fmt.Errorf("an entry of the table is bad: %w", id)
	case TokenType:
		return fmt.Errorf("token %d has type %d: %w", r.Token, r.Value, experts.ErrTokenType)
	}
	return id
}
