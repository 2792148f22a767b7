package quant

import "math"

const (
	largestF16 = 65504
	largestF32 = math.MaxFloat32
)

func abs(v float32) float32 { return math.Float32frombits(math.Float32bits(v) &^ (1 << 31)) }

// Peak returns the first of the values that are furthest from 0.
func Peak(w []float32) (peak float32) {
	for _, v := range w {
		if abs(v) > abs(peak) {
			peak = v
		}
	}
	return peak
}

// inverse is 0 for a scale that is too small to have one.
func inverse(scale float32) float32 {
	if abs(scale) < 1e-37 {
		return 0
	}
	return 1 / scale
}

// nearest rounds v to a code from 0 to top.
func nearest(v float32, top int32) int32 { return min(max(int32(v+0.5), 0), top) }

func encodeQ8_0(b []byte, w []float32) {
	per := inverse(putF16(b, abs(Peak(w))/127))
	for j, v := range w {
		b[2+j] = byte(nearest(v*per+127, 254) - 127)
	}
}

// encodeQ4_0 gives the peak the one level that has no opposite.
func encodeQ4_0(b []byte, w []float32) {
	per := inverse(putF16(b, Peak(w)/-8))
	for j := range 16 {
		b[2+j] = byte(nearest(w[j]*per+8, 15) | nearest(w[j+16]*per+8, 15)<<4)
	}
}

// encodeMXFP4 takes the better of two exponents: the one that may clip the peak by up to a quarter, and the next.
func encodeMXFP4(b []byte, w []float32) {
	least, first := math.Inf(1), max(exponentOf(Peak(w)), 2)-2
	for _, exponent := range [...]byte{first, first + 1} {
		trial, miss, scale := [17]byte{exponent}, 0.0, halfE8M0(exponent)
		for j, v := range w {
			code := nearestE2M1[min(int(2*(abs(v)/scale)), len(nearestE2M1)-1)] | byte(math.Float32bits(v)>>31<<3)
			trial[1+j%16] |= code << (j / 16 * 4)
			off := float64(scale*doubledE2M1[code] - v)
			miss += off * off
		}
		if miss < least {
			least = miss
			copy(b, trial[:])
		}
	}
}

// nearestE2M1 holds the code for each half step along doubledE2M1.
var nearestE2M1 = [...]byte{0, 1, 1, 2, 2, 3, 3, 4, 4, 4, 5, 5, 5, 5, 6, 6, 6, 6, 6, 6, 7}

// ramp is the sixteen levels scale·q − minimum of a group of Q4_K. Neither is negative.
type ramp struct{ scale, minimum float32 }

func (r ramp) code(v, per float32) int32 { return nearest((v+r.minimum)*per, 15) }

// try rounds w to the levels. It returns the squared error, and the ramp that suits the same codes best.
func (r ramp) try(w []float32) (miss float32, fitted ramp) {
	var sumQ, sumQQ int32
	var sumV, sumQV float32
	per := inverse(r.scale)
	for _, v := range w {
		q := r.code(v, per)
		off := r.scale*float32(q) - r.minimum - v
		miss, sumQ, sumQQ, sumV, sumQV = miss+off*off, sumQ+q, sumQQ+q*q, sumV+v, sumQV+float32(q)*v
	}
	n := float32(len(w))
	spread := n*float32(sumQQ) - float32(sumQ*sumQ)
	if spread == 0 {
		return miss, r
	}
	scale := (n*sumQV - float32(sumQ)*sumV) / spread
	return miss, ramp{max(scale, 0), max((scale*float32(sumQ)-sumV)/n, 0)}
}

// bestRamp starts from several ramps that about span w from one of its ends, and fits each by least squares.
func bestRamp(w []float32) (best ramp) {
	low, high := float32(0), w[0]
	for _, v := range w {
		low, high = min(low, v), max(high, v)
	}
	least := float32(largestF32)
	for _, steps := range [...]float32{14.2, 14.8, 15.4, 16} {
		scale := (high - low) / steps
		for _, minimum := range [...]float32{-low, 15*scale - high} {
			_, fitted := ramp{scale, max(minimum, 0)}.try(w)
			if miss, refitted := fitted.try(w); miss < least {
				least, best = miss, refitted
			}
		}
	}
	return best
}

// encodeQ4K finds each group's best ramp, and then the best of the four around it that 6 bits can store.
func encodeQ4K(b []byte, w []float32) {
	var ramps [8]ramp
	var top ramp
	for g := range ramps {
		ramps[g] = bestRamp(w[32*g:][:32])
		top = ramp{max(top.scale, ramps[g].scale), max(top.minimum, ramps[g].minimum)}
	}
	clear(b)
	unit := ramp{putF16(b, top.scale/63), putF16(b[2:], top.minimum/63)}
	for g, ideal := range ramps {
		w, least := w[32*g:][:32], float32(largestF32)
		var best ramp
		var s, m byte
		for corner := range int32(4) {
			cornerS := byte(min(int32(ideal.scale*inverse(unit.scale))+corner&1, 63))
			cornerM := byte(min(int32(ideal.minimum*inverse(unit.minimum))+corner>>1, 63))
			r := ramp{unit.scale * float32(cornerS), unit.minimum * float32(cornerM)}
			if miss, _ := r.try(w); miss < least {
				least, best, s, m = miss, r, cornerS, cornerM
			}
		}
		if packed := b[4+g%4:]; g < 4 { // as groupOf reads them
			packed[0], packed[4] = s, m
		} else {
			packed[0], packed[4], packed[8] = packed[0]|s>>4<<6, packed[4]|m>>4<<6, s&15|m<<4
		}
		per := inverse(best.scale)
		for j, v := range w {
			b[16+g/2*32+j] |= byte(best.code(v, per)) << (g & 1 * 4)
		}
	}
}
