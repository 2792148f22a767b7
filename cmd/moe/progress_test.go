package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/moe/moe/internal/bench"
)

func TestOnlyLongLoadsOnATerminalShowProgress(t *testing.T) {
	for _, gpu := range []*bench.GPU{nil, {}} {
		shown := func(terminal bool, bytes int) string {
			var text strings.Builder
			d := device{gpu: gpu}
			done := d.loading(console{err: &text, terminal: terminal}, bytes)
			d.uploaded(bytes / 2)
			done()
			return text.String()
		}
		assert.Regexp(t, `loading weights.*\r +\r$`, shown(true, longLoad), "it is drawn, and then cleared")
		assert.Empty(t, shown(true, longLoad-1))
		assert.Empty(t, shown(false, longLoad))
	}
}
