package cuda

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/moe/moe/internal/kernels"
)

// The names of the router's kernels hold their tiles, so this also catches a tile that only one side changed.
func TestEveryDeclaredKernelIsBuilt(t *testing.T) {
	require.NotEmpty(t, declared)
	for _, k := range declared {
		modules := []string{k.module}
		if k.module == "" {
			modules = []string{"bf16", "fp8_e4m3"}
		}
		found := false
		for _, module := range modules {
			image, err := kernels.Image(module, kernels.Hopper)
			require.NoError(t, err)
			found = found || bytes.Contains(image, []byte("\x00.text."+k.name+"\x00"))
		}
		require.True(t, found, "%v has no kernel %s", modules, k.name)
	}
}
