package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/klauspost/cpuid/v2"

	"github.com/moe/moe/cli/internal/bench"
	"github.com/moe/moe/experts"
)

// leastHostCache stands in for the last-level cache of a CPU that reports less, or none.
const leastHostCache = 16 << 20

func hostCacheBytes() int { return max(cpuid.CPU.Cache.L3, leastHostCache) }

func (cmd *benchCommand) Run(ctx context.Context, c console) (err error) {
	var subjects []func() (bench.Subject, error) // drawn one at a time
	for _, shape := range cmd.shapes {
		for _, format := range cmd.formats {
			if err := cmd.takes(shape, format); err != nil {
				c.note("moe: passing over %v, as %v", format, err)
				continue
			}
			subjects = append(subjects, func() (bench.Subject, error) { return cmd.random(shape, format) })
		}
	}
	if cmd.Model != "" {
		model, loadErr := cmd.load(cmd.Model)
		if loadErr != nil {
			return loadErr
		}
		defer closing(&err, model)
		if cmd.NoShared && model.spec.Shared == nil && model.spec.WeightedShared == nil {
			return fmt.Errorf("--no-shared: layer %d has no shared expert", model.index)
		}
		subjects = append(subjects, func() (bench.Subject, error) { return bench.Layer(model.Family(), model.spec) })
	}
	device, err := cmd.open(c)
	if err != nil {
		return err
	}
	defer closing(&err, device)
	r := &benchReport{
		Device: device.String(), Op: cmd.Op, Masked: cmd.Masked, FP8Activations: cmd.FP8Activations, Rows: []bench.Row{},
		Ceilings: bench.Ceilings{TBPerS: cmd.Ceilings[0], TFLOPPerS: cmd.Ceilings[1]}, floor: cmd.Floor, versus: cmd.Versus, designs: len(cmd.Like) > 0,
	}
	for _, next := range subjects {
		subject, err := next()
		if err != nil {
			return err
		}
		err = cmd.measure(ctx, c, device, subject, r)
		if errors.Is(err, errors.ErrUnsupported) && slices.ContainsFunc(cmd.Type, isAll) {
			c.note("moe: passing over a type, as %v", err)
		} else if err != nil {
			return err
		}
	}
	if cmd.JSON {
		err = printJSON(c.out, r)
	}
	return errors.Join(err, r.mismatch())
}

func (cmd *benchCommand) random(shape bench.Shape, format experts.Type) (bench.Subject, error) {
	subject, err := bench.Random(shape, format)
	if err == nil && cmd.Shared > 0 {
		err = subject.AddShared(int(cmd.Shared))
	}
	return subject, err
}

// measure times one subject in every variant and at every token count.
func (cmd *benchCommand) measure(ctx context.Context, c console, device *device, subject bench.Subject, r *benchReport) (err error) {
	cache, counts := cmp.Or(device.cacheBytes, hostCacheBytes()), []int32{1, 8, 64}
	if device.gpu != nil {
		counts = append(counts, 512, 4096, 16384)
	}
	if len(cmd.Tokens) > 0 {
		counts = cmd.Tokens
	}
	variants := []bench.Variant{cmd.variant()}
	if cmd.Versus {
		variants = append([]bench.Variant{{}}, cmd.variant().Parts()...)
	}
	options := bench.Options{
		Device: device.Device, GPU: device.gpu, CacheBytes: cmp.Or(int(cmd.CacheKiB)<<10, cache),
		Input: cmd.input, Masked: cmd.Masked, MulMatID: cmd.Op == "mulmat", FP8Activations: cmd.FP8Activations,
		Variant: variants[0], Ceilings: r.Ceilings, Brief: cmd.Brief, Overhead: cmd.Overhead,
	}
	if len(cmd.GPUMemory) > 0 {
		return cmd.measureOffloaded(ctx, c, subject, options, counts, r)
	}
	loaded := device.loading(c, subject.UploadBytes())
	b, err := bench.New(subject, options)
	loaded()
	if err != nil {
		return err
	}
	defer closing(&err, b)
	for _, variant := range variants {
		if err := b.Vary(variant); err != nil {
			return err
		}
		if err := cmd.rows(ctx, c, b, counts, r); err != nil {
			return err
		}
	}
	return nil
}

// rows prints each measurement as it comes.
func (cmd *benchCommand) rows(ctx context.Context, c console, b *bench.Bench, counts []int32, r *benchReport) error {
	for _, tokens := range counts {
		row, err := b.Measure(ctx, int(tokens))
		if err != nil {
			return fmt.Errorf("%s at %d tokens: %w", row.Shape, tokens, err)
		}
		if row.RotatedBytes > 0 && row.RotatedBytes < 3*b.CacheBytes {
			c.note("moe: %s is too small to outgrow the cache at %d tokens, even in %d copies", row.Shape, tokens, row.Copies)
		}
		if err := cmd.add(c, r, row); err != nil {
			return err
		}
	}
	return nil
}

func (cmd *benchCommand) add(c console, r *benchReport, row bench.Row) (err error) {
	r.Rows = append(r.Rows, row)
	switch {
	case cmd.CSV:
		_, err = fmt.Fprint(c.out, r.csvLines(row))
	case !cmd.JSON:
		_, err = fmt.Fprint(c.out, r.tableLines(row))
	}
	return err
}
