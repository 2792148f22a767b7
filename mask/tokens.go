package mask

import (
	"fmt"
	"sync"
)

// Tokens has one entry for each token, and drops every slot of the tokens whose entry is 0:
// padding, or the tokens of another modality.
type Tokens []int32

// Apply masks ids, [len(t), U], into dst.
func (t Tokens) Apply(dst, ids []int32) error {
	if err := sameLength(dst, ids); err != nil || len(ids) == 0 {
		return err
	}
	if len(t) == 0 || len(ids)%len(t) != 0 {
		return fmt.Errorf("%d ids do not divide among %d tokens", len(ids), len(t))
	}
	slots := len(ids) / len(t)
	for i, id := range ids {
		if t[i/slots] == 0 {
			id = Skip
		}
		dst[i] = id
	}
	return nil
}

// Capacity is the most slots that one expert may serve. Each expert keeps its first slots, in token
// order. Zero sets no limit.
type Capacity int

var tallies = sync.Pool{New: func() any { return map[int32]Capacity{} }}

// Apply masks ids into dst.
func (c Capacity) Apply(dst, ids []int32) error {
	if c < 0 {
		return fmt.Errorf("capacity %d is negative", c)
	}
	if err := sameLength(dst, ids); err != nil {
		return err
	}
	served := tallies.Get().(map[int32]Capacity)
	defer tallies.Put(served)
	clear(served)
	for i, id := range ids {
		served[id]++
		if c > 0 && served[id] > c {
			id = Skip
		}
		dst[i] = id
	}
	return nil
}
