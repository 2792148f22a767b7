package cpu_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/moe/moe/experts/cpu"
	"github.com/moe/moe/internal/conformance"
)

func TestConformance(t *testing.T) {
	dev, err := cpu.Open(cpu.Options{})
	require.NoError(t, err)
	conformance.Run(t, dev, conformance.Options{})
	require.NoError(t, dev.Close())
}
