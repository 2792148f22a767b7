package mask

import (
	"math"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestFormulaStepByStep(t *testing.T) {
	const n = 2
	x := []int32{2, 0, 1, 3}
	step := func(want []int32, f func(i int) int32) []int32 {
		t.Helper()
		got := make([]int32, len(x))
		for i := range got {
			got[i] = f(i)
		}
		require.Equal(t, want, got)
		return got
	}
	clamped := step([]int32{1, 0, 1, 1}, func(i int) int32 { return clamp(x[i], -1, n-1) })
	excess := step([]int32{1, -1, 0, 2}, func(i int) int32 { return x[i] - (n - 1) })
	over := step([]int32{1, 0, 0, 1}, func(i int) int32 { return clamp(excess[i], 0, 1) })
	drop := step([]int32{2, 0, 0, 2}, func(i int) int32 { return n * over[i] })
	masked := step([]int32{-1, 0, 1, -1}, func(i int) int32 { return clamped[i] - drop[i] })

	step(masked, func(i int) int32 { return Below(x[i], n) })
	step([]int32{0, -1, -1, 1}, func(i int) int32 { return Complement(x[i], n) })
}

// plain is a range mask written with an if, in integers that cannot overflow.
func plain(id int32, lo, hi int64) int32 {
	if int64(id) >= lo && int64(id) < hi {
		return int32(int64(id) - lo)
	}
	return Skip
}

func requirePlain(t *testing.T, id, lo, hi int32) {
	t.Helper()
	got := [...]int32{Below(id, hi), Complement(id, lo), Range{lo, hi}.ID(id)}
	want := [...]int32{plain(id, 0, int64(hi)), plain(id, int64(lo), math.MaxInt64), plain(id, int64(lo), int64(hi))}
	if got != want {
		require.Equal(t, want, got, "Below, Complement and Range of id %d in [%d, %d)", id, lo, hi)
	}
}

func TestFormulaEqualsAnIfOnSmallRanges(t *testing.T) {
	for hi := range int32(40) {
		for lo := range hi + 1 {
			for id := int32(-45); id <= 45; id++ {
				requirePlain(t, id, lo, hi)
			}
		}
	}
}

func TestFormulaEqualsAnIfUpToTheExtremes(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	near := func(anchors ...int32) int32 {
		anchors = append(anchors, 0, math.MinInt32, math.MaxInt32, int32(random.Uint32()))
		return anchors[random.IntN(len(anchors))] + random.Int32N(5) - 2
	}
	for range 200_000 {
		a, b := near()&math.MaxInt32, near()&math.MaxInt32
		requirePlain(t, near(a, b), min(a, b), max(a, b))
	}
}

func TestNegativeBoundCountsAsZero(t *testing.T) {
	for _, n := range []int32{-1, math.MinInt32} {
		assert.EqualValues(t, Skip, Below(3, n))
		assert.EqualValues(t, 3, Complement(3, n))
	}
}

func TestPartitionCoversEachSlotOnce(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	for range 200 {
		sizes, total := make([]int, 1+random.IntN(6)), 0
		for i := range sizes {
			sizes[i] = random.IntN(9)
			total += sizes[i]
		}
		ranges, err := Partition(sizes...)
		require.NoError(t, err)
		for id := int32(-1); int(id) <= total; id++ {
			var owners []int32
			for i, r := range ranges {
				require.Equal(t, sizes[i], r.Len())
				if local := r.ID(id); local != Skip {
					owners = append(owners, r.Lo+local)
				}
			}
			if id == Skip || int(id) == total {
				require.Empty(t, owners)
			} else {
				require.Equal(t, []int32{id}, owners)
			}
		}
	}
}

func TestPartitionRefusesBadSizes(t *testing.T) {
	_, err := Partition(2, -1)
	require.ErrorContains(t, err, "part 1 has -1 ids")
	_, err = Partition(math.MaxInt32, 1)
	require.ErrorContains(t, err, "must fit an int32")
}

type applier interface{ Apply(dst, ids []int32) error }

func TestApply(t *testing.T) {
	for name, c := range map[string]struct {
		mask applier
		want []int32
	}{
		"range":       {Range{1, 3}, []int32{1, -1, -1, 1, -1, 1}},
		"empty range": {Range{2, 2}, []int32{-1, -1, -1, -1, -1, -1}},
		"table":       {Table{Skip, 0, 7}, []int32{7, -1, -1, 7, -1, 7}},
		"tokens":      {Tokens{1, 0, -5}, []int32{2, 0, -1, -1, 3, 2}},
		"capacity":    {Capacity(2), []int32{2, 0, -1, 2, 3, -1}},
		"no capacity": {Capacity(0), []int32{2, 0, -1, 2, 3, 2}},
	} {
		t.Run(name, func(t *testing.T) {
			ids, dst := []int32{2, 0, -1, 2, 3, 2}, make([]int32, 6)
			require.NoError(t, c.mask.Apply(dst, ids))
			assert.Equal(t, c.want, dst)
			require.NoError(t, c.mask.Apply(ids, ids))
			assert.Equal(t, c.want, ids, "in place")
			require.NoError(t, c.mask.Apply(nil, nil))
			require.ErrorContains(t, c.mask.Apply(dst[:5], ids), "dst holds 5 ids, want 6")
		})
	}
}

func TestBadMasksWriteNothing(t *testing.T) {
	for want, m := range map[string]applier{
		"[-1, 2) needs": Range{-1, 2}, "[3, 2) needs": Range{3, 2}, "capacity -1": Capacity(-1),
		"among 2 tokens": Tokens{0, 0}, "among 0 tokens": Tokens{},
	} {
		dst := []int32{9, 9, 9}
		require.ErrorContains(t, m.Apply(dst, []int32{0, 1, 2}), want)
		assert.Equal(t, []int32{9, 9, 9}, dst)
	}
}

func TestBan(t *testing.T) {
	table, err := Ban(4, 1, 3, 1)
	require.NoError(t, err)
	assert.Equal(t, Table{0, Skip, 2, Skip}, table)
	for _, id := range []int{-1, 4} {
		_, err = Ban(4, id)
		require.ErrorContains(t, err, "is not in [0, 4)")
	}
	_, err = Ban(-1)
	require.ErrorContains(t, err, "cannot have -1 ids")
}

func TestCheckNamesTokenSlotAndID(t *testing.T) {
	valid := Range{2, 4}
	require.NoError(t, Check([]int32{2, -1, 3, 3}, 2, valid))
	require.NoError(t, Check(nil, 0, valid))
	for _, id := range []int32{1, 4, -2, math.MaxInt32, math.MinInt32} {
		assert.Equal(t, &IDError{Token: 1, Slot: 2, ID: id, Valid: valid}, Check([]int32{2, 2, 2, 3, -1, id}, 3, valid))
	}
	require.EqualError(t, Check([]int32{7}, 1, valid), "token 0, slot 0: expert id 7 is neither -1 nor in [2, 4)")
	for _, slots := range []int{-1, 0, 2} {
		require.ErrorContains(t, Check([]int32{2, 2, 2}, slots, valid), "not whole tokens")
	}
}

func TestATableCannotMakeAnIDBelowSkip(t *testing.T) {
	dst := []int32{5, 5}
	require.ErrorContains(t, Table{0, -7}.Apply(dst, []int32{0, 1}), "table entry 1 is -7")
	assert.Equal(t, []int32{5, 5}, dst)
}
