package parallel_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/parallel"
	"github.com/moe/moe/parallel/internal/ranktest"
)

func TestEvenSplitsEachBankAndSharesOutTheRemainders(t *testing.T) {
	spec := ranktest.Spec(experts.F32, 8)
	for ranks, want := range map[int]parallel.Placement{
		1: {0, 0, 0, 0, 0, -1, -1, 0, 0, 0},
		2: {0, 0, 0, 1, 1, -1, -1, 0, 1, 1},
		4: {0, 0, 1, 2, 3, -1, -1, 1, 2, 3},
		9: {0, 1, 2, 3, 4, -1, -1, 5, 6, 7},
	} {
		assert.Equal(t, want, ranktest.Must(parallel.Even(spec, ranks)))
	}
	_, err := parallel.Even(spec, 0)
	assert.ErrorContains(t, err, "0 ranks")
}

func TestBalancedEvensOutWorkAndKeepsTheCounts(t *testing.T) {
	spec := ranktest.Spec(experts.F32, 8)
	// A small expert's slot is half the work, so the ranks get 50+10+0+20 and 40+0+30+10. Even gives 130 and 30.
	loads := []int{50, 40, 10, 0, 0, 999, 999, 60, 40, 20}
	assert.Equal(t, parallel.Placement{0, 1, 0, 0, 1, -1, -1, 1, 0, 1}, ranktest.Must(parallel.Balanced(spec, 2, loads)))
	assert.ElementsMatch(t, ranktest.Must(parallel.Even(spec, 9)), ranktest.Must(parallel.Balanced(spec, 9, loads)))

	_, err := parallel.Balanced(spec, 2, loads[1:])
	assert.ErrorContains(t, err, "loads for 9 ids")
	loads[3] = -4
	_, err = parallel.Balanced(spec, 2, loads)
	assert.ErrorContains(t, err, "-4")
}
