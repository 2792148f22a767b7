package models_test

import (
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestARegisteredFamilyMatchesTransformers(t *testing.T) {
	fixtureAt(t, "testdata/dots1").matches()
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
