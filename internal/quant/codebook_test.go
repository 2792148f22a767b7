package quant

import (
	"hash/crc32"
	"testing"

	"github.com/stretchr/testify/assert"
)

// The checksums are those of ggml's grids.
func TestCodebooks(t *testing.T) {
	want := map[string]uint32{
		"iq1_s": 0xb85e6ccf, "iq1_m": 0xb85e6ccf, "iq2_xxs": 0x9924ff02, "iq2_xs": 0xfa1e1bfd,
		"iq2_s": 0x25ae5bf1, "iq3_xxs": 0x07ba9ed0, "iq3_s": 0xf576e4f3,
	}
	got := map[string]uint32{}
	for _, f := range Formats {
		if book := Codebook(f.Name); book != nil {
			got[f.Name] = crc32.ChecksumIEEE(book)
		}
	}
	assert.Equal(t, want, got)
}
