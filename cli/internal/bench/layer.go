package bench

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/moe/moe"
	"github.com/moe/moe/cli/internal/describe"
	"github.com/moe/moe/cli/internal/dump"
	"github.com/moe/moe/cli/internal/parity"
	"github.com/moe/moe/experts"
	"github.com/moe/moe/experts/reference"
	"github.com/moe/moe/internal/accuracy"
	"github.com/moe/moe/internal/synthetic"
	"github.com/moe/moe/mask"
)

// layerOperation is the whole layer, from the router to the weighted sum.
type layerOperation struct {
	*Bench
	deviceTable experts.Buffer
	source      *copier
	separated   []experts.Spec // the copies of the subject, which outlast a variant

	spec   experts.Spec     // the variant of the subject
	plan   experts.Plan     // of spec
	oracle *parity.Replayer // on the reference device, over the subject's own memory
}

func (b *Bench) prepareLayer() (err error) {
	plan := &b.subject.plan
	b.costs = make([]cost, plan.IDs)
	for _, g := range plan.Routed() {
		for i, e := range g.Experts {
			b.costs[int(g.IDs.Lo)+i] = costOf(e.Gate, e.Up, e.Down)
		}
	}
	b.costs = b.costs[:plan.IDs-plan.FixedSlots]
	if err := b.maskHighest(); err != nil {
		return err
	}
	l := &layerOperation{Bench: b, source: b.copier()}
	b.op = l
	b.own = append(b.own, l.source.passing.release)
	if b.Masked > 0 {
		if l.deviceTable, err = b.stageInts(b.table, &b.own, len(b.table)); err != nil {
			return err
		}
	}
	return l.begin()
}

// begin takes up the variant, of which no copy is loaded yet.
func (l *layerOperation) begin() (err error) {
	l.spec = l.Variant.apply(l.subject.spec)
	if l.plan, err = l.spec.Lower(); err != nil {
		return err
	}
	l.shared = costOfEveryToken(l.plan)
	device := reference.Open()
	l.loaded.keep(device)
	l.oracle, err = parity.NewReplayer(device, l.plan)
	return err
}

// costOfEveryToken returns the cost of the shared experts and of the projections around the routed ones.
func costOfEveryToken(plan experts.Plan) cost {
	var matrices []experts.Matrix
	for _, g := range plan.Groups {
		if g.Always || int(g.IDs.Lo) >= plan.IDs-plan.FixedSlots {
			for _, e := range g.Experts {
				matrices = append(matrices, e.Gate, e.Up, e.Down)
			}
		}
	}
	for _, step := range slices.Concat(plan.Before, plan.After) {
		matrices = append(matrices, step.Projection)
	}
	return costOf(matrices...)
}

// costOf passes over the zero matrix, which an ungated expert and a norm have.
func costOf(matrices ...experts.Matrix) (c cost) {
	for _, m := range matrices {
		if m.Weights.IsZero() {
			continue
		}
		c.bytes += describe.MatrixBytes(m)
		if c.flops += 2 * m.Weights.Len(); m.LowRank != nil {
			c.flops += 2 * (m.LowRank.A.Len() + m.LowRank.B.Len())
		}
	}
	return c
}

// activationType is the type of the input and the output. The reference device's limits leave no room for 16 bits.
func (b *Bench) activationType() experts.Type {
	switch t := b.subject.weightType(); {
	case b.Device.Kind() == "reference":
		return experts.F32
	case b.Input != 0:
		return b.Input
	case t == experts.F32 || t == experts.F16:
		return t
	}
	return experts.BF16
}

func (l *layerOperation) load() (call, error) {
	if len(l.separated) == len(l.copies) {
		spec, err := l.source.spec()
		if err := errors.Join(err, l.source.wait()); err != nil {
			return nil, err
		}
		l.separated = append(l.separated, spec)
	}
	loaded, err := moe.New(l.Device, l.Variant.apply(l.separated[len(l.copies)]))
	if err != nil {
		return nil, err
	}
	l.loaded.keep(loaded)
	return func(ctx context.Context, in *batch) error { return loaded.Forward(ctx, l.stream, in.Batch) }, nil
}

func (l *layerOperation) draw(ctx context.Context, n, tokens int, own *holdings) (in *batch, err error) {
	spec, format := &l.subject.spec, l.activationType()
	in = &batch{Batch: experts.Batch{Table: l.deviceTable}, types: synthetic.Types(tokens, len(spec.Routers))}
	in.tokenIDs = synthetic.TokenIDs(uint64(n), tokens, dump.Vocabulary(spec.Routers))
	var errs [5]error
	in.Input, errs[0] = l.input(n, tokens, own)
	in.Types, errs[1] = l.stageInts(in.types, own, tokens)
	in.Output, errs[2] = own.buffer(l.Device.Alloc(format, tokens, spec.Hidden))
	in.TokenIDs, errs[3] = l.stageInts(in.tokenIDs, own, tokens)
	if spec.RouterInput {
		in.RouterInput, errs[4] = l.input(maxBatches-1-n, tokens, own)
	}
	if err := errors.Join(errs[:]...); err != nil {
		return nil, err
	}
	return in, l.probe(ctx, in, own)
}

// probe runs a batch once to learn its slots. The timed calls do not ask for them.
func (l *layerOperation) probe(ctx context.Context, in *batch, own *holdings) error {
	asking := *in
	tokens, slots := in.Input.Dim(0), l.subject.spec.Routers[0].TopK
	var idsErr, weightsErr error
	asking.IDs, idsErr = own.buffer(l.Device.Alloc(experts.I32, tokens, slots))
	asking.Weights, weightsErr = own.buffer(l.Device.Alloc(experts.F32, tokens, slots))
	if err := errors.Join(idsErr, weightsErr); err != nil {
		return err
	}
	if err := l.copies[0](ctx, &asking); err != nil {
		return err
	}
	if _, err := l.stream.Sync(); err != nil {
		return err
	}
	in.ids, idsErr = download(l.stream, asking.IDs, experts.Buffer.Int32s)
	in.weights, weightsErr = download(l.stream, asking.Weights, experts.Buffer.Float32s)
	if err := errors.Join(idsErr, weightsErr); err != nil {
		return err
	}
	return mask.Check(in.ids, slots, mask.Range{Hi: int32(len(l.costs))})
}

func (l *layerOperation) verify(ctx context.Context, samples []sample) (float64, error) {
	return judge(samples, l.spec.Hidden, accuracy.OutputLimit(l.Device.Kind(), l.spec), func(s sample) ([]float32, error) {
		want, err := l.slots(s)
		if err != nil {
			return nil, err
		}
		return l.oracle.Output(ctx, s.x, []parity.Slots{want})
	})
}

// slots returns those that a sample should have, or how its own differ.
func (l *layerOperation) slots(s sample) (parity.Slots, error) {
	got := parity.Slots{IDs: s.ids, Weights: s.weights}
	if s.replayed {
		return got, nil
	}
	token, err := parity.NewToken(l.plan, s.routed)
	if err != nil {
		return got, err
	}
	want, verdict, err := token.Settle(s.ids, l.table, parity.Tie)
	switch {
	case err != nil:
	case verdict == parity.Fault:
		err = errors.New(token.Difference(s.ids, want))
	case want.WeightsOff(got) > parity.WeightTolerance:
		err = fmt.Errorf("ids %v have the weights %v, but ids %v should have %v", s.ids, s.weights, want.IDs, want.Weights)
	}
	return want, err
}
