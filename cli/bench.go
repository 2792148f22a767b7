package cli

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/moe/moe/cli/internal/bench"
	"github.com/moe/moe/experts"
)

type benchCommand struct {
	Model string `arg:"" help:"A checkpoint whose own layer to time, instead of --shape." optional:""`
	layerFlags
	Shape    []string  `help:"${shapes}; all, for the first seven; or HIDDENxWIDTHxEXPERTSxTOPK." placeholder:"S"`
	Like     []string  `help:"Give each --shape the design of another layer, with experts of the same bytes and arithmetic: plain (the default), gemma4, nemotron-h, nemotron-h-latent, plain-as-latent (a plain layer of that one's size), deepseek-v4, deepseek-v4-hash or lora." placeholder:"DESIGN"`
	Type     []string  `help:"The weight types of --shape, such as bf16 (the default), q4_K or mxfp4; or all." placeholder:"W"`
	Input    string    `help:"The type of the input and the output: bf16, f16 or f32 (default: that of float weights, and otherwise bf16)." name:"input-type" placeholder:"X"`
	Tokens   []int32   `help:"Token counts (default: 1,8,64, and on cuda 512,4096,16384 too)." placeholder:"T"`
	Masked   float64   `help:"The share of experts, from the highest id down, whose slots are masked to -1." placeholder:"F"`
	Op       string    `default:"layer" enum:"layer,mulmat" help:"What to time: the layer, or mulmat for MulMatID on the gate projection."`
	CacheKiB uint32    `help:"The last-level cache that the weights must outgrow (default: the device's)." name:"cache-kib" placeholder:"N"`
	CSV      bool      `help:"Print rows of moe,shape,type,tokens,microseconds." xor:"form"`
	Floor    bool      `help:"Add each cell's floor to the table, or as a row of the peer floor to --csv."`
	Ceilings []float64 `default:"3.23,793" help:"The TB/s and TFLOP/s that set the floor (default: an H100's, ${default})." placeholder:"R"`
	Overhead bool      `help:"Also measure a call's host time and allocations outside a graph, and its scratch memory."`
	Brief    bool      `help:"Repeat each measurement for only about 30 ms."`
	Skew     float64   `help:"Bias the experts' logits with this deviation; 1 is as uneven as trained routers are." placeholder:"F"`
	Shared   uint16    `help:"Give each --shape a shared expert of this width." placeholder:"WIDTH"`
	NoShared bool      `help:"Leave out the shared expert."`
	Versus   bool      `help:"Time the plain layer, and then each of --skew, --batch-invariant and --no-shared on its own."`
	benchOffloadFlags
	arithmeticFlags
	reportFlags
	deviceFlags

	shapes  []bench.Shape
	formats []experts.Type
	input   experts.Type
}

func (*benchCommand) Help() string {
	return `Data is random, and weights come from memory and not from the cache. On cuda the calls are replayed as one graph. A sample of each result is checked against the reference device, and a mismatch is a failure.

Examples:

  moe bench --shape ernie,ernie-vl --type bf16 --tokens 1,8,64
  moe bench --shape qwen3 --type q4_K,q8_0,mxfp4 --csv
  moe bench --shape ernie --tokens 64 --masked 1 --op mulmat
  moe bench --shape qwen3 --floor --versus --skew 1 --batch-invariant
  moe bench --shape qwen3 --type q4_K --gpu-memory 4GiB,50% --trace routes.csv
  moe bench --shape qwen3 --like plain,gemma4,nemotron-h,lora
  moe bench MODEL --layer 3`
}

func (cmd *benchCommand) Validate() (err error) {
	switch {
	case (cmd.Model == "") == (len(cmd.Shape) == 0):
		return errors.New("give either MODEL or --shape")
	case cmd.Model == "" && (cmd.Layer != nil || cmd.AllowUnused):
		return errors.New("--layer and --allow-unused are for MODEL, not for --shape")
	case cmd.Model != "" && len(cmd.Type) > 0:
		return errors.New("--type is for --shape: MODEL has its own")
	case cmd.Model != "" && cmd.Shared > 0:
		return errors.New("--shared is for --shape")
	case cmd.Model != "" && len(cmd.Like) > 0:
		return errors.New("--like is for --shape")
	case cmd.Model == "" && cmd.NoShared && cmd.Shared == 0:
		return errors.New("--no-shared needs MODEL or --shared: a shape has no shared expert")
	case cmd.Op != "layer" && (cmd.FP8Activations || cmd.Shared > 0 || cmd.variant() != bench.Variant{}):
		return errors.New("--fp8-activations, --batch-invariant, --skew, --shared and --no-shared are for --op layer")
	case cmd.Versus && cmd.variant() == bench.Variant{}:
		return errors.New("--versus needs --skew, --batch-invariant or --no-shared")
	case !(cmd.Skew >= 0 && cmd.Skew <= 10):
		return errors.New("--skew must be from 0 to 10")
	case len(cmd.Ceilings) != 2 || !(slices.Min(cmd.Ceilings) >= 1e-6 && slices.Max(cmd.Ceilings) <= 1e6):
		return errors.New("--ceilings takes TB/s and TFLOP/s, each from 1e-6 to 1e6, such as 3.23,793")
	case cmd.Overhead && cmd.CSV:
		return errors.New("--overhead is for the table or --json, not for --csv")
	case !(cmd.Masked >= 0 && cmd.Masked <= 1):
		return errors.New("--masked must be from 0 to 1")
	case len(cmd.Tokens) > 0 && slices.Min(cmd.Tokens) < 1:
		return errors.New("--tokens must be at least 1")
	}
	if err := cmd.validateOffload(); err != nil {
		return err
	}
	if cmd.Input != "" {
		if cmd.input, _ = experts.ParseType(cmd.Input); !slices.Contains([]experts.Type{experts.BF16, experts.F16, experts.F32}, cmd.input) {
			return fmt.Errorf("--input-type takes bf16, f16 or f32, not %q", cmd.Input)
		}
	}
	if cmd.shapes, err = bench.ParseShapes(cmd.Shape); err != nil {
		return err
	}
	return cmp.Or(cmd.applyDesigns(), cmd.parseTypes())
}

// applyDesigns replaces each shape by one for each design of --like.
func (cmd *benchCommand) applyDesigns() error {
	if len(cmd.Like) == 0 {
		return nil
	}
	var shapes []bench.Shape
	for _, plain := range cmd.shapes {
		for _, name := range cmd.Like {
			shape, err := plain.Like(name)
			if err != nil {
				return fmt.Errorf("--like: %w", err)
			}
			shapes = append(shapes, shape)
		}
	}
	cmd.shapes = shapes
	return nil
}

func (cmd *benchCommand) variant() bench.Variant {
	return bench.Variant{Skew: cmd.Skew, BatchInvariant: cmd.BatchInvariant, NoShared: cmd.NoShared}
}

// takes refuses a type that does not suit a shape or its shared expert.
func (cmd *benchCommand) takes(shape bench.Shape, format experts.Type) error {
	shape.Widths = append([]int{int(cmd.Shared)}, shape.Widths...)
	return shape.Takes(format)
}

// parseTypes holds the types that are named to every shape. Those of "all" run on the shapes that take them.
func (cmd *benchCommand) parseTypes() error {
	all := slices.DeleteFunc(experts.Types(), func(t experts.Type) bool { return t == experts.I32 })
	cmd.formats = nil
	if len(cmd.Type) == 0 {
		cmd.formats = []experts.Type{experts.BF16}
	}
	for _, name := range cmd.Type {
		if isAll(name) {
			cmd.formats = append(cmd.formats, all...)
			continue
		}
		format, err := experts.ParseType(name)
		if err != nil || format == experts.I32 {
			return fmt.Errorf("--type: %q is not a supported format for weights: those are %v", name, all)
		}
		for _, shape := range cmd.shapes {
			if err := cmd.takes(shape, format); err != nil {
				return fmt.Errorf("--type: %w", err)
			}
		}
		cmd.formats = append(cmd.formats, format)
	}
	return nil
}

func isAll(name string) bool { return strings.EqualFold(name, "all") }
