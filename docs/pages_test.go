// Package docs_test holds the manual to the product: it follows the links, looks up the names, and runs the commands and the Go snippets.
package docs_test

import (
	"fmt"
	"io/fs"
	"os"
	"path"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var (
	checkout = os.DirFS("..")
	fenced   = regexp.MustCompile("(?ms)^ *```(\\w*)\n(.*?)^ *```$")
)

func read(t *testing.T, name string) string {
	t.Helper()
	text, err := fs.ReadFile(checkout, name)
	require.NoError(t, err)
	return strings.ReplaceAll(string(text), "\r\n", "\n")
}

// isIgnored reports whether a folder holds what tools have made, and nothing of ours.
func isIgnored(folder string) bool {
	name := path.Base(folder)
	return folder == "build" || folder == "wgpu" || folder == "python/build" || name != "." && name[0] == '.' || name == "site-packages"
}

func manual(t *testing.T) []string {
	pages, err := fs.Glob(checkout, "docs/*.md")
	require.NoError(t, err)
	require.NotEmpty(t, pages)
	return append(pages, "README.md", "CONTRIBUTING.md")
}

// block is a fenced block of the manual.
type block struct {
	place, language, code string
	output                string // the text block that comes straight after it
}

func blocks(t *testing.T) (all []block) {
	for _, page := range manual(t) {
		text, end := read(t, page), 0
		for _, at := range fenced.FindAllStringSubmatchIndex(text, -1) {
			b := block{language: text[at[2]:at[3]], code: text[at[4]:at[5]]}
			b.place = fmt.Sprintf("%s:%d", path.Base(page), 1+strings.Count(text[:at[0]], "\n"))
			if b.language == "text" && end > 0 && strings.TrimSpace(text[end:at[0]]) == "" {
				all[len(all)-1].output = b.code
			}
			all, end = append(all, b), at[1]
		}
	}
	return all
}

func eachBlock(t *testing.T, language string, test func(*testing.T, block)) {
	found := false
	for _, b := range blocks(t) {
		if b.language == language {
			found = true
			t.Run(b.place, func(t *testing.T) { test(t, b) })
		}
	}
	assert.True(t, found, "the manual has no %s block", language)
}

// A block under another name, such as bash, would never be run.
func TestEveryBlockHasAKnownLanguage(t *testing.T) {
	for _, b := range blocks(t) {
		assert.Contains(t, []string{"sh", "go", "python", "text", "json", "yaml", "c"}, b.language, b.place)
	}
}
