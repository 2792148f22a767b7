package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gonum.org/v1/gonum/mat"

	"github.com/moe/moe/experts"
)

func matchTransformers(t *testing.T, device *experts.Device) {
	var out strings.Builder
	require.NoError(t, run(t.Context(), &out, device, "testdata"))
	t.Log("\n", out.String())
	assert.Regexp(t, `(?s)layer 0 \(dense\).*layer 1 \(MoE\).*layer 2 \(MoE\).*the final norm`, out.String())
}

func TestHiddenStatesMatchTransformers(t *testing.T) { matchTransformers(t, nil) }

func TestTheCaseDependsOnTokenTypesAndOnEachAxis(t *testing.T) {
	d, err := openDecoder(nil, "testdata")
	require.NoError(t, err)
	defer d.Close()
	for name, spoil := range map[string]func(prompt){
		"types":  func(p prompt) { clear(p.types) },
		"time":   func(p prompt) { p.positions.SetRow(timeAxis, p.positions.RawRowView(heightAxis)) },
		"height": func(p prompt) { p.positions.SetRow(heightAxis, p.positions.RawRowView(widthAxis)) },
		"width":  func(p prompt) { p.positions.SetRow(widthAxis, p.positions.RawRowView(timeAxis)) },
	} {
		p, want, err := readCase("testdata/case.safetensors", d.config)
		require.NoError(t, err)
		spoil(p)
		got, err := d.forward(t.Context(), p)
		require.NoError(t, err)
		assert.False(t, mat.EqualApprox(got[len(got)-1], want[len(want)-1], 100*limit), name)
	}
}
