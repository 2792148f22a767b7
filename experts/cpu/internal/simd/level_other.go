//go:build !amd64 && !arm64

package simd

func vectorLevels() []*Level { return nil }

// No level here has the functions on a span.
var (
	peakVector, quantizeVector, splitVector, widenF16Vector, widenBF16Vector, zipVector                               func(*span)
	addScaledVector, swigluVector, clampVector, softCapVector, sigmoidVector, normalVector, stepVector, productVector func(*span)
)

var touchPagesVector, toBytesVector, toZippedBytesVector func(*span)
