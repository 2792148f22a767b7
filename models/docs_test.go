package models_test

import (
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestARegisteredFamilyMatchesTransformers(t *testing.T) {
	fixtureAt(t, "testdata/dots1").matches()
}

func TestThePageOnAddingAFamilyShowsTheExample(t *testing.T) {
	page, source := must[[]byte](t)(os.ReadFile("../docs/adding-a-family.md")), must[[]byte](t)(os.ReadFile("example_test.go"))
	var shown []string
	for _, block := range regexp.MustCompile("(?s)```go\r?\n(.*?)```").FindAllSubmatch(page, -1) {
		shown = append(shown, strings.Fields(string(block[1]))...)
	}
	code := strings.Fields(strings.TrimPrefix(string(source), "package models_test"))
	assert.Equal(t, strings.Join(code, " "), strings.Join(shown, " "))
}

func TestThePageOnModelsListsEveryFamily(t *testing.T) {
	c := copyOf(t, "mixtral")
	c.set(`"model_type": "unknown"`)
	_, known, found := strings.Cut(c.refuses().Error(), "the families are ")
	require.True(t, found)
	page := string(must[[]byte](t)(os.ReadFile("../docs/models.md")))
	for family := range strings.SplitSeq(strings.Replace(known, "dots1, ", "", 1), ", ") {
		assert.Contains(t, page, "| `"+family+"` |")
	}
}
