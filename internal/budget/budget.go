// Package budget refuses allocations that a machine could never hold: on the host, trying would end the process.
package budget

import (
	"fmt"

	"github.com/dustin/go-humanize"
	"github.com/pbnjay/memory"
)

// Host returns an error if the product of the factors is more bytes than the host has.
func Host(factors ...int) error { return Within(memory.TotalMemory(), "this machine", factors...) }

// Within is Host for a place with total bytes; 0 means that they are unknown.
func Within(total uint64, place string, factors ...int) error {
	bytes := 1.0
	for _, n := range factors {
		bytes *= float64(n)
	}
	if total > 0 && bytes > float64(total) {
		return fmt.Errorf("it needs %s, and %s has %s", humanize.SIWithDigits(bytes, 1, "B"), place, humanize.Bytes(total))
	}
	return nil
}
