package half

import (
	"encoding/binary"
	"math"
	"testing"

	"github.com/stretchr/testify/require"
)

type format struct {
	decode   func([]float32, []byte)
	encode   func([]byte, []float32)
	fraction int // bits
}

var formats = map[string]format{"f16": {DecodeF16, EncodeF16, 10}, "bf16": {DecodeBF16, EncodeBF16, 7}}

func (f format) value(bits int) float32 {
	var v [1]float32
	f.decode(v[:], binary.LittleEndian.AppendUint16(nil, uint16(bits)))
	return v[0]
}

func (f format) bits(v float32) int {
	var b [2]byte
	f.encode(b[:], []float32{v})
	return int(binary.LittleEndian.Uint16(b[:]))
}

func (f format) infinity() int { return 0x7fff >> f.fraction << f.fraction }

// exact gives the magnitude that the bits stand for, taking infinity as the next power of two.
func (f format) exact(bits int) float64 {
	exponent, fraction := bits&0x7fff>>f.fraction, bits&(1<<f.fraction-1)
	if exponent > 0 {
		fraction += 1 << f.fraction
	}
	bias := 1<<(14-f.fraction) - 1
	return math.Ldexp(float64(fraction), max(exponent, 1)-bias-f.fraction)
}

func TestEveryValueRoundTrips(t *testing.T) {
	for name, f := range formats {
		for bits := range 1 << 16 {
			v := float64(f.value(bits))
			if bits&0x7fff > f.infinity() {
				require.True(t, math.IsNaN(v) && f.bits(float32(v))&0x7fff > f.infinity(), "%s NaN %#x", name, bits)
				continue
			}
			want := f.exact(bits)
			if bits&0x7fff == f.infinity() {
				want = math.Inf(1)
			}
			require.Equal(t, math.Float64bits(want)|uint64(bits>>15)<<63, math.Float64bits(v), "%s %#x", name, bits)
			require.Equal(t, bits, f.bits(float32(v)), name)
		}
	}
}

func TestRoundsToNearestAndTiesToEven(t *testing.T) {
	for name, f := range formats {
		for bits := range f.infinity() {
			tie := float32((f.exact(bits) + f.exact(bits+1)) / 2)
			got := [...]int{f.bits(math.Nextafter32(tie, 0)), f.bits(tie), f.bits(math.Nextafter32(tie, math.MaxFloat32))}
			require.Equal(t, [...]int{bits, bits + bits&1, bits + 1}, got, name)
		}
	}
}

func TestNaNNeverRoundsToANumber(t *testing.T) {
	for name, f := range formats {
		for _, nan := range []uint32{0x7f800001, 0x7fffffff, 0xffffffff} {
			require.Greater(t, f.bits(math.Float32frombits(nan))&0x7fff, f.infinity(), "%s %#x", name, nan)
		}
	}
}
