package steps

import (
	"errors"
	"fmt"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/router"
)

// Slots checks what a layer must know of a batch before it makes room for the routing, and returns the slots of each token.
// [experts.Stream.Route] checks the rest.
func Slots(batch *experts.Batch, hidden, topK int) (int, error) {
	switch {
	case batch.Input.IsZero() || batch.Output.IsZero():
		return 0, errors.New("forward: the batch needs Input and Output")
	case batch.Input.Dim(1) != hidden:
		return 0, fmt.Errorf("forward: Input is %v, want the shape [T %d]", batch.Input, hidden)
	case batch.ReplayIDs.IsZero():
		return topK, nil
	}
	return min(batch.ReplayIDs.Dim(1), router.MaxTopK), nil // Route refuses more
}
