package strided

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestPlanJoinsDenseRowsOnly(t *testing.T) {
	for rows, want := range map[Rows]Rows{
		{0, 8, 0, 0}:   {},
		{3, 0, 0, 0}:   {},
		{1, 8, 0, -1}:  {1, 8, 8, 8},
		{3, 8, 8, 8}:   {1, 24, 24, 24},
		{3, 8, 8, 12}:  {3, 8, 8, 12},
		{3, 8, 12, 12}: {3, 8, 12, 12},
	} {
		got, err := rows.Plan(32, 32)
		require.NoError(t, err)
		assert.Equal(t, want, got)
	}
}

func TestPlanRefusesRowsThatDoNotFit(t *testing.T) {
	for rows, want := range map[Rows]string{
		{-1, 8, 8, 8}:          "cannot copy -1 rows",
		{2, 8, 7, 8}:           "destination's pitch of 7",
		{1, 32, 0, 0}:          "source has 31 bytes",
		{3, 8, 8, 12}:          "source has 31 bytes",
		{3, 8, math.MaxInt, 8}: "destination has",
		{math.MaxInt, 8, 8, 8}: "destination has",
	} {
		_, err := rows.Plan(Device, 31)
		assert.ErrorContains(t, err, want)
	}
}
