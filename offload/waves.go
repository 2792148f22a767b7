package offload

import (
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/paging"
)

const (
	// wavesInFlight lets one wave be computed while the next is uploaded.
	wavesInFlight = 2
	// waveExperts is the most experts that one wave uploads. Each wave costs a pass over the output,
	// and nothing hides the computing of the last.
	waveExperts = 8
)

// wave is experts that the device computes together. Their frames are held until it is done.
type wave struct {
	experts []*expert
	done    paging.Fence
}

// inWaves computes the present experts first, and then uploads the absent ones. The absent ones come in rising demand,
// so those that will not stay in the cache reuse a few frames, and those that will stay come last.
func (c *pagedCall) inWaves() {
	c.awaitUploads()
	if c.tally(); c.Err != nil {
		return
	}
	var host errgroup.Group
	var hostOutput experts.Buffer
	absent := c.misses
	if slices.ContainsFunc(absent, onCPU) {
		var part experts.Batch
		if part, hostOutput = c.hostPart(onCPU); c.Err == nil {
			host.Go(func() error { return c.computeOnCPU(part) })
		}
		if c.store != nil { // which serves the CPU or the uploads, but not both at once
			c.Do(host.Wait)
		}
		absent = slices.DeleteFunc(slices.Clone(absent), onCPU)
	}
	if len(absent) == 0 {
		c.compute((*expert).present)
	} else {
		c.read(absent, c.tokens)
		c.stream(absent)
		c.endReading(&c.Call)
	}
	err := host.Wait()
	if c.Do(func() error { return err }); !hostOutput.IsZero() {
		c.add(c.sum, hostOutput, true)
	}
}

// stream queues the waves. They add up in Output only if that neither rounds their sum nor overwrites their Input.
func (c *pagedCall) stream(absent []*expert) {
	if !c.widened && (c.sum.Type() != experts.F32 || start(c.sum) == start(c.batch.Input)) {
		c.widen()
	}
	if c.tokens > batchTokens {
		choose(absent, c.members)
	}
	f := flight{pagedCall: c, oldest: c.turn}
	// Where the layer's own experts fill the cache, a short first wave frees the frames that the uploads need.
	present, class := c.hits, absent[0].class
	if short := min(len(absent), 2*waveExperts) - len(class.idle); short > 0 && short < len(present) {
		f.launch(present[:short])
		present = present[short:]
	}
	f.launch(present)
	for len(absent) > 0 && c.Err == nil {
		for c.Err == nil && (c.turn-f.oldest == wavesInFlight || len(absent[0].class.idle) == 0) {
			f.retire()
		}
		n, most := 0, min(len(absent), waveExperts, max(absent[0].class.size/2, 1))
		for ; n < most && len(absent[n].class.idle) > 0; n++ {
			c.admit(absent[n])
		}
		c.upload()
		c.awaitUploads()
		f.launch(absent[:n])
		absent = absent[n:]
	}
}

// flight is the waves of a call that may still be running: the turns from oldest on.
type flight struct {
	*pagedCall
	oldest int
}

func (f *flight) launch(list []*expert) {
	w := &f.waves[f.turn%wavesInFlight]
	w.experts = list
	f.computeOnly(list)
	f.queue(w.done.Set)
}

// retire waits for the oldest wave, and lets go of its frames.
func (f *flight) retire() {
	w := &f.waves[f.oldest%wavesInFlight]
	if f.queue(func(experts.Queue) error { return w.done.Wait() }); f.Err != nil {
		return
	}
	for _, e := range w.experts {
		e.release()
	}
	f.oldest++
}
