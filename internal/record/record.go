// Package record holds what has been promised to users, one fact to a line, against what the code now offers.
package record

import (
	"flag"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var update = flag.Bool("update", false, "add new facts to the records; none is ever removed")

// Check fails unless the file lists exactly the facts. With -update it adds those that are new.
func Check(t *testing.T, path string, facts []string) {
	t.Helper()
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	recorded := strings.FieldsFunc(string(text), func(r rune) bool { return r == '\n' || r == '\r' })
	assert.Empty(t, without(recorded, facts), "%s promises these, and they no longer hold", path)
	added := without(facts, recorded)
	if !*update {
		assert.Empty(t, added, "these are new: to promise them for good, run this test with -update and commit %s", path)
		return
	}
	all := slices.Compact(slices.Sorted(slices.Values(slices.Concat(recorded, added))))
	require.NoError(t, os.WriteFile(path, []byte(strings.Join(all, "\n")+"\n"), 0o644))
}

func without(all, some []string) []string {
	return slices.DeleteFunc(slices.Clone(all), func(fact string) bool { return slices.Contains(some, fact) })
}
