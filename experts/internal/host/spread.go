package host

import (
	"iter"
	"sync"
	"sync/atomic"
)

// Spread shares the items 0 to n-1 among up to so many workers, and returns when all are done.
// Each worker runs once, so it can set up scratch memory before it ranges over its items.
func Spread(threads, n int, worker func(items iter.Seq[int])) {
	if n == 0 {
		return
	}
	var taken atomic.Int64
	items := func(yield func(int) bool) {
		for {
			if i := int(taken.Add(1)) - 1; i >= n || !yield(i) {
				return
			}
		}
	}
	var others sync.WaitGroup
	for range min(threads, n) - 1 {
		others.Go(func() { worker(items) })
	}
	worker(items)
	others.Wait()
}
