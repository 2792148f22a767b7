package main

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestInspectInWords(t *testing.T) {
	for model, patterns := range map[string][]string{
		longcat:                {`family +longcat_flash`, `on disk +1\n`, `experts +0-7 +8 +32 +bf16 +98 kB`, `identity +8-11 +4 +none`, "not normalised", "scale the weights by 6"},
		ernieVL:                {`MoE layers +1-3`, `vision +4-7 +4 +32 \(small\)`, `\(shared\) +- +1 +128`, "type 1 or above, among ids 4-7"},
		fixture("gpt_oss"):     {`sigmoid\(1.702 \* gate\) \* \(up \+ 1\)`, "between -7 and 7", "have biases"},
		fixture("llama4"):      {"multiplies its expert's input"},
		fixture("qwen2_moe"):   {"sigmoid of its own gate"},
		fixture("deepseek_v3"): {`keep \d of \d groups`},
	} {
		text := succeed(t, "inspect", model)
		for _, pattern := range patterns {
			assert.Regexp(t, pattern, text)
		}
	}
	refuse(t, statusFailure, "config.json", "inspect", t.TempDir())
}

func TestInspectCountsBytes(t *testing.T) {
	r := decode[inspectReport](t, succeed(t, "inspect", ernieVL, "--json"))
	assert.Equal(t, []int{1, 2, 3}, r.Layers)
	require.Len(t, r.Banks, 2)
	assert.Equal(t, 4*3*96*32*2, r.Banks[1].Bytes)
	assert.Equal(t, (4*64+4*32+128)*3*96*2+8*(96+1)*4, r.Bytes)
}
