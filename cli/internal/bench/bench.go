// Package bench times a layer, or MulMatID alone, on weights that come from memory and not from
// the cache, and checks a sample of what the timed calls wrote.
package bench

import (
	"context"
	"errors"
	"fmt"
	"math"

	"github.com/moe/moe/cuda/driver"
	"github.com/moe/moe/experts"
	"github.com/moe/moe/mask"
)

// Options is what every measurement of a run shares.
type Options struct {
	Device *experts.Device
	GPU    *GPU // nil but on CUDA
	// CacheBytes is the size of the device's last-level cache.
	CacheBytes int
	// Input is the type of the input and the output. Zero means that of float weights, and otherwise BF16.
	Input experts.Type
	// Masked is the share of ids, from the highest down, whose slots are skipped.
	Masked float64
	// MulMatID times the first bank's gate projection instead of the layer.
	MulMatID bool
	// FP8Activations sets that option of the layer, and judges it by the wider limit.
	FP8Activations bool
	// Variant is the one to start with.
	Variant Variant
	// Ceilings set the floor of each row. The zero value gives none.
	Ceilings Ceilings
	// Brief cuts the repeats of a measurement that would take long.
	Brief bool
	// Overhead adds that to each row.
	Overhead bool
}

var errLayerOption = errors.New("FP8 activations and variants are options of the layer, not of MulMatID")

// GPU is the driver behind a device, and the way from the device's streams and buffers to its handles.
type GPU struct {
	driver.GPU
	Handle  func(*experts.Stream) (driver.Stream, error)
	Address func(experts.Buffer) (driver.Pointer, error)
}

// operation is what is timed.
type operation interface {
	// load returns a call that runs on a new copy of the weights.
	load() (call, error)
	// draw returns the rotation's nth batch, with random input and the ids that it leads to.
	draw(ctx context.Context, n, tokens int, own *holdings) (*batch, error)
	// verify returns the error of the samples' outputs, or how they differ from the reference.
	verify(ctx context.Context, samples []sample) (float64, error)
}

type call func(context.Context, *batch) error

// batch is the buffers of one call, and on the host its token types and slots.
type batch struct {
	experts.Batch
	types, tokenIDs []int32
	ids             []int32
	weights         []float32
}

// cost is the weight bytes of one expert, and its arithmetic for one token.
type cost struct{ bytes, flops int }

// Bench holds one subject's weights on a device.
type Bench struct {
	Options
	subject Subject
	stream  *experts.Stream
	op      operation
	copies  []call
	inputs  [maxBatches]experts.Buffer
	table   mask.Table
	costs   []cost // by id
	shared  cost   // of what every token passes through: shared experts and latent projections
	own     holdings
	loaded  holdings // the layers of the variant, which may borrow from own
}

// New puts the subject's weights on the device.
func New(subject Subject, opts Options) (*Bench, error) { return withCopies(subject, opts, 1) }

func withCopies(subject Subject, opts Options, copies int) (*Bench, error) {
	if opts.MulMatID && (opts.FP8Activations || opts.Variant != Variant{}) {
		return nil, errLayerOption
	}
	subject.spec.FP8Activations = opts.FP8Activations
	stream, err := opts.Device.NewStream()
	if err != nil {
		return nil, err
	}
	b := &Bench{Options: opts, subject: subject, stream: stream}
	if err := b.prepare(copies); err != nil {
		return nil, errors.Join(err, b.Close())
	}
	return b, nil
}

func (b *Bench) prepare(copies int) error {
	prepare := b.prepareLayer
	if b.MulMatID {
		prepare = b.prepareProduct
	}
	if err := prepare(); err != nil {
		return err
	}
	return b.loadCopies(copies)
}

// Close releases the weights.
func (b *Bench) Close() error {
	return errors.Join(b.stream.Close(), b.freeWeights(&b.loaded, &b.own))
}

// maskHighest sets the table that skips the masked share of the ids.
func (b *Bench) maskHighest() (err error) {
	ids := len(b.costs)
	var banned []int
	for id := ids - int(math.Round(b.Masked*float64(ids))); id < ids; id++ {
		banned = append(banned, id)
	}
	b.table, err = mask.Ban(ids, banned...)
	return err
}

func (b *Bench) loadCopies(n int) error {
	needed := n
	if b.GPU == nil { // the host's budget already counts the copies that are there
		needed = max(n-len(b.copies), 0)
	}
	if err := b.fits(needed, b.copyBytes()); err != nil {
		return fmt.Errorf("%d× the weights of %s: %w", n, b.subject.Name, err)
	}
	for len(b.copies) < n {
		next, err := b.op.load()
		if err != nil {
			return err
		}
		b.copies = append(b.copies, next)
	}
	return nil
}

// Measure times calls of so many tokens. A result that differs from the reference is a row with a Mismatch.
func (b *Bench) Measure(ctx context.Context, tokens int) (row Row, err error) {
	var own holdings
	defer func() {
		_, pending := b.stream.Sync() // queued work may still use the buffers
		err = errors.Join(err, pending, own.release())
	}()
	row = b.row(tokens)
	batches, err := b.rotation(ctx, &row, &own)
	if err != nil {
		return row, err
	}
	if err := b.time(ctx, &row, batches); err != nil {
		return row, err
	}
	samples, err := b.sample(batches)
	if err != nil {
		return row, err
	}
	if b.Overhead {
		if row.Overhead, err = b.overhead(ctx, &row, batches); err != nil {
			return row, err
		}
	}
	b.verify(ctx, &row, samples)
	return row, ctx.Err()
}

// time fills in the row's times, rates and path.
func (b *Bench) time(ctx context.Context, row *Row, batches []*batch) (err error) {
	var own holdings
	defer func() { err = errors.Join(err, own.release()) }()
	each := func(do func(call, *batch) error) func() error {
		return func() error {
			for _, batch := range batches {
				for _, run := range b.copies[:row.Copies] {
					if err := errors.Join(ctx.Err(), do(run, batch)); err != nil {
						return err
					}
				}
			}
			return nil
		}
	}
	clock, err := b.clock(&own)
	if err != nil {
		return err
	}
	poison := func() error {
		for _, batch := range batches {
			if err := clock.fill(batch.Output, 0xff); err != nil { // NaN in every floating-point type
				return err
			}
		}
		return nil
	}
	if b.MulMatID {
		took, err := clock.median(each(func(_ call, in *batch) error { return clock.fill(in.Output, 0) }), poison)
		if err != nil {
			return err
		}
		row.ClearMicros = took / float64(row.Calls)
	}
	took, err := clock.median(each(func(run call, in *batch) error { return run(ctx, in) }), poison)
	if err != nil {
		return err
	}
	report, err := b.stream.Sync()
	row.Path, row.Micros = report.Path, took/float64(row.Calls)
	b.rate(row, batches)
	return err
}
