//go:build !race

package cpu_test

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/experts/cpu"
	"github.com/moe/moe/mask"
)

// The race detector makes sync.Pool drop what it holds.
func TestCallsAllocateNothingOnceWarm(t *testing.T) {
	spec := mixedSpec(experts.U4)
	r := newRig(t, cpu.Options{}, spec)
	r.batch.Table = must(experts.Wrap(must(mask.Ban(count, 1)), count))
	routers := must(r.Device().LoadRouters(spec.Routers...))
	multiply, _ := r.slotProducts(spec)
	replay := experts.Batch{Input: r.batch.Input, Output: r.batch.Output, ReplayIDs: r.batch.IDs, ReplayWeights: r.batch.Weights, Accumulate: true}
	var err error
	assert.Zero(t, testing.AllocsPerRun(5, func() {
		err = errors.Join(err, r.Forward(t.Context(), r.layer, r.batch), r.Forward(t.Context(), r.layer, replay), r.Route(routers, r.batch), multiply())
	}))
	require.NoError(t, err)
}
