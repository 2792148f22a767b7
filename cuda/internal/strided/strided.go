// Package strided checks and simplifies the shape of a copy.
package strided

import (
	"fmt"
	"math"
)

// Device stands for the length of a side that is in device memory, which the driver checks itself.
const Device = math.MaxInt

// Rows is Count runs of Bytes, which start a pitch apart on each side.
type Rows struct{ Count, Bytes, DstPitch, SrcPitch int }

// Plan checks that the rows fit sides of the given lengths. It returns them as no run if they are empty,
// and as one if they are dense on both sides.
func (r Rows) Plan(dstLen, srcLen int) (Rows, error) {
	switch {
	case r.Count < 0 || r.Bytes < 0:
		return Rows{}, fmt.Errorf("cannot copy %d rows of %d bytes", r.Count, r.Bytes)
	case r.Count == 0 || r.Bytes == 0:
		return Rows{}, nil
	case r.Count == 1:
		r.DstPitch, r.SrcPitch = r.Bytes, r.Bytes
	}
	if err := r.fits("destination", r.DstPitch, dstLen); err != nil {
		return Rows{}, err
	}
	if err := r.fits("source", r.SrcPitch, srcLen); err != nil {
		return Rows{}, err
	}
	if r.DstPitch == r.Bytes && r.SrcPitch == r.Bytes {
		n := r.Count * r.Bytes
		return Rows{Count: 1, Bytes: n, DstPitch: n, SrcPitch: n}, nil
	}
	return r, nil
}

func (r Rows) fits(side string, pitch, length int) error {
	if pitch < r.Bytes {
		return fmt.Errorf("the %s's pitch of %d bytes is less than a row of %d", side, pitch, r.Bytes)
	}
	if length < r.Bytes || (length-r.Bytes)/pitch < r.Count-1 {
		return fmt.Errorf("the %s has %d bytes, too few for %d rows of %d at a pitch of %d", side, length, r.Count, r.Bytes, pitch)
	}
	return nil
}
