// The files of this folder record what users are promised. cmd/moe has the test of commands.txt.
package api_test

import (
	"encoding/json"
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/moe/moe/internal/record"
)

const module = "github.com/moe/moe"

func TestTheAPIIsAsRecorded(t *testing.T) {
	record.Check(t, "go.txt", load(t, "-tags=", module+"/..."))
}

// load returns the facts of the importable packages that go list finds, from the compiler's export data.
func load(t *testing.T, arguments ...string) []string {
	var listing, remarks strings.Builder
	list := exec.Command("go", append([]string{"list", "-export", "-json=ImportPath,Name,Dir,Export"}, arguments...)...)
	list.Stdout, list.Stderr = &listing, &remarks
	require.NoError(t, list.Run(), &remarks)

	var all facts
	for decoder := json.NewDecoder(strings.NewReader(listing.String())); decoder.More(); {
		var p struct{ ImportPath, Name, Dir, Export string }
		require.NoError(t, decoder.Decode(&p))
		_, err := os.ReadDir(p.Dir) // go test then knows to run this again when a file there changes
		require.NoError(t, err)
		if p.Name == "main" || p.Export == "" || isInternal(p.ImportPath) {
			continue
		}
		open := func(string) (io.ReadCloser, error) { return os.Open(p.Export) }
		loaded, err := importer.ForCompiler(token.NewFileSet(), "gc", open).Import(p.ImportPath)
		require.NoError(t, err)
		all.addPackage(loaded)
	}
	for _, fact := range all {
		require.NotContains(t, fact, "internal/", "the API names an internal type")
	}
	return all
}

func isInternal(path string) bool { return strings.Contains(path+"/", "/internal/") }

func qualify(p *types.Package) string {
	return strings.TrimPrefix(p.Path(), "github.com/moe/")
}
