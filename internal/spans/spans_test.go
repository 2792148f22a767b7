package spans

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestFormatJoinsRuns(t *testing.T) {
	assert.Equal(t, "none", Format(nil))
	assert.Equal(t, "0-1, 3, 5-7", Format([]int{0, 1, 3, 5, 6, 7}))
}
