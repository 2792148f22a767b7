package cpu_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/moe/moe/experts/conformance"
	"github.com/moe/moe/experts/cpu"
	"github.com/moe/moe/internal/testkit/backendtest"
)

func TestConformance(t *testing.T) {
	backendtest.ShortUnlessFull(t)
	for _, level := range cpu.Levels() {
		dev := must(cpu.Open(cpu.Options{Level: level}))
		t.Run(level, func(t *testing.T) {
			conformance.Run(t, dev, conformance.Options{AllFeatures: true, Fixtures: backendtest.Fixtures(t)})
		})
		require.NoError(t, dev.Close())
	}
}
