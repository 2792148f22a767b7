// Package native holds what the transports share: they call C libraries that are loaded at run time, and poll them.
package native

import (
	"context"
	"fmt"
	"time"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/parallel"
)

// Symbols maps each name to a pointer: to a variable of its function type, or to a uintptr that receives its address.
type Symbols map[string]any

// Poll asks until done reports true or an error, or the context ends. It spins at first, since sleeping takes
// longer than most transfers, and then leaves the core to others.
func Poll(ctx context.Context, done func() (bool, error)) error {
	const spin, nap = 20 * time.Millisecond, time.Millisecond
	for start := time.Now(); ; {
		if ok, err := done(); ok || err != nil {
			return err
		}
		if err := context.Cause(ctx); err != nil {
			return err
		}
		if time.Since(start) > spin {
			time.Sleep(nap)
		}
	}
}

// Check refuses messages for which a library would address no rank, or memory that is not theirs.
func Check(ranks int, messages []parallel.Message) error {
	for _, m := range messages {
		memory, offset := m.Data.Memory()
		switch {
		case m.Peer < 0 || m.Peer >= ranks:
			return fmt.Errorf("a message names rank %d, but there are %d ranks", m.Peer, ranks)
		case m.Data.Len() == 0 || !dense(m.Data):
			return fmt.Errorf("the message for rank %d is %v, want a dense buffer that is not empty", m.Peer, m.Data)
		case offset+Size(m) > memory.Size():
			return fmt.Errorf("the memory of %v is %w", m.Data, experts.ErrClosed)
		}
	}
	return nil
}

// Size returns the bytes of a message.
func Size(m parallel.Message) int { return m.Data.Type().Bytes(m.Data.Len()) }

func dense(b experts.Buffer) bool {
	span := 1
	for axis, n := range b.Shape() {
		span += (n - 1) * b.Stride(axis)
	}
	return span == b.Len()
}
