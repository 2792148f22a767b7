package reference_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/moe/moe/experts/conformance"
	"github.com/moe/moe/experts/reference"
	"github.com/moe/moe/internal/testkit/backendtest"
)

func TestConformance(t *testing.T) {
	backendtest.ShortUnlessFull(t)
	dev := reference.Open()
	conformance.Run(t, dev, conformance.Options{AllFeatures: true, Fixtures: backendtest.Fixtures(t)})
	require.NoError(t, dev.Close())
}
