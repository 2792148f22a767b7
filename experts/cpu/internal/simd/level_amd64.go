package simd

import (
	"slices"

	"golang.org/x/sys/cpu"
)

func vectorLevels() (levels []*Level) {
	x := &cpu.X86
	for _, next := range []struct {
		present bool
		level   *Level
	}{
		{x.HasAVX2 && x.HasFMA, vectorLevel("avx2", avx2Floats, avx2Words)}, // all of these have F16C
		{x.HasAVX512F && x.HasAVX512BW && x.HasAVX512DQ && x.HasAVX512VL, vectorLevel("avx512", avx512Floats, avx2Words)},
		{x.HasAVX512VNNI, vectorLevel("avx512vnni", avx512Floats, avx512Words)},
		{x.HasAVX512BF16, vectorLevel("avx512bf16", avx512Floats, avx512Words, avx512Pairs)},
	} {
		if !next.present {
			break
		}
		levels = slices.Insert(levels, 0, next.level)
	}
	return levels
}
