package offload

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"gonum.org/v1/gonum/blas/gonum"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/budget"
	"github.com/moe/moe/internal/compose"
	"github.com/moe/moe/internal/disk"
	"github.com/moe/moe/internal/sequence"
	"github.com/moe/moe/mask"
)

// roundBytes bounds the results of slots that wait to be added up, unless one expert has more. It is a variable for tests.
var roundBytes = 32 << 20

// waveSlots bounds the slots of the experts that are computed together, unless one has more. Their frames come back only afterwards.
const waveSlots = 1024

// streamedExperts is a plan without routers that a host device computes, with the experts of its banks coming from the store.
// It takes batches whose ids are checked and masked, one at a time among all the forms of a cache.
//
// Each chosen expert is read at most once and computed for all its slots, in whatever order they arrive. A token's terms are
// nevertheless added in the order of their ids, so its bits depend neither on what was in memory nor on the rest of the batch.
type streamedExperts struct {
	*Cache
	plan    experts.Plan
	members []*disk.Expert // by id; nil for an expert that is not streamed
	rest    compose.Form   // the groups that are not streamed; nil if there are none
	load    func(*experts.Device, experts.Plan) (compose.Form, error)
}

func (c *Cache) loadStreamed(dev *experts.Device, plan experts.Plan, members []*disk.Expert) (_ compose.Form, err error) {
	f := &streamedExperts{Cache: c, plan: plan, members: members, load: compose.Operations}
	var streamed, rest []experts.Group
	for _, g := range plan.Groups {
		if g.Always || members[g.IDs.Lo] == nil {
			rest = append(rest, g)
		} else {
			streamed = append(streamed, g)
		}
	}
	if dev.Fuses(plan.Subset(streamed...)) { // otherwise some waves might be fused and others not, which rounds differently
		f.load = compose.Load
	}
	if rest != nil {
		f.rest, err = compose.Load(dev, plan.Subset(rest...))
	}
	return f, err
}

func (f *streamedExperts) Close() error {
	if f.rest == nil {
		return nil
	}
	return f.rest.Close()
}

// streamScratch is the memory that the streamed calls of a cache use, one call at a time.
type streamScratch struct {
	total, terms, inputs, waveWeights  []float32
	sorted, counts, waveSlots, waveIDs []int32
}

// chosen is an expert with its slots, which count through the batch.
type chosen struct {
	id    int32
	slots []int32
	terms []float32 // a row for each slot, once it is computed
}

// streamedCall is one call of a streamedExperts.
type streamedCall struct {
	sequence.Call
	*streamedExperts
	ctx     context.Context
	batch   experts.Batch
	weights []float32 // of the batch's slots
	reading *disk.Reading
}

// Forward implements [compose.Form].
func (f *streamedExperts) Forward(ctx context.Context, s *experts.Stream, batch experts.Batch) error {
	c := &streamedCall{Call: sequence.Call{Stream: s}, streamedExperts: f, ctx: ctx, batch: batch}
	tokens, hidden := batch.Input.Dim(0), f.plan.Hidden
	if tokens == 0 {
		return nil
	}
	rounds := c.divide(c.sortSlots())
	var uses []disk.Use
	for _, round := range rounds {
		for _, e := range round {
			uses = append(uses, disk.Use{Expert: f.members[e.id], Slots: len(e.slots)})
		}
	}
	c.reading = f.store.Begin(uses, tokens)

	total := wrap(c, resize(c, &f.scratch.total, tokens*hidden), tokens, hidden)
	if f.rest == nil {
		clear(f.scratch.total)
	} else {
		part := batch
		part.Output, part.Accumulate = total, false
		c.Do(func() error { return f.rest.Forward(ctx, s, part) })
	}
	for _, round := range rounds {
		c.computeRound(round)
	}
	c.Err = cmp.Or(c.Err, c.reading.End())
	rows := c.Single(total)
	c.Do(func() error { return s.Combine(batch.Output, experts.Sum{Rows: rows, Accumulate: batch.Accumulate}) })
	return c.Err
}

// sortSlots returns the streamed experts that the batch has chosen, in the order of their ids.
func (c *streamedCall) sortSlots() (list []chosen) {
	ids, idsErr := c.batch.ReplayIDs.Int32s()
	weights, weightsErr := c.batch.ReplayWeights.Float32s()
	c.weights, c.Err = weights, errors.Join(idsErr, weightsErr)
	sorted, counts := resize(c, &c.scratch.sorted, len(ids)), resize(c, &c.scratch.counts, len(c.members))
	if c.Err != nil {
		return nil
	}
	clear(counts)
	for _, id := range ids {
		if id != mask.Skip && c.members[id] != nil {
			counts[id]++
		}
	}
	places := counts // each count is replaced by its expert's place in the list
	for id, n := range counts {
		if n > 0 {
			places[id] = int32(len(list))
			list, sorted = append(list, chosen{id: int32(id), slots: sorted[:0:n]}), sorted[n:]
		}
	}
	for slot, id := range ids {
		if id != mask.Skip && c.members[id] != nil {
			e := &list[places[id]]
			e.slots = append(e.slots, int32(slot))
		}
	}
	return list
}

// divide cuts the list into rounds, whose terms are added up together.
func (c *streamedCall) divide(list []chosen) (rounds [][]chosen) {
	for len(list) > 0 {
		n := countWithin(list, roundBytes/experts.F32.Bytes(c.plan.Hidden))
		var present, absent []chosen
		for _, e := range list[:n] {
			if c.members[e.id].InMemory() {
				present = append(present, e)
			} else {
				absent = append(absent, e)
			}
		}
		if c.backend == nil { // otherwise hits are those of the GPU
			c.stats.Hits, c.stats.Misses = c.stats.Hits+slotsOf(present), c.stats.Misses+slotsOf(absent)
		}
		rounds, list = append(rounds, interleave(present, absent)), list[n:]
	}
	return rounds
}

// interleave returns the order in which experts are computed. A few that are in memory lead, while the first reads are under way,
// and make room for those. The others are spread among the absent ones, since the disk would stop during a long run of them.
func interleave(present, absent []chosen) (order []chosen) {
	lead := min(len(present), disk.LeastAhead)
	order, present = append(order, present[:lead]...), present[lead:]
	placed := 0
	for i, e := range absent {
		due := len(present) * (i + 1) / len(absent)
		order, placed = append(append(order, present[placed:due]...), e), due
	}
	return append(order, present[placed:]...)
}

// countWithin returns how many of the first experts have no more than so many slots together, but at least 1.
func countWithin(list []chosen, slots int) int {
	for i, e := range list {
		if slots -= len(e.slots); slots < 0 {
			return max(i, 1)
		}
	}
	return len(list)
}

func slotsOf(list []chosen) (slots int) {
	for _, e := range list {
		slots += len(e.slots)
	}
	return slots
}

// computeRound computes the experts in waves, each of those that have arrived, and adds their terms to the total.
func (c *streamedCall) computeRound(round []chosen) {
	hidden := c.plan.Hidden
	terms := resize(c, &c.scratch.terms, slotsOf(round)*hidden)
	for left := round; len(left) > 0 && c.Err == nil; {
		var weights []experts.Expert
		if weights, c.Err = c.reading.Take(c.ctx, countWithin(left, waveSlots)); c.Err != nil {
			return
		}
		wave := left[:len(weights)]
		c.computeWave(wave, weights, terms[:slotsOf(wave)*hidden])
		for i := range wave {
			n := len(wave[i].slots) * hidden
			wave[i].terms, terms = terms[:n], terms[n:]
		}
		left = left[len(wave):]
	}
	slices.SortFunc(round, func(a, b chosen) int { return cmp.Compare(a.id, b.id) })
	c.Do(func() error { return c.spread(c.batch.Input.Dim(0), func(lo, hi int) { c.addTerms(round, lo, hi) }) })
}

// addTerms adds the terms of the tokens from lo up to hi to their totals, in the order of the list.
func (c *streamedCall) addTerms(list []chosen, lo, hi int) {
	hidden := c.plan.Hidden
	for _, e := range list {
		first, _ := slices.BinarySearch(e.slots, int32(lo*c.batch.ReplayIDs.Dim(1)))
		for i := first; i < len(e.slots) && c.tokenOf(e.slots[i]) < hi; i++ {
			gonum.Implementation{}.Saxpy(hidden, 1, e.terms[i*hidden:], 1, c.scratch.total[c.tokenOf(e.slots[i])*hidden:], 1)
		}
	}
}

// spreader is an [experts.Queue] that lends its threads, as those of the CPU do.
type spreader interface {
	Spread(items int, work func(thread, item int))
}

// spread calls work for ranges that cover so many rows, on the device's threads if it lends them.
func (c *streamedCall) spread(rows int, work func(lo, hi int)) error {
	const step = 8
	return c.Stream.Do(func(q experts.Queue) error {
		if threads, ok := q.(spreader); ok {
			threads.Spread((rows+step-1)/step, func(_, item int) { work(item*step, min((item+1)*step, rows)) })
		} else {
			work(0, rows)
		}
		return nil
	})
}

func (c *streamedCall) tokenOf(slot int32) int { return int(slot) / c.batch.ReplayIDs.Dim(1) }

// computeWave runs a layer of just these experts, to which each slot is a token of its own.
func (c *streamedCall) computeWave(wave []chosen, weights []experts.Expert, terms []float32) {
	input, hidden, rows := c.batch.Input, c.plan.Hidden, slotsOf(wave)
	rowBytes, stride := input.Type().Bytes(hidden), input.Type().Bytes(input.Stride(0))
	slots, ids, factors := resize(c, &c.scratch.waveSlots, rows)[:0], resize(c, &c.scratch.waveIDs, rows)[:0], resize(c, &c.scratch.waveWeights, rows)[:0]
	for i, e := range wave {
		for _, slot := range e.slots {
			slots, ids, factors = append(slots, slot), append(ids, int32(i)), append(factors, c.weights[slot])
		}
	}
	memory, _ := wrap(c, resize(c, &c.scratch.inputs, rows*hidden), rows, hidden).Memory()
	gathered := c.Buffer(func() (experts.Buffer, error) { return experts.NewBuffer(memory, input.Type(), rows, hidden) })
	c.Do(func() error {
		to, err := gathered.Bytes()
		if err != nil {
			return err
		}
		return input.Read(func(from []byte) error {
			return c.spread(rows, func(lo, hi int) {
				for row := lo; row < hi; row++ {
					copy(to[row*rowBytes:], from[c.tokenOf(slots[row])*stride:][:rowBytes])
				}
			})
		})
	})
	batch := experts.Batch{Input: gathered, Output: wrap(c, terms, rows, hidden), ReplayIDs: wrap(c, ids, rows, 1), ReplayWeights: wrap(c, factors, rows, 1)}
	c.Do(func() error {
		form, err := c.load(c.Stream.Device(), c.wavePlan(wave, weights))
		if err != nil {
			return err
		}
		return errors.Join(form.Forward(c.ctx, c.Stream, batch), form.Close())
	})
}

// wavePlan returns the plan in which the experts of a wave have the ids from 0 on.
func (c *streamedCall) wavePlan(wave []chosen, weights []experts.Expert) experts.Plan {
	var groups []experts.Group
	var bank mask.Range // the ids, in the whole layer, of the bank that the last group is a part of
	var norm *experts.Norm
	hidden := c.plan.Hidden
	for i, e := range wave {
		if bank.ID(e.id) == mask.Skip {
			g := c.plan.Groups[slices.IndexFunc(c.plan.Groups, func(g experts.Group) bool { return g.IDs.ID(e.id) != mask.Skip })]
			if bank, norm, g.IDs.Lo = g.IDs, nil, int32(i); g.Norm != nil && len(g.Norm.Weights) > hidden { // it has a row for each expert
				norm, g.Norm = g.Norm, new(*g.Norm)
				g.Norm.Weights = nil
			}
			groups = append(groups, g)
		}
		g := &groups[len(groups)-1]
		if g.IDs.Hi, g.Experts = int32(i+1), weights[g.IDs.Lo:i+1]; norm != nil {
			g.Norm.Weights = append(g.Norm.Weights, norm.Weights[int(bank.ID(e.id))*hidden:][:hidden]...)
		}
	}
	plan := c.plan.Subset(groups...)
	plan.IDs = len(wave)
	return plan
}

// resize gives a slice of the scratch memory a length, and undefined values. After a failure it returns nil.
func resize[T float32 | int32](c *streamedCall, values *[]T, n int) []T {
	if c.Err == nil && cap(*values) < n {
		*values = nil
		*values, c.Err = budget.Make[T](grown(4*n) / 4)
	}
	if c.Err != nil {
		return nil
	}
	*values = (*values)[:n]
	return *values
}

func wrap[T float32 | int32](c *streamedCall, values []T, rows, cols int) experts.Buffer {
	return c.Buffer(func() (experts.Buffer, error) { return experts.Wrap(values, rows, cols) })
}
