package stats_test

import (
	"context"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/moe/moe/cli/internal/describe"
	"github.com/moe/moe/cli/internal/stats"
)

func save(t *testing.T, text string) string {
	path := filepath.Join(t.TempDir(), "route.csv")
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

var everything = stats.Options{Phase: stats.AnyPhase}

// loads returns those of layer 0, with four experts.
func loads(t *testing.T, text string) ([]int, error) {
	return stats.ReadLoads(t.Context(), save(t, text), 0, 4)
}

func TestATraceAsPeopleSaveItGivesTheCleanResult(t *testing.T) {
	const clean = "layer,expert\n0,1\n0,1\n0,3\n"
	with := func(pairs ...string) string { return strings.NewReplacer(pairs...).Replace(clean) }
	for name, text := range map[string]string{
		"semicolons":             with(",", ";"),
		"tabs":                   with(",", "\t"),
		"aligned":                with(",", "   "),
		"carriage returns":       with("\n", "\r"),
		"UTF-16":                 "\xff\xfe" + strings.Join(strings.Split(with(",", "\t", "\n", "\r\n"), ""), "\x00") + "\x00",
		"Windows-1252":           "token,layer,expert\ncaf\xe9,0,1\na,0,1\nb,0,3",
		"sep line":               "\ufeffsep=;\r\n" + with(",", ";"),
		"titles":                 "Load by layer and expert\nMade on 3 May\n,,\nIds,\n" + clean,
		"floats":                 with("0", "0.0", "1", "1.000", "3", "3e+00"),
		"decimal commas":         with(",", ";", "1", "1,0"),
		"wide digits":            with("3", "３", "0,1\n0,3", "0,1\n0,−1\n0,3"),
		"numpy.savetxt":          "# layer expert\n0.000000e+00 1.000000e+00\n0 1\n# 2 left\n0 3\n",
		"a header in a comment":  "# token,layer,expert\n#,0,1\na,0,1\nb,0,3\n",
		"comments about columns": "# expert,layer\n" + with("expert\n", "expert\n# expert,layer\n# layer 0, 3 slots\n"),
		"pandas' index":          ",Layer ID,expert_idx\n0,0,1\n1,0,1\n2,0,3\n",
		"padded":                 with("\n", ",,\n") + ",,,\n",
		"joined files":           with("0,3", "\ufefflayer,expert\n0,3"),
		"Markdown":               "```\n| layer | expert |\n|---|--:|\n| 0 | 1 |\n| 0 | 1 |\n| 0 | 3 |\n```\n",
		"hash tokens":            "token,layer,expert\n#,0,1\n\"## a, b\",0,1\n# a comment, too\n #include,0,3\n",
		"a column named #":       "#,layer,expert\n1,0,1\n2,0,1\n3,0,3\n",
		"quoted line ends":       "layer,expert,token\n0,1,\"\n\n\"\n0,1,\"\n# \"\"\"\n0,3,\"\"\"\"\n",
		"unquoted quotes":        "token\tlayer\texpert\n\"\t0\t1\n\"\t0\t1\na\"b\t0\t3\n",
		"empty tokens":           "token\tnote\tlayer\texpert\n\t\"a\"\t0\t1\n \t\t0\t1\nTotal\t\t0\t3\n",
		"counts":                 "layer,expert,count\n0,0,0\n0,1,2\n0,3,1\nTotal,,3\n",
		"a pivot table":          "layer,expert,count\n0,1,2\n0,3,1\nGrand Total,,3\n",
		"R's write.table":        "\"layer\" \"expert\"\n\"1\" 0 1\n\"2\" 0 1\n\"3\" 0 3\n",
		"pandas' to_string":      "   layer  expert\n7      0       1\n1      0       1\n2      0       3\n",
		"SGLang's counts":        "layer_id,expert_id,count\n0,1,1.0\n0,3,1\n0,1,1\n",
		"a saved report":         "\ufeff" + `{"experts": 4.0, "layers": [{"layer": 0, "slots": 3, "load": [0, 2.0, 0, 1e0]}]}`,
	} {
		got, err := loads(t, text)
		if assert.NoError(t, err, name) {
			assert.Equal(t, []int{0, 2, 0, 1}, got, name)
		}
	}
}

func TestThousandsInCountsAreReadUnlessTheyAreAmbiguous(t *testing.T) {
	for text, want := range map[string]int{`,"1,200"`: 1200, ",1.000": 1, ";1\u00a0200": 1200, ";1.200.000": 1200000, "\t1.2e3": 1200, ";1'200": 1200} {
		got, err := loads(t, strings.ReplaceAll("layer,expert,count\n0,0", ",", text[:1])+text)
		require.NoError(t, err, text)
		assert.Equal(t, want, got[0], text)
	}
	for _, number := range []string{"1.000", "1,200"} {
		_, err := loads(t, "layer;expert;count\n0;0;"+number)
		assert.ErrorContains(t, err, `line 2: count is "`+number+`", whose mark may be`)
	}
}

func TestWhatWouldBeMisreadIsRefused(t *testing.T) {
	for text, cause := range map[string]string{
		"layer,expert,hits\n0,0,70\n0,1,39\n":               `the column "hits", name it "count"`,
		"step,layer,expert,num_tokens\n0,0,1,7\n1,0,1,9\n":  `the column "num_tokens", name it "count"`,
		"layer,expert,tokens,weight\n0,2,90,.5\n0,2,7,.2\n": `the column "tokens", name it "count"`,
		"rank,layer,expert,n\n0,0,1,7\n1,0,2,9\n":           `the column "n", name it "count"`,
		"expert\tlayer\n0\t3\t120\n1\t3\t45\n":              "line 2: it has 3 fields",
		"token layer expert\n0 5 3 1\n1 5 2 7\n":            "line 2: it is not a row",
		"layer,expert\n0,1\n#REF!,2\n":                      `line 3: layer is "#REF!"`,
		"token,layer,expert\n#,a,0,1\n":                     "line 2: it has 4 fields",
		"token,layer,expert\na,0,1\nb,0,2\nTotal,0,3\n":     "line 4: it seems to hold the totals",
		"0,1\nlayer,expert\n0,2\n":                          "line 2: the header has rows of data above it",
		"layer expert\n0 x\n0 2\n":                          "line 2: it is not a row",
		"layer,expert,count\n0,1,-2\n":                      "the count -2 is negative",
		"layer,expert,count\n0,1,0.25\n":                    `count is "0.25", want a whole number`,
		"layer,expert,token\n0,1,\"a\nb\n0,2,c\n":           "line 2: a quote is never closed",
		"PK\x03\x04\x14\x00\x00":                            "save a workbook as CSV",
		`{"layers": [{"layer": 0, "load": [1, 2]}]}`:        "loads of 2 experts, and the layer has 4",
		`{"format_version": 2, "layers": "are elsewhere"}`:  "format_version is 2",
		`{"model_type": "mixtral"}`:                         "neither the output of moe stats --json nor",
		`{"layers": [`:                                      "not whole JSON",
	} {
		_, err := loads(t, text)
		assert.ErrorContains(t, err, cause)
	}
}

func TestCountsUnderAnyNameAreRefused(t *testing.T) {
	for _, name := range []string{"token", "weight", "0", "x", "Anzahl"} {
		for _, table := range []string{
			"layer,expert,N\n0,0,700\n0,1,20\n0,2,5\n",
			"expert,layer,N\n0,0,700\n0,1,20\n1,0,5\n1,1,9\n",
			"phase,layer,expert,N\nprefill,0,1,700\nprefill,0,0,20\ndecode,0,0,70\ndecode,0,1,2\n",
			"step,layer,expert,N\n0,0,0,700\n0,0,1,20\n0,0,3,4\n1,0,0,650\n1,0,3,31\n",
			"layer,expert,step,N\n0,0,0,700\n0,0,1,650\n0,1,0,20\n0,3,1,31\n",
			"step,layer,expert,N\n1,0,3,70\n0,0,1,9\n0,0,3,9\n1,0,0,2\n",
			"dataset,layer,expert,N\ncode,0,3,700\ncode,0,1,20\nprose,0,3,650\nprose,0,0,31\n",
			"step,layer,expert,N\n0,0,0,0.9\n0,0,1,0.1\n1,0,0,0.8\n1,0,1,0.2\n",
		} {
			_, err := loads(t, strings.Replace(table, "N", name, 1))
			assert.ErrorContains(t, err, `the column "`+strings.ToLower(name)+`", name it "count"`, table)
		}
	}
	for _, table := range []string{"layer,expert,hits\n0,0,70\n0,1,\n", "layer;expert;x\n0;0;70\n0;1;1 200\n", "step,layer,expert,n\n0,0,0,70\n1,0,0,NaN\n"} {
		_, err := loads(t, table)
		assert.ErrorContains(t, err, `name it "count"`, "a cell that is no plain number: %q", table)
	}
	_, err := loads(t, "layer,expert,weight\n0,0,70.5\n0,1,2.25\n")
	assert.ErrorContains(t, err, `the column "weight"`, "sums of weights")
}

func TestATraceWithOtherNumbersIsNotTakenForCounts(t *testing.T) {
	for text, want := range map[string][]int{
		"token,layer,expert,weight\n0,0,2,0.7\n0,0,0,0.3\n1,0,1,0.6\n1,0,3,0.4\n":      {1, 1, 1, 1},
		"step,layer,k,expert\n0,0,0,0\n0,0,1,2\n4,0,0,1\n4,0,1,3\n":                    {1, 1, 1, 1},
		"step,token_id,layer,expert\n0,17,0,1\n0,17,0,2\n1,912,0,1\n1,912,0,3\n":       {0, 2, 1, 1},
		"layer,expert,token\n0,1,4\n0,1,90\n0,2,7\n":                                   {0, 2, 1, 0},
		"layer,expert,weight,bytes\n0,2,0.7,4096\n0,1,0.3,0\n0,2,0.6,0\n0,3,0.4,512\n": {0, 1, 2, 1},
		"token,layer,expert,time\n0,0,0,912\n0,0,2,940\n1,0,1,977\n1,0,3,990\n":        {1, 1, 1, 1},
		"layer,expert,token\n0,0,4\n0,0,90\n0,1,7\n0,1,4\n":                            {2, 2, 0, 0},
		"layer,expert,weight\n0,3,0.6\n0,1,0.4\n":                                      {0, 1, 0, 1},
		"layer,slot,expert,x\n0,0,0,700\n0,1,1,20\n":                                   {1, 1, 0, 0},
	} {
		got, err := loads(t, text)
		if assert.NoError(t, err, text) {
			assert.Equal(t, want, got, text)
		}
	}
}

func TestAnInterruptEndsTheReading(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, err := stats.Read(ctx, save(t, "layer,expert\n0,1\n"), everything)
	require.ErrorIs(t, err, context.Canceled)
}

func FuzzTrace(f *testing.F) {
	f.Add("# n_expert=4\nlayer,expert\n0,1\n2,-1\n", false)
	f.Add("\ufeff\"# a\",,\r\nphase, Layer,expert\r\n\r\n1,0,\"3\"\r\n,,\r\n0,1,1", true)
	f.Add("\xff\xfel\x00,\x00\n\x00", false)
	f.Add("sep=;\rlayer_id;expert_id;count\r0;1,0;1 200\rTotal;;1200", false)
	f.Add(`{"layers": [{"layer": 1, "slots": 4, "load": [1, 2.0]}]} {"routed_experts": "AAAAAA=="}`, false)
	f.Fuzz(func(t *testing.T, text string, decodeOnly bool) {
		path, phase := save(t, text), stats.AnyPhase
		if decodeOnly {
			phase = 1
		}
		if _, err := stats.ReadCalls(t.Context(), path); err != nil {
			require.ErrorContains(t, err, path)
		}
		counts, err := stats.Read(t.Context(), path, stats.Options{Phase: phase})
		if err != nil {
			require.ErrorContains(t, err, path)
			return
		}
		report, err := counts.Report([]describe.Bank{{Experts: max(counts.Seen(), counts.Declared, 1)}})
		if err != nil {
			require.ErrorContains(t, err, "no slots")
			return
		}
		for _, l := range report.Layers {
			require.GreaterOrEqual(t, l.Slots, 0)
			require.LessOrEqual(t, l.Banks[0].Entropy, l.Banks[0].EvenEntropy+1e-9)
		}
	})
}
