package main

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/moe/moe/cuda"
	"github.com/moe/moe/internal/gputest"
)

func TestHiddenStatesMatchTransformersOnTheGPU(t *testing.T) {
	device, err := cuda.Open(cuda.Options{Driver: gputest.Driver(t)})
	require.NoError(t, err)
	defer device.Close()
	matchTransformers(t, device)
}
