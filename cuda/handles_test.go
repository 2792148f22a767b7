package cuda

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/experts/reference"
)

func TestOnlyACUDADeviceHasHandles(t *testing.T) {
	for name, dev := range map[string]*experts.Device{"no device": nil, "reference": reference.Open()} {
		_, gpuErr := GPU(dev)
		_, bufferErr := Wrap(dev, 0, experts.F32, 0)
		_, streamErr := WrapStream(dev, 0)
		for _, err := range []error{gpuErr, bufferErr, streamErr} {
			assert.ErrorContains(t, err, "a device from cuda.Open is needed, not "+name)
		}
	}
}
