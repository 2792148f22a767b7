package simd

import (
	"math"
	"slices"

	"github.com/moe/moe/experts/internal/host"
)

// Integers under one scale serve most rows of input. Where they do not, what rounding left is rounded too, and multiplied as a further part.

// A row needs a second part, or in bytes a third one, if outliers have left its other values too few bits. That is so if its integers
// average under leastMean, with each counted as at most meanClip. It is also so if those of a block are all under leastPeak, since
// the block's weights have a scale of their own, which may be as much larger.
var leastMean, leastPeak = [maxParts]float32{1: 48, 2: 4}, [maxParts]float32{1: 128, 2: 16}

const meanClip, faintBlock = 256, 32

// In bytes, an outlier also takes bits from the three values that share its multiplier. So a row needs a second part if the
// root-mean-square of its errors passes this share of its mean magnitude, which a few outliers raise far less.
// Gaussian rows have 0.004. An activation's results are uneven by nature, and only reach a layer's output, whose limit is wider.
const mostNoise, mostActivatedNoise = 0.0055, 0.009

// rounding is how a row came out as integers.
type rounding struct {
	scale, factor float32 // the factor is the inverse of the scale, and 0 for a row of zeros
	mean          float32 // of the integers' clipped magnitudes
	noisy         bool
}

// roundInParts writes a row in a layout of integers. Its length is a multiple of 32, as that of any row that their kernels take.
func (in *Input) roundInParts(s *Scratch, form layout, row int, x []float32) {
	for i := range s.rests {
		s.rests[i] = host.Resized(s.rests[i], len(x))
	}
	first, scales := in.round(form, row, x, s.rests[0]), &in.coded[form].scales[row]
	*scales = [maxParts]float32{first.scale}
	for part := 1; part < form.parts() && first.factor > 0; part++ {
		if enough := first.mean >= leastMean[part] && (part > 1 || !first.noisy); enough && !hasFaintBlock(x, leastPeak[part]*first.scale) {
			return
		}
		rest := s.rests[part-1]
		if form == words { // their rounding does not write it, since few rows need it
			for i, v := range x {
				rest[i] = float32(float64(v) - math.RoundToEven(float64(v*first.factor))*float64(first.scale)) // the product may pass MaxFloat32
			}
		}
		scales[part] = in.round(form, part*in.rows+row, rest, s.rests[part%2]).scale
	}
}

// round writes x to a row of a plane, and for bytes what that leaves to rest. A row that is not finite gets a scale that is not.
func (in *Input) round(form layout, row int, x, rest []float32) (r rounding) {
	s := span{x: &x[0], rest: &rest[0], steps: len(x) / 16}
	peakVector(&s)
	largest := float32(math.MaxInt16)
	if form != words {
		largest = math.MaxInt8 * math.MaxUint8
	}
	if peak := max(s.result[0][0], s.result[0][1], s.result[0][2], s.result[0][3]); peak != 0 {
		r.scale = max(peak/largest, 0x1p-126)
		r.factor = 1 / r.scale
	}
	s.parameters = [...]float32{r.factor, meanClip, r.scale, 4: 0}
	sixteens, doubles := in.sums(form, row, 16, len(x)/16), in.sums(form, row, 32, len(x)/32+sumsSlack/4)
	s.y, s.other = &in.coded[form].row(row)[0], &sixteens[0]
	switch form {
	case bytes:
		s.steps /= 2
		toBytesVector(&s)
	case zippedBytes:
		s.steps /= 2
		toZippedBytesVector(&s)
	default:
		quantizeVector(&s)
	}
	for i := range len(x) / 32 {
		doubles[i] = sixteens[2*i] + sixteens[2*i+1]
	}
	clear(doubles[len(x)/32:]) // they meet zeros, and must not be NaN
	mean := func(i int) float32 {
		return (s.result[i][0] + s.result[i][1] + s.result[i][2] + s.result[i][3]) / float32(len(x))
	}
	allowed := mostNoise * mean(2)
	if in.Activated {
		allowed = mostActivatedNoise * mean(2)
	}
	r.mean, r.noisy = mean(0), mean(1) > allowed*allowed
	return r
}

// hasFaintBlock reports whether some block is all under least, and not all 0. Most blocks end at their first value.
func hasFaintBlock(x []float32, least float32) bool {
	for block := range slices.Chunk(x, faintBlock) {
		strong := slices.ContainsFunc(block, func(v float32) bool { return magnitude(v) >= magnitude(least) })
		if !strong && slices.ContainsFunc(block, func(v float32) bool { return v != 0 }) {
			return true
		}
	}
	return false
}

// magnitude orders values by their size, with NaN above all others.
func magnitude(v float32) uint32 { return math.Float32bits(v) &^ (1 << 31) }
