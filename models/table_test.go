package models

import (
	"encoding/json"
	"flag"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var update = flag.Bool("update", false, "write docs/families.md")

// censusRecord is what testdata/census/census.py writes with --record.
type censusRecord struct {
	Transformers, Devices string
	Architectures         []censusEntry
}

type censusEntry struct {
	Type     string `json:"model_type"`
	Forms    []string
	Switches int
	Refused  []string
}

// metPublished lists the families whose trained weights have been run. docs/models.md has the figures.
var metPublished = []string{"granitemoe", "openai_privacy_filter"}

const tableIntroduction = `# Families

<!-- Written by "go test ./models -run TableOfFamilies -update", from models/families and testdata/census/record.json. -->

Each of these %d families has matched transformers %s on %s with tiny random weights, at two sizes and under both the
publisher's and transformers' tensor names. For any other model, [add a family](adding-a-family.md).

The last column counts the changes of a config field that also match. *Wrapper* means that the multimodal model matches too, and *converter* that a file from llama.cpp's
converter does. Other GGUF architectures only follow llama.cpp's source.

| Family (GGUF architecture) | Has met |
|---|---|
`

func code(names []string) string {
	return "`" + strings.Join(names, "`, `") + "`"
}

func (e censusEntry) met(family string) string {
	words := []string{fmt.Sprint(e.Switches)}
	for _, form := range [][2]string{{"wrapper", "wrapper"}, {"gguf", "converter"}} {
		if slices.Contains(e.Forms, form[0]) {
			words = append(words, form[1])
		}
	}
	if slices.Contains(metPublished, family) {
		words = append(words, "**published weights**")
	}
	return strings.Join(words, ", ")
}

func TestEachBuiltInNameMeansOneFamily(t *testing.T) {
	seen := map[string]bool{}
	for _, f := range builtIn() {
		for _, name := range append([]string{f.Name}, f.Aliases...) {
			assert.False(t, seen[name], name)
			seen[name] = true
		}
		if f.description != nil {
			_, err := builtInDescription(f.Name)
			assert.NoError(t, err, "the file has the family's name")
		}
	}
}

func TestTheTableOfFamiliesIsCurrent(t *testing.T) {
	const path = "../docs/families.md"
	var record censusRecord
	text, err := os.ReadFile("../testdata/census/record.json")
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal(text, &record))

	var page, refusals strings.Builder
	fmt.Fprintf(&page, tableIntroduction, len(builtIn()), record.Transformers, strings.ReplaceAll(code(strings.Split(record.Devices, ",")), ", ", " and "))
	for _, f := range builtIn() {
		i := slices.IndexFunc(record.Architectures, func(e censusEntry) bool {
			found, err := findFamily([]string{e.Type})
			return err == nil && found.Name == f.Name
		})
		require.GreaterOrEqual(t, i, 0, "the census has no record of %s", f.Name)
		types := slices.DeleteFunc(slices.Clone(f.Aliases), func(alias string) bool { return alias != strings.ToLower(alias) })
		names := code(append([]string{f.Name}, types...))
		if f.description != nil && len(f.description.Architectures) > 0 {
			names += " (" + code(f.description.Architectures) + ")"
		}
		fmt.Fprintf(&page, "| %s | %s |\n", names, record.Architectures[i].met(f.Name))
		settings := slices.DeleteFunc(record.Architectures[i].Refused, func(setting string) bool { return strings.HasSuffix(setting, "=0.0") })
		if len(settings) > 0 {
			fmt.Fprintf(&refusals, "- `%s`: %s\n", f.Name, code(settings))
		}
	}
	fmt.Fprintf(&page, "\n## Refused\n\n%s\n\n%s",
		"Transformers runs these settings, and we refuse them by name. A scale, limit, cap, alpha or norm epsilon of 0 is refused too.", &refusals)
	page.WriteString("\nThese architectures of transformers cannot be opened.\n\n")
	for _, name := range slices.Sorted(maps.Keys(refused)) {
		fmt.Fprintf(&page, "- `%s`: %s.\n", name, refused[name])
	}
	if *update {
		require.NoError(t, os.WriteFile(path, []byte(page.String()), 0o644))
	}
	text, err = os.ReadFile(path)
	require.NoError(t, err)
	assert.True(t, page.String() == string(text), "run: go test ./models -run TableOfFamilies -update")
}
