package kernels

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestTheRelativeFormLosesNothing(t *testing.T) {
	random, text := rand.New(rand.NewPCG(1, 2)), []byte("%r007 %r0 %% %5 $ %tid.x \x00\xff")
	for range 20000 {
		kind := []string{"%r", ", %rd", "\n$L__BB3_"}[random.IntN(3)]
		text = fmt.Append(text, kind, random.IntN(3*recentNames))
	}
	require.Equal(t, text, fromRelative(ToRelative(text)))
}

func TestTheSameCodeHasOneRelativeFormWhereverItStands(t *testing.T) {
	form := func(first int) string {
		text := fmt.Appendf(nil, "ld %%r%d; add %%r%d, %%r%d, 4;", first, first+1, first)
		_, rest, _ := strings.Cut(string(ToRelative(text)), ";")
		return rest
	}
	require.Equal(t, " add %r4, %r3, 4;", form(7))
	require.Equal(t, form(7), form(1900))
}
