// Package bench times a layer, or MulMatID alone, on weights that come from memory and not from
// the cache, and checks a sample of what the timed calls wrote.
package bench

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"

	"github.com/moe/moe/cuda/driver"
	"github.com/moe/moe/experts"
	"github.com/moe/moe/mask"
)

const (
	// coldFactor is how many caches' worth of weights the calls rotate through. Routing is random,
	// so about one read in coldFactor can still find its expert cached.
	coldFactor = 6
	maxBatches = 256
	maxCopies  = 1024
	// sampled is the number of tokens that are checked in each measurement.
	sampled = 4
)

// Options is what every measurement of a run shares.
type Options struct {
	Device *experts.Device
	GPU    *GPU // nil but on CUDA
	// CacheBytes is the size of the device's last-level cache.
	CacheBytes int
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

// Ceilings is the most that a device reads and computes.
type Ceilings struct {
	TBPerS    float64 `json:"tb_per_s"`
	TFLOPPerS float64 `json:"tflop_per_s"`
}

var errLayerOption = errors.New("FP8 activations and variants are options of the layer, not of MulMatID")

// GPU is the driver behind a device, and the way from the device's streams and buffers to its handles.
type GPU struct {
	driver.GPU
	Handle  func(*experts.Stream) (driver.Stream, error)
	Address func(experts.Buffer) (driver.Pointer, error)
}

// Row is one measurement. Times and amounts are for one call.
type Row struct {
	Shape        string  `json:"shape"`
	Variant      string  `json:"variant,omitempty"`
	Type         string  `json:"type"`
	Tokens       int     `json:"tokens"`
	Micros       float64 `json:"microseconds"`
	ClearMicros  float64 `json:"clear_microseconds,omitempty"` // of only clearing the output of MulMatID
	FloorMicros  float64 `json:"floor_microseconds"`           // of the bytes or the FLOPs at the ceilings, whichever is longer
	GBPerS       float64 `json:"gb_per_s"`
	TFLOPPerS    float64 `json:"tflop_per_s"`
	TouchedBytes float64 `json:"touched_bytes"`
	FLOPs        float64 `json:"flops"`
	// Calls were timed together, and read RotatedBytes of distinct weights from so many Copies.
	Calls        int     `json:"calls"`
	Copies       int     `json:"copies"`
	RotatedBytes int     `json:"rotated_bytes"`
	Path         string  `json:"path"`
	Error        float64 `json:"error"`
	// Mismatch, unless empty, says how the sampled tokens differ from the reference.
	Mismatch  string     `json:"mismatch,omitempty"`
	Overhead  *Overhead  `json:"overhead,omitempty"`
	Placement *Placement `json:"placement,omitempty"`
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
	types   []int32
	ids     []int32
	weights []float32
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
	shared  cost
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
	return errors.Join(b.stream.Close(), b.loaded.release(), b.own.release())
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
	if err := b.fits(n, b.copyBytes()); err != nil {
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

func (b *Bench) row(tokens int) Row {
	return Row{Shape: b.subject.Name, Variant: b.Variant.name(), Type: b.subject.weightType().String(), Tokens: tokens}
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

// verify fills in the row's error or mismatch.
func (b *Bench) verify(ctx context.Context, row *Row, samples []sample) {
	relative, mismatch := b.op.verify(ctx, samples)
	if !math.IsNaN(relative) && !math.IsInf(relative, 0) {
		row.Error = relative
	}
	if mismatch != nil {
		row.Mismatch = mismatch.Error()
	}
}

// rotation draws batches, and then loads copies of the weights, until the calls outgrow the cache.
func (b *Bench) rotation(ctx context.Context, row *Row, own *holdings) ([]*batch, error) {
	least, most := 1, 1
	switch {
	case row.Tokens <= 8:
		least, most = 16, maxBatches
	case row.Tokens <= 512:
		least, most = 4, 16
	}
	need, reachable := coldFactor*b.CacheBytes, b.work(b.table).bytes
	if err := b.fits(most, row.Tokens, b.tokenBytes()); err != nil {
		return nil, fmt.Errorf("%d tokens: %w", row.Tokens, err)
	}
	var batches []*batch
	var ids []int32
	for len(batches) < least || len(batches) < most && b.work(ids).bytes < min(need, reachable*3/4) {
		next, err := b.op.draw(ctx, len(batches), row.Tokens, own)
		if err != nil {
			return nil, err
		}
		batches, ids = append(batches, next), append(ids, next.ids...)
	}
	touched := b.work(ids).bytes
	row.Copies = 1
	if touched > 0 {
		row.Copies = min(max((need+touched-1)/touched, 1), maxCopies)
	}
	row.Calls, row.RotatedBytes = row.Copies*len(batches), row.Copies*touched
	return batches, b.loadCopies(row.Copies)
}

// work returns the bytes of the distinct experts among ids, the shared one included, and the arithmetic
// of the routed ones.
func (b *Bench) work(ids []int32) cost {
	total := cost{bytes: b.shared.bytes}
	seen := make([]bool, len(b.costs))
	for _, id := range ids {
		if id == mask.Skip {
			continue
		}
		total.flops += b.costs[id].flops
		if !seen[id] {
			seen[id] = true
			total.bytes += b.costs[id].bytes
		}
	}
	return total
}

func (b *Bench) copyBytes() int {
	total := b.shared.bytes
	for _, c := range b.costs {
		total += c.bytes
	}
	return total
}

// tokenBytes bounds the memory of one token's input and output.
func (b *Bench) tokenBytes() int {
	spec := &b.subject.spec
	if b.MulMatID {
		return 4 * (2*spec.Hidden + spec.Routers[0].TopK*spec.Banks[0].Experts[0].Gate.Weights.Dim(0))
	}
	return 4 * 3 * spec.Hidden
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

// rate fills in the work of a row's calls, and how fast that went.
func (b *Bench) rate(row *Row, batches []*batch) {
	row.TouchedBytes, row.FLOPs = 0, 0
	for _, batch := range batches {
		work := b.work(batch.ids)
		row.TouchedBytes += float64(work.bytes) / float64(len(batches))
		row.FLOPs += float64(work.flops+row.Tokens*b.shared.flops) / float64(len(batches))
	}
	if row.Micros > 0 {
		row.GBPerS, row.TFLOPPerS = row.TouchedBytes/row.Micros/1e3, row.FLOPs/row.Micros/1e6
	}
	if b.Ceilings != (Ceilings{}) {
		row.FloorMicros = max(row.TouchedBytes/b.Ceilings.TBPerS, row.FLOPs/b.Ceilings.TFLOPPerS) / 1e6
	}
}

// holdings is what must be released, last first.
type holdings []func() error

func (h *holdings) keep(c io.Closer) { *h = append(*h, c.Close) }

// buffer passes on a new buffer and holds it.
func (h *holdings) buffer(b experts.Buffer, err error) (experts.Buffer, error) {
	*h = append(*h, b.Free)
	return b, err
}

func (h *holdings) release() (err error) {
	for _, free := range slices.Backward(*h) {
		err = errors.Join(err, free())
	}
	*h = nil
	return err
}
