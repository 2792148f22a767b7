package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/klauspost/cpuid/v2"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/bench"
)

// leastHostCache stands in for the last-level cache of a CPU that reports less, or none.
const leastHostCache = 16 << 20

type benchCommand struct {
	Model string `arg:"" help:"A checkpoint whose own layer to time, instead of --shape." optional:""`
	layerFlags
	Shape    []string `help:"${shapes}; all, for the first seven; or HIDDENxWIDTHxEXPERTSxTOPK." placeholder:"S"`
	Type     []string `help:"The weight types of --shape, such as bf16 (the default), q4_K or mxfp4; or all." placeholder:"W"`
	Tokens   []int32  `help:"Token counts (default: 1,8,64, and on cuda 512,4096,16384 too)." placeholder:"T"`
	Masked   float64  `help:"The share of experts, from the highest id down, whose slots are masked to -1." placeholder:"F"`
	Op       string   `default:"layer" enum:"layer,mulmat" help:"What to time: the layer, or mulmat for MulMatID on the gate projection."`
	CacheKiB uint32   `help:"The last-level cache that the weights must outgrow (default: the device's)." name:"cache-kib" placeholder:"N"`
	CSV      bool     `help:"Print rows of moe,shape,type,tokens,microseconds." xor:"form"`
	arithmeticFlags
	reportFlags
	deviceFlags

	shapes  []bench.Shape
	formats []experts.Type
}

func (*benchCommand) Help() string {
	return `Data is random, and weights come from memory and not from the cache. On cuda the calls are replayed as one graph. A sample of each result is checked against the reference device, and a mismatch is a failure.

Examples:

  moe bench --shape ernie,ernie-vl --type bf16 --tokens 1,8,64
  moe bench --shape qwen3 --type q4_K,q8_0,mxfp4 --csv
  moe bench --shape ernie --tokens 64 --masked 1 --op mulmat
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
	case cmd.FP8Activations && cmd.Op != "layer":
		return errors.New("--fp8-activations is for --op layer")
	case !(cmd.Masked >= 0 && cmd.Masked <= 1):
		return errors.New("--masked must be from 0 to 1")
	case len(cmd.Tokens) > 0 && slices.Min(cmd.Tokens) < 1:
		return errors.New("--tokens must be at least 1")
	}
	if cmd.shapes, err = bench.ParseShapes(cmd.Shape); err != nil {
		return err
	}
	return cmd.parseTypes()
}

// parseTypes holds the types that are named to every shape. Those of "all" run on the shapes that take them.
func (cmd *benchCommand) parseTypes() error {
	all := slices.DeleteFunc(experts.Types(), func(t experts.Type) bool { return t == experts.I32 })
	cmd.formats = nil
	if len(cmd.Type) == 0 {
		cmd.formats = []experts.Type{experts.BF16}
	}
	for _, name := range cmd.Type {
		if strings.EqualFold(name, "all") {
			cmd.formats = append(cmd.formats, all...)
			continue
		}
		format, err := experts.ParseType(name)
		if err != nil || format == experts.I32 {
			return fmt.Errorf("--type: %q is not a supported format for weights: those are %v", name, all)
		}
		for _, shape := range cmd.shapes {
			if err := shape.Takes(format); err != nil {
				return fmt.Errorf("--type: %w", err)
			}
		}
		cmd.formats = append(cmd.formats, format)
	}
	return nil
}

func (cmd *benchCommand) Run(ctx context.Context, c console) (err error) {
	var subjects []func() (bench.Subject, error) // drawn one at a time
	for _, shape := range cmd.shapes {
		for _, format := range cmd.formats {
			if err := shape.Takes(format); err != nil {
				c.note("moe: passing over %v, as %v", format, err)
				continue
			}
			subjects = append(subjects, func() (bench.Subject, error) { return bench.Random(shape, format) })
		}
	}
	if cmd.Model != "" {
		model, loadErr := cmd.load(cmd.Model)
		if loadErr != nil {
			return loadErr
		}
		defer closing(&err, model)
		subjects = append(subjects, func() (bench.Subject, error) { return bench.Layer(model.Family(), model.spec) })
	}
	device, err := cmd.open(c)
	if err != nil {
		return err
	}
	defer closing(&err, device)
	r := &benchReport{Device: device.String(), Op: cmd.Op, Masked: cmd.Masked, FP8Activations: cmd.FP8Activations, Rows: []bench.Row{}}
	for _, next := range subjects {
		subject, err := next()
		if err != nil {
			return err
		}
		if err := cmd.measure(ctx, c, device, subject, r); err != nil {
			return err
		}
	}
	if cmd.JSON {
		err = printJSON(c.out, r)
	}
	return errors.Join(err, r.mismatch())
}

// measure times one subject at every token count, and prints each row as it comes.
func (cmd *benchCommand) measure(ctx context.Context, c console, device *device, subject bench.Subject, r *benchReport) (err error) {
	cache, counts := max(cpuid.CPU.Cache.L3, leastHostCache), []int32{1, 8, 64}
	if device.gpu != nil {
		cache, counts = device.gpu.Properties().L2Bytes, append(counts, 512, 4096, 16384)
	}
	if len(cmd.Tokens) > 0 {
		counts = cmd.Tokens
	}
	loaded := device.loading(c, subject.UploadBytes())
	b, err := bench.New(subject, bench.Options{
		Device: device.Device, GPU: device.gpu, CacheBytes: cmp.Or(int(cmd.CacheKiB)<<10, cache),
		Masked: cmd.Masked, MulMatID: cmd.Op == "mulmat", FP8Activations: cmd.FP8Activations, BatchInvariant: cmd.BatchInvariant,
	})
	loaded()
	if err != nil {
		return err
	}
	defer closing(&err, b)
	for _, tokens := range counts {
		row, err := b.Measure(ctx, int(tokens))
		if err != nil {
			return fmt.Errorf("%s at %d tokens: %w", subject.Name, tokens, err)
		}
		r.Rows = append(r.Rows, row)
		if row.RotatedBytes > 0 && row.RotatedBytes < 3*b.CacheBytes {
			c.note("moe: %s is too small to outgrow the cache at %d tokens, even in %d copies", subject.Name, tokens, row.Copies)
		}
		switch {
		case cmd.CSV:
			_, err = fmt.Fprint(c.out, r.csvLines(row))
		case !cmd.JSON:
			_, err = fmt.Fprint(c.out, r.tableLines(row))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

type benchReport struct {
	Device         string      `json:"device"`
	Op             string      `json:"op"`
	Masked         float64     `json:"masked"`
	FP8Activations bool        `json:"fp8_activations"`
	Rows           []bench.Row `json:"rows"`
}

// csvLines leaves out the time of a wrong result.
func (r *benchReport) csvLines(row bench.Row) string {
	const line = "%s,%s,%s,%d,%.1f\n"
	switch {
	case row.Mismatch != "":
		return ""
	case r.Op == "layer":
		return fmt.Sprintf(line, "moe", row.Shape, row.Type, row.Tokens, row.Micros)
	}
	shape := row.Shape + "/" + r.Op
	return fmt.Sprintf(line+line, "moe", shape, row.Type, row.Tokens, row.Micros, "clear", shape, row.Type, row.Tokens, row.ClearMicros)
}

// tableLines returns the latest row, after the heading if it is the first.
func (r *benchReport) tableLines(row bench.Row) string {
	var text strings.Builder
	line := func(shape, format, tokens any, micros, clearing, bandwidth, rate, path, off string) {
		if r.Op == "mulmat" {
			micros = fmt.Sprintf("%11s %9s", micros, clearing)
		}
		fmt.Fprintf(&text, "%-16v %-7v %6v %11s %8s %8s  %-21s %s\n", shape, format, tokens, micros, bandwidth, rate, path, off)
	}
	if len(r.Rows) == 1 {
		fmt.Fprintf(&text, "%s on %s, %s of the experts masked\n", r.Op, r.Device, percent(r.Masked))
		line("shape", "type", "tokens", "µs", "clear µs", "GB/s", "TFLOP/s", "path", "error")
	}
	off := fmt.Sprintf("%.1e", row.Error)
	if row.Mismatch != "" {
		off = "MISMATCH: " + row.Mismatch
	}
	tenths := func(v float64) string { return fmt.Sprintf("%.1f", v) }
	line(row.Shape, row.Type, row.Tokens, tenths(row.Micros), tenths(row.ClearMicros), tenths(row.GBPerS), fmt.Sprintf("%.3f", row.TFLOPPerS), row.Path, off)
	return text.String()
}

func (r *benchReport) mismatch() error {
	wrong := slices.DeleteFunc(slices.Clone(r.Rows), func(row bench.Row) bool { return row.Mismatch == "" })
	if len(wrong) == 0 {
		return nil
	}
	return fmt.Errorf("%d of %d results differ from the reference; first %s in %s at %d tokens: %s",
		len(wrong), len(r.Rows), wrong[0].Shape, wrong[0].Type, wrong[0].Tokens, wrong[0].Mismatch)
}
