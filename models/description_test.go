package models_test

import (
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/models"
	"github.com/moe/moe/models/internal/description"
)

// describe makes the checkpoint open by a description.
func (c *checkpoint) describe(text string) {
	c.options.Family = new(must[models.Family](c.t)(models.ParseFamily([]byte(text))))
}

func (c *checkpoint) nearest() string {
	return must[string](c.t)(models.NearestFamily(c.path(c.File), c.options))
}

func TestAPrintedDescriptionReadsItsCheckpoints(t *testing.T) {
	eachCase(t, architectures, func(t *testing.T, c *checkpoint) {
		if family := c.model().Family(); family == "ernie4_5_vl_moe" || family == "dots1" && c.File == "" {
			return // in Go; the second is this package's example
		}
		text := c.nearest()
		c.describe(text)
		c.matches()
		assert.Equal(t, text, c.nearest())
	})
}

func TestTheNearestFamilyReadsACheckpointOfAnotherName(t *testing.T) {
	for _, fixture := range []string{"deepseek_v3", "qwen2_moe", "gpt_oss", "granitemoe", "gemma4", "llama4_text"} {
		t.Run(fixture, func(t *testing.T) {
			c := copyOf(t, fixture)
			c.editJSON("config.json", func(config map[string]any) { config["model_type"] = "novel" })
			c.set(`"model_type": "novel"`)
			text := c.nearest()
			assert.Contains(t, text, "# This is a guess")
			c.describe(text)
			c.matches()
			assert.Equal(t, "novel", c.model().Family())
		})
	}
	c := copyOf(t, "olmoe")
	c.set(`"model_type": "novel"`)
	c.edit(func(all tensors) { all["model.layers.0.mlp.gate.temperature"] = zeros(1) })
	assert.Regexp(t, "# It does not read the checkpoint yet: .*gate.temperature", c.nearest())
}

func TestTheDescriptionsInTheManualMatchTransformers(t *testing.T) {
	blocks := strings.Split(string(must[[]byte](t)(os.ReadFile("../docs/adding-a-family.md"))), "```yaml\nversion")[1:]
	require.Len(t, blocks, 2)
	for _, block := range blocks {
		text, _, _ := strings.Cut(block, "```")
		c := fixtureAt(t, "testdata/dots1")
		c.describe("version" + text)
		c.matches()
	}
}

func TestTheManualExplainsEveryField(t *testing.T) {
	page := string(must[[]byte](t)(os.ReadFile("../docs/adding-a-family.md")))
	for _, path := range description.Paths() {
		for name := range strings.SplitSeq(path, ".") {
			assert.True(t, strings.Contains(page, "`"+name+"`"), path)
		}
	}
}

func TestADescriptionMayBeJSONOrHaveAByteOrderMark(t *testing.T) {
	for _, text := range []string{`{"version": 1, "name": "mine", "like": "olmoe"}`, "\ufeffversion: 1\r\nname: mine\r\nlike: olmoe\r\n"} {
		c := copyOf(t, "olmoe")
		c.describe(text)
		c.matches()
	}
}

func TestNoneUndoesAnInheritedNorm(t *testing.T) {
	c := copyOf(t, "deepseek_v3")
	c.describe("version: 1\nname: mine\nlike: axk1\noutput_norm: none")
	assert.Nil(t, must[experts.Spec](t)(c.spec()).OutputNorm)
}

func TestGoCodeCanBuildOnADescription(t *testing.T) {
	c := copyOf(t, "olmoe")
	c.describe("version: 1\nname: mine\nlike: olmoe")
	described := c.options.Family.Layer
	c.options.Family.Layer = func(b *models.Block) experts.Spec {
		spec := described(b)
		spec.Routers[0].Banned = []int{b.Index()}
		return spec
	}
	assert.Equal(t, []int{c.Layer}, must[experts.Spec](t)(c.spec()).Routers[0].Banned)
}

func TestABadDescriptionNamesItsField(t *testing.T) {
	const start = "version: 1\nname: mine\n"
	for text, want := range map[string]string{
		"":                                     "it is empty",
		"name: mine":                           "version is missing",
		"fields: new\nversion: 2":              `line 2: version: it is "2"`,
		"version: 1":                           "name is missing",
		"- version":                            `"field: value"`,
		start + "router: [":                    "line 3",
		start + "name: again":                  "line 3: name: it is given twice",
		start + "like: nothing":                `line 3: like: there is no family "nothing"`,
		start + "like: ernie4_5_vl_moe":        "like: family ernie4_5_vl_moe is written in Go",
		start + "routr: {}":                    "line 3: routr: there is no such field: here there are version, name,",
		start + "router:\n  scor: sigmoid":     "line 4: router.scor: there is no such field: here there are weight,",
		start + "router: sigmoid":              "line 3: router: want lines",
		start + "router: {score: tanh}":        `router.score: it is "tanh", want a $key or one of softmax, sigmoid`,
		start + "router: {top_k: top_k}":       `router.top_k: it is "top_k", want an integer or a $key`,
		start + "router: {scale: $a * 2}":      "router.scale: it is",
		start + "router: {normalize: yes}":     "router.normalize: it is",
		start + "router: {weight: $name}":      "router.weight: it is",
		start + "router: {weight: [a, b]}":     `router.weight: want one value, or several joined by "or"`,
		start + "router: {bias: }":             "router.bias: want one value",
		start + "output_norm: {epsilon: 1e-5}": "output_norm.weight is missing",
		start + "experts: {fused: w13}":        "experts.fused: it is",
		start + "gguf: {router: {scale: big}}": "gguf.router.scale: it is",
		start + "variants: [{router: none}]":   "variants[0].if is missing",
		start + "variants: [{if: a is b}]":     "variants[0].if: it is",
	} {
		_, err := models.ParseFamily([]byte(text))
		assert.ErrorContains(t, err, want, text)
	}
}

func TestAFieldThatDoesNotFitTheCheckpointIsNamed(t *testing.T) {
	for field, want := range map[string]string{
		"block: moe":                           "see block in",
		"router: {top_k: $num_expert_per_tok}": "num_expert_per_tok is missing (see router.top_k in",
		"router: {top_k: $model_type}":         "want int (see router.top_k in",
		"router: {weight: router.weight}":      "see router.weight in",
		"router: {expert_scales: gate.weight}": "see router.expert_scales in",
		"experts: {module: routed}":            "see experts in",
		"shared: {projections: a b c}":         "see shared in",
	} {
		c := copyOf(t, "deepseek_v3")
		c.describe("version: 1\nname: mine\nlike: deepseek_v3\n" + field)
		_ = c.refuses(want)
	}
}

func TestNoValueOfAFieldPanics(t *testing.T) {
	c := architecture(t, "deepseek_v4")
	c.set(`"list": [1, 0], "empty": [], "text": "a", "object": {}, "null": null, "huge": 1e30`)
	values := []string{
		"none", "0", "-1", "3", "99999999999", "true", "either", ".", "../.", "gate.weight", "gate.bias", "w1 w2", "gate.weight gate.bias",
		"$list", "$empty", "$text", "$object", "$null", "$huge",
	}
	m := c.model()
	var lent []models.Borrowed
	for _, name := range m.Names() {
		tensor, err := m.Tensor(name)
		require.NoError(t, err)
		lent = append(lent, models.Borrowed{Tensor: tensor})
	}
	config, read := c.read("config.json"), 0
	for _, path := range description.Paths() {
		for _, value := range values {
			family, err := models.ParseFamily(fmt.Appendf(nil, "version: 1\nname: mine\nlike: deepseek_v4\n%s: %s", path, value))
			if err != nil {
				continue
			}
			assert.NotPanics(t, func() {
				if m, err := models.OpenMemory(config, lent, models.Options{Family: &family}); err == nil {
					if _, err := m.Layer(c.Layer); err == nil {
						read++
					}
				}
			}, "%s: %s", path, value)
		}
	}
	assert.Positive(t, read)
}

// A user's family is in another package, so the built-in one in Go may not name anything that another file keeps to itself.
func TestTheFamilyInGoUsesOnlyWhatIsExported(t *testing.T) {
	const family = "family_ernie_vl.go"
	private := map[string]bool{}
	for _, path := range must[[]string](t)(filepath.Glob("*.go")) {
		if path == family || strings.HasSuffix(path, "_test.go") {
			continue
		}
		for _, d := range must[*ast.File](t)(parser.ParseFile(token.NewFileSet(), path, nil, parser.SkipObjectResolution)).Decls {
			if f, ok := d.(*ast.FuncDecl); ok && f.Recv == nil && !f.Name.IsExported() {
				private[f.Name.Name] = true
			}
		}
	}
	ast.Inspect(must[*ast.File](t)(parser.ParseFile(token.NewFileSet(), family, nil, parser.SkipObjectResolution)), func(n ast.Node) bool {
		if call, ok := n.(*ast.CallExpr); ok {
			switch f := call.Fun.(type) {
			case *ast.Ident:
				assert.False(t, private[f.Name], f.Name)
			case *ast.SelectorExpr:
				assert.True(t, f.Sel.IsExported(), f.Sel.Name)
			}
		}
		return true
	})
}
