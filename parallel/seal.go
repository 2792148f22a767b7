package parallel

import (
	"context"
	"fmt"
	"slices"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/sequence"
)

// A round trip ends with each rank sending its seal to every rank. The seal says which layer the rank ran, and that it had not
// given up by then. That takes an exchange of its own, after the results: a rank that gives up in the middle of a transfer can
// leave its peer with wrong bytes and no error, as NCCL's kernels do when aborted.
//
// A seal is written as expert ids, so that a device can check it with a mask and no help from the host. Each id stands for one
// hexadecimal digit of the layer's fingerprint, in its place.
const (
	sealDigits = 8
	givenUp    = 16 * sealDigits // the id that replaces every digit once a rank has given up
	sealIDs    = givenUp + 1
)

// The verdicts on a digit. A mask takes the first as the entry of a table, and reports the others.
const (
	rightDigit = 0
	wrongDigit = -2
	lostDigit  = -3
)

// sealOf returns the seal of a layer, and the verdict on every id.
func sealOf(fingerprint int32) (seal, verdicts []int32) {
	verdicts = append(slices.Repeat([]int32{wrongDigit}, givenUp), lostDigit)
	for place := range int32(sealDigits) {
		id := 16*place + fingerprint>>(4*place)&15
		seal, verdicts[id] = append(seal, id), rightDigit
	}
	return seal, verdicts
}

// badSeal returns the error for a rank's seal that got a verdict.
func badSeal(rank int, verdict int32) error {
	if verdict == lostDigit {
		return fmt.Errorf("rank %d has given up", rank)
	}
	return fmt.Errorf("rank %d runs another layer or bound", rank)
}

// confirm exchanges the seals and checks them: on the device if the group's calls are queued, and otherwise at once.
func (l *boundedLayer) confirm(ctx context.Context, c *sequence.Call) {
	s, q, digits := c.Stream, l.queuing, experts.Mask{Experts: sealIDs}
	if q != nil {
		digits.Table = q.watchdog.digits
	}
	c.Do(func() error { return s.Mask(l.sealOut, l.seal, digits) })
	c.Do(func() error { return l.move(ctx, s, l.sealing) })
	if q != nil {
		c.Do(func() error { return q.watchdog.leave(s, l.sealsIn, l.verdicts) })
		return
	}
	seal, _ := sealOf(l.fingerprint)
	for i, id := range sequence.Fetch(c, l.sealsIn, experts.Buffer.Int32s) {
		if id != seal[i%sealDigits] && c.Err == nil {
			c.Err = badSeal(i/sealDigits, wrongDigit)
		}
	}
}
