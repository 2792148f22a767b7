package budget

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestSizesAreBytesOrAShareOfWhatIsOptional(t *testing.T) {
	var s Size
	for text, want := range map[string]int{"12": 12, "1.5 kB": 1500, "2KiB": 2048, "0%": 100, " 25% ": 200, "100%": 500} {
		require.NoError(t, s.UnmarshalText([]byte(text)))
		assert.Equal(t, want, s.Between(100, 500), text)
	}
	for _, text := range []string{"", "0", "0.1", "-1GB", "1,5GB", "lots", "101%", "-1%", "NaN%", "1e30GB"} {
		assert.ErrorContains(t, s.UnmarshalText([]byte(text)), "is neither a size", text)
	}
}
