package models

import (
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestEachWayToJoinMXFP4PutsEveryCodeInItsPlace(t *testing.T) {
	random := rand.NewChaCha8([32]byte{})
	for blocks := range 6 {
		codes, scales := make([]byte, 16*blocks), make([]byte, blocks)
		_, _ = random.Read(codes)
		_, _ = random.Read(scales)
		code := func(i int) byte { return codes[i/2] >> (i % 2 * 4) & 15 }
		var want []byte
		for block, scale := range scales {
			want = append(want, scale)
			for i := range 16 {
				want = append(want, code(32*block+i)|code(32*block+16+i)<<4)
			}
		}
		want = append(want, 0) // which lies past the row
		for _, join := range []func(dst, codes, scales []byte){joinMXFP4, joinWords} {
			got := make([]byte, len(want))
			join(got[:17*blocks], codes, scales)
			assert.Equal(t, want, got)
		}
	}
}
