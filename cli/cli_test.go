package cli

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/moe/moe/experts/webgpu"
	"github.com/moe/moe/internal/testkit/gputest"
	"github.com/moe/moe/models/tensorfile"
)

const (
	ernieVL  = "../testdata/models/ernie4_5_vl_moe"
	longcat  = "../testdata/models/longcat_flash"
	mixtral  = "../testdata/models/mixtral"
	products = "../testdata/mulmat/f16_repeats.gguf"
)

func fixture(name string) string { return filepath.Join("../testdata/models", name) }

func caseOf(model string) string { return filepath.Join(model, "case.safetensors") }

type outcome struct {
	status   int
	out, err string
}

func invoke(t *testing.T, args ...string) outcome {
	t.Helper()
	var out, err bytes.Buffer
	status := execute(t.Context(), args, console{out: &out, err: &err})
	return outcome{status, out.String(), err.String()}
}

// succeed returns what a command prints.
func succeed(t *testing.T, args ...string) string {
	t.Helper()
	o := invoke(t, args...)
	require.Zero(t, o.status, "%v: %s", args, o.err)
	return o.out
}

// refuse expects a status, no results, and one line that names the cause.
func refuse(t *testing.T, status int, cause string, args ...string) {
	t.Helper()
	o := invoke(t, args...)
	assert.Equal(t, status, o.status, "%v", args)
	assert.Empty(t, o.out, "%v", args)
	assert.Contains(t, o.err, cause, "%v", args)
	assert.Equal(t, 1, strings.Count(o.err, "\n"), "%v: %s", args, o.err)
}

func decode[T any](t *testing.T, text string) (value T) {
	t.Helper()
	require.NoError(t, json.Unmarshal([]byte(text), &value), text)
	return value
}

// onEachDevice skips those that this machine lacks.
func onEachDevice(t *testing.T, test func(t *testing.T, device string)) {
	onDevices(t, kindNames(), test)
}

// onDevicesOfEveryType is for a test that needs more types of weights than webgpu runs.
func onDevicesOfEveryType(t *testing.T, test func(t *testing.T, device string)) {
	onDevices(t, []string{"cuda", "cpu", "reference"}, test)
}

func onDevices(t *testing.T, devices []string, test func(t *testing.T, device string)) {
	for _, device := range devices {
		t.Run(device, func(t *testing.T) {
			switch device {
			case "cuda":
				gputest.Driver(t)
			case "webgpu":
				gputest.Adapters(t, webgpu.Adapters)
			}
			test(t, device)
		})
	}
}

// tensors is the contents of a file.
type tensors map[string]tensorfile.Tensor

func readTensors(t *testing.T, path string) tensors {
	t.Helper()
	file, err := tensorfile.Open(path)
	require.NoError(t, err)
	all := tensors{}
	for _, name := range file.Names() {
		tensor, err := file.Tensor(name)
		require.NoError(t, err)
		all[name] = tensorfile.Tensor{Name: name, DType: tensor.DType, Shape: tensor.Shape, Data: bytes.Clone(tensor.Data)}
	}
	require.NoError(t, file.Close())
	return all
}

func (all tensors) floats(t *testing.T, name string) []float32 {
	t.Helper()
	values, err := all[name].Float32s()
	require.NoError(t, err)
	return values
}

func (all tensors) ints(t *testing.T, name string) []int32 {
	t.Helper()
	values, err := all[name].Int32s()
	require.NoError(t, err)
	return values
}

func (all tensors) setFloats(name string, values []float32) {
	all[name] = tensorfile.FromFloat32s(name, values, all[name].Shape...)
}

func (all tensors) setInts(name string, values []int32) {
	all[name] = tensorfile.FromInt32s(name, values, all[name].Shape...)
}

// save writes the tensors but for those named.
func (all tensors) save(t *testing.T, without ...string) string {
	t.Helper()
	var list []tensorfile.Tensor
	for name, tensor := range all {
		if !slices.Contains(without, name) {
			list = append(list, tensor)
		}
	}
	path := scratch(t, "in.safetensors")
	require.NoError(t, tensorfile.Write(path, list...))
	return path
}

func scratch(t *testing.T, name string) string { return filepath.Join(t.TempDir(), name) }

func writeFile(t *testing.T, name, text string) string {
	t.Helper()
	path := scratch(t, name)
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func TestEveryCommandHasHelpWithAnExample(t *testing.T) {
	assert.Contains(t, succeed(t, "--help"), "moe run testdata/models/ernie4_5_vl_moe")
	for _, command := range []string{"run", "mulmat", "bench", "inspect", "check", "stats"} {
		_, example, _ := strings.Cut(succeed(t, command, "--help"), "Example")
		assert.Contains(t, example, "moe "+command+" ", command)
		assert.Equal(t, succeed(t, command, "--help"), succeed(t, "help", command))
	}
	assert.Equal(t, succeed(t, "--help"), succeed(t, "help"))
	refuse(t, statusUsage, "fly", "help", "fly")
}

func TestWrongUsageExitsWithTwo(t *testing.T) {
	for line, cause := range map[string]string{
		"":                                      "expected one of",
		"fly":                                   "fly",
		"run":                                   "<model>",
		"run M --frobnicate":                    "--frobnicate",
		"run M --device tpu":                    "tpu",
		"run M --layer -1":                      "--layer",
		"run M --threads -2":                    "--threads",
		"run M --replay":                        "--input",
		"run M --keep attention_mask":           "--input",
		"run M --input I --seed 3":              "--seed",
		"run M --input I --pool-ids":            "--replay",
		"run M --input I --replay --top-k 2":    "--top-k",
		"run M --capacity 0":                    "--capacity",
		"run M --input=":                        "--input is empty",
		"run M --output=":                       "--output is empty",
		"run M --output --json":                 `--output needs a value, not "--json"`,
		"run M --output -":                      "./-",
		"stats S --model --json":                "--model needs a value",
		"bench --shape 8x8x9000x1":              "shape 8x8x9000x1 needs",
		"bench --shape 8x8x500x400":             "shape 8x8x500x400 needs",
		"run M --ban=":                          "--ban",
		"stats S --plot=":                       "--plot is empty",
		"run M --top-k 0":                       "--top-k",
		"run M --min-share NaN":                 "--min-share",
		"run M --min-slots 2":                   "--min-share",
		"mulmat C":                              "--output",
		"bench":                                 "--shape",
		"bench M --shape qwen3":                 "either",
		"bench M --type f32":                    "--type",
		"bench --shape qwen":                    "longcat-lite",
		"bench --shape qwen3 --type i32":        "i32",
		"bench --shape qwen3 --type q9":         "q9",
		"bench --shape qwen3 --tokens 1,0":      "--tokens",
		"bench --shape qwen3 --masked 1.5":      "--masked",
		"bench --shape qwen3 --layer 1":         "--layer",
		"bench --shape qwen3 --csv --json":      "--csv",
		"check M":                               "<case>",
		"check M C --tie -1":                    "--tie",
		"stats S --plot load.gif":               ".png",
		"stats S --phase decode":                "trace",
		"stats S --axes k,layers":               "--axes",
		"stats S --dump-shape 48":               "--dump-shape",
		"stats - -":                             "standard input",
		"run M --output o.npy":                  "name it o.safetensors",
		"mulmat C --output o.NPZ":               "writes safetensors, not .NPZ",
		"stats S --experts 4 --model M":         "--experts",
		"stats " + mixtral + " --experts 4":     "file of ids",
		"stats " + caseOf(mixtral) + " --ban 1": "checkpoint",

		"run " + mixtral + " --device cpu --portable": "--portable",
	} {
		refuse(t, statusUsage, cause, strings.Fields(line)...)
	}
	refuse(t, statusUsage, "<model> is empty", "run", "")
	refuse(t, statusUsage, "<case> is empty", "check", mixtral, "")
}

func TestVersionNamesTheBuild(t *testing.T) {
	assert.Regexp(t, `^moe \S* go\S+\n$`, succeed(t, "--version"))
}

func TestOutputNeverReplacesAnInput(t *testing.T) {
	in := readTensors(t, caseOf(mixtral)).save(t)
	refuse(t, statusUsage, "would replace", "run", mixtral, "--input", in, "--output", in)
	refuse(t, statusUsage, "would replace", "mulmat", in, "--output", in)
}

func TestOutputNeverReplacesAFileOfTheCheckpoint(t *testing.T) {
	for name, pattern := range map[string]string{"qwen3_moe_sharded": "*", "gguf_qwen3_moe_split": "*.gguf"} {
		dir := t.TempDir()
		require.NoError(t, os.CopyFS(dir, os.DirFS(fixture(name))))
		files, err := filepath.Glob(filepath.Join(dir, pattern))
		require.NoError(t, err)
		require.Greater(t, len(files), 2)
		model := dir
		if pattern == "*.gguf" {
			model = files[0]
		}
		for _, file := range files {
			refuse(t, statusUsage, "", "run", model, "--output", file)
		}
		for range 2 {
			succeed(t, "run", model, "--device", "cpu", "--output", filepath.Join(dir, "out.safetensors"))
		}
	}
}

func TestOutputCannotBecomeAFileOfAnyCheckpoint(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, os.CopyFS(dir, os.DirFS(fixture("qwen3_moe_sharded"))))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "other.index.json"), []byte(`{"weight_map": {"a": "absent.safetensors"}}`), 0o600))
	for _, name := range []string{"model", "model-00009-of-00009", "adapter_model", "consolidated", "absent"} {
		output := filepath.Join(dir, name+".safetensors")
		for _, args := range [][]string{{"run", dir}, {"run", mixtral}, {"mulmat", products}} {
			refuse(t, statusUsage, "would replace or hide the weights", append(args, "--output", output)...)
		}
		assert.NoFileExists(t, output)
	}
	succeed(t, "run", dir, "--device", "cpu", "--output", scratch(t, "model.safetensors"))
}

func TestOutputSparesWeightsUnderAnyName(t *testing.T) {
	for _, pattern := range []string{fixture("gguf_olmoe") + "/*.gguf", fixture("olmoe") + "/model.safetensors"} {
		files, err := filepath.Glob(pattern)
		require.NoError(t, err)
		weights, err := os.ReadFile(files[0])
		require.NoError(t, err)
		refuse(t, statusUsage, "would replace the weights", "run", mixtral, "--output", writeFile(t, "sha256-0da7", string(weights)))
	}
}

func TestAnErrorLineIsShortAndKeepsBothEnds(t *testing.T) {
	name := strings.Repeat("é", 30000)
	o := invoke(t, "run", mixtral, "--input", tensors{"x": tensorfile.FromInt32s(name+"z", []int32{1}, 1)}.save(t))
	assert.Less(t, len(o.err), 1100)
	assert.Contains(t, o.err, `has no tensor "input"`)
	assert.Equal(t, "aé [59044 bytes left out] éz", regexp.MustCompile("é+").ReplaceAllString(shortened("a"+name+"éz"), "é"))
}

func TestAMissingOutputFolderIsReportedBeforeAnyWork(t *testing.T) {
	output := scratch(t, "absent/out")
	refuse(t, statusFailure, "writing "+output, "run", t.TempDir(), "--output", output)
	refuse(t, statusFailure, "writing "+output, "mulmat", t.TempDir(), "--output", output)
	refuse(t, statusFailure, "writing "+output, "stats", t.TempDir(), "--plot", output+".svg")
	refuse(t, statusFailure, "it is a folder", "run", mixtral, "--output", t.TempDir())
}

func TestNumbersWithLeadingZerosAreDecimal(t *testing.T) {
	parser := newParser()
	_, err := parser.Parse(strings.Fields("run M --layer 010 --tokens 08 --ban 010,09 --seed 011"))
	require.NoError(t, err)
	run := parser.Model.Target.Interface().(commands).Run
	assert.Equal(t, "10 8 [10 9] 11", fmt.Sprint(*run.Layer, *run.Tokens, run.Ban, run.Seed))
	refuse(t, statusUsage, `--layer: want a whole number from 0 to 65535, not "0x1"`, "run", "M", "--layer", "0x1")
}

func TestTensorsMustAgreeOnBatchAndSequence(t *testing.T) {
	all := readTensors(t, caseOf(ernieVL))
	shaped := func(odd string, leading ...int) string {
		some := tensors{}
		for _, name := range []string{"input", "token_type", "ids", "weights"} {
			tensor := all[name]
			tensor.Data = tensor.Data[:6*len(tensor.Data)/tensor.Shape[0]]
			tensor.Shape = append([]int{2, 3}, tensor.Shape[1:]...)
			if name == odd {
				tensor.Shape = append(leading, tensor.Shape[2:]...)
			}
			some[name] = tensor
		}
		return some.save(t)
	}
	for _, name := range []string{"token_type", "ids", "weights"} {
		args := []string{"run", ernieVL, "--device", "cpu", "--replay", "--input"}
		refuse(t, statusFailure, `whose batch and sequence are not those of "input"`, append(args, shaped(name, 3, 2))...)
		for _, leading := range [][]int{{2, 3}, {6}, {6, 1}, {1, 6}} {
			succeed(t, append(args, shaped(name, leading...))...)
		}
	}
}

func TestZeroRandomTokensAreNotTheDefault(t *testing.T) {
	assert.Zero(t, decode[runReport](t, succeed(t, "run", ernieVL, "--tokens", "0", "--device", "cpu", "--json")).Tokens)
}

func TestAutoSaysWhichDeviceItTookAndCUDANeverFallsBack(t *testing.T) {
	auto := invoke(t, "run", mixtral, "--json")
	require.Zero(t, auto.status, auto.err)
	device := decode[runReport](t, auto.out).Device
	assert.Contains(t, auto.err, "using "+device)
	if strings.HasPrefix(device, "cpu") {
		assert.Equal(t, "moe: using "+device+"; no GPU (see moe devices)\n", auto.err)
		refuse(t, statusFailure, "--device cuda: ", "run", mixtral, "--device", "cuda")
	}
	chosen := invoke(t, "run", mixtral, "--device", "cpu", "--threads", "1")
	assert.Empty(t, chosen.err)
	assert.Contains(t, chosen.out, " 1 thread)")
}

func TestNamesFromFilesStayText(t *testing.T) {
	hostile := tensors{"x": tensorfile.FromInt32s("a\x1b[2J\rb\u202e", []int32{1}, 1)}
	refuse(t, statusFailure, `a\x1b[2J\rb\u202e`, "run", mixtral, "--input", hostile.save(t))

	var p page
	p.row("a\tb\n", "µ")
	assert.Equal(t, `a\tb\n`+"\tµ\n", p.text.String())
}
