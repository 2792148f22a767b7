package bench

import (
	"errors"
	"slices"
	"time"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/budget"
)

// fits refuses a product of factors that is more bytes than the device has.
func (b *Bench) fits(factors ...int) error {
	if b.GPU == nil {
		return budget.Host(factors...)
	}
	_, total, err := b.GPU.MemoryInfo()
	if err != nil {
		return err
	}
	return budget.Within(uint64(total), "the GPU", factors...)
}

// wipeRate is the bytes a second at which NVIDIA's driver is taken to clear freed memory. It leaves room for slow cards: an H100 clears about 400 GB.
const wipeRate = 50e9

// freeWeights releases what is held, and gives the GPU's driver the time to clear that memory. The driver does that in the
// background, where it takes bandwidth from the next measurement, and has no call that waits for it.
func (b *Bench) freeWeights(held ...*holdings) (err error) {
	before := b.unused()
	for _, h := range held {
		err = errors.Join(err, h.release())
	}
	time.Sleep(time.Duration(float64(b.unused()-before) / wipeRate * float64(time.Second)))
	return err
}

// unused returns the GPU's free bytes, or 0 if they are unknown.
func (b *Bench) unused() int {
	if b.GPU == nil {
		return 0
	}
	free, _, _ := b.GPU.MemoryInfo()
	return free
}

// stage returns a buffer that the device reaches, with the contents of a host buffer.
func (b *Bench) stage(host experts.Buffer, own *holdings) (experts.Buffer, error) {
	if b.Device.Reaches(host) {
		return host, nil
	}
	return own.buffer(b.stream.Upload(host))
}

// stageInts is stage for int32 values; nil gives the zero buffer.
func (b *Bench) stageInts(values []int32, own *holdings, shape ...int) (experts.Buffer, error) {
	if values == nil {
		return experts.Buffer{}, nil
	}
	host, err := experts.Wrap(values, shape...)
	if err != nil {
		return experts.Buffer{}, err
	}
	return b.stage(host, own)
}

// copier gives matrices memory of their own. It uploads each pool once, and copies on the device from there.
type copier struct {
	*Bench
	staged  map[uintptr]experts.Buffer // by the address of the host's pool
	passing holdings
}

func (b *Bench) copier() *copier { return &copier{Bench: b, staged: map[uintptr]experts.Buffer{}} }

// wait returns once the copies are made.
func (c *copier) wait() error {
	_, err := c.stream.Sync()
	return err
}

// finish frees the staged pools, once what was cut from them is loaded.
func (c *copier) finish() error { return errors.Join(c.wait(), c.passing.release()) }

// source returns the place to copy a matrix from.
func (c *copier) source(matrix experts.Buffer) (source experts.Buffer, err error) {
	block, offset := matrix.Memory()
	i := slices.IndexFunc(c.subject.pools, func(pool experts.Buffer) bool {
		other, _ := pool.Memory()
		return other.Address() == block.Address()
	})
	if i < 0 {
		return matrix, nil
	}
	pool, ok := c.staged[block.Address()]
	if !ok {
		if pool, err = c.stage(c.subject.pools[i], &c.passing); err != nil {
			return source, err
		}
		c.staged[block.Address()] = pool
	}
	t := matrix.Type()
	return window(pool, offset/t.Bytes(t.Block())*t.Block(), matrix.Dim(0), matrix.Dim(1))
}

// separate makes sure that the matrices, once loaded, have memory of their own with the same values.
func (c *copier) separate(matrices []*experts.Matrix) (err error) {
	first := matrices[0].Weights
	// Loading copies a checkpoint's weights. Those with an adapter stay on the host too, where loading merges the two.
	if (c.subject.pools == nil || matrices[0].LowRank != nil) && !c.Device.Reaches(first) {
		return nil
	}
	for _, m := range matrices {
		if m.Weights, err = c.source(m.Weights); err != nil {
			return err
		}
	}
	if !c.Device.Reaches(first) && (first.Type().Quantized() || c.GPU == nil) {
		return nil // loading repacks them, scales and all: of the GPUs only CUDA borrows any
	}
	return errors.Join(
		c.stack(matrices, func(m *experts.Matrix) *experts.Buffer { return &m.Weights }),
		c.stack(matrices, func(m *experts.Matrix) *experts.Buffer { return &m.Scales }),
		c.stack(matrices, func(m *experts.Matrix) *experts.Buffer { return &m.Offsets }))
}

// stack moves one buffer of each matrix, if they have it, into a new dense one, [E, rows, cols].
func (c *copier) stack(matrices []*experts.Matrix, field func(*experts.Matrix) *experts.Buffer) error {
	first := *field(matrices[0])
	if first.IsZero() {
		return nil
	}
	dense, err := c.own.buffer(c.Device.Alloc(first.Type(), len(matrices), first.Dim(0), first.Dim(1)))
	if err != nil {
		return err
	}
	for e, m := range matrices {
		place, err := dense.Index(0, e)
		if err != nil {
			return err
		}
		if err := c.stream.Copy(place, *field(m)); err != nil {
			return err
		}
		*field(m) = place
	}
	return nil
}

// experts returns a copy of a run of experts that shares no weights with it.
func (c *copier) experts(run []experts.Expert) ([]experts.Expert, error) {
	run = slices.Clone(run)
	for _, projection := range projections(run) {
		if err := errors.Join(c.separate(projection), c.separateUpdates(projection)); err != nil {
			return nil, err
		}
	}
	return run, nil
}

// separateUpdates is separate for the low-rank updates of a projection. Loading them on a GPU copies them.
func (c *copier) separateUpdates(matrices []*experts.Matrix) error {
	if matrices[0].LowRank == nil || !c.Device.OnHost() {
		return nil
	}
	for _, m := range matrices {
		m.LowRank = new(*m.LowRank)
	}
	return errors.Join(
		c.stack(matrices, func(m *experts.Matrix) *experts.Buffer { return &m.LowRank.A }),
		c.stack(matrices, func(m *experts.Matrix) *experts.Buffer { return &m.LowRank.B }))
}

// spec returns a copy of the subject's layer that shares no matrix with it.
func (c *copier) spec() (spec experts.Spec, err error) {
	spec = c.subject.spec
	separate := func(run []experts.Expert) []experts.Expert {
		copied, runErr := c.experts(run)
		if err = errors.Join(err, runErr); runErr != nil {
			return run
		}
		return copied
	}
	spec.Banks = slices.Clone(spec.Banks)
	for i := range spec.Banks {
		spec.Banks[i].Experts = separate(spec.Banks[i].Experts)
	}
	if spec.Shared != nil {
		spec.Shared = &separate([]experts.Expert{*spec.Shared})[0]
	}
	if w := spec.WeightedShared; w != nil {
		spec.WeightedShared = &experts.WeightedShared{Experts: separate(w.Experts), RouterWeights: w.RouterWeights}
	}
	if spec.Latent != nil {
		spec.Latent = new(*spec.Latent)
		err = errors.Join(err, c.separate([]*experts.Matrix{&spec.Latent.In}), c.separate([]*experts.Matrix{&spec.Latent.Out}))
	}
	return spec, err
}
