package simd

import (
	"slices"

	"github.com/klauspost/cpuid/v2"
)

func vectorLevels() (levels []*Level) {
	for _, next := range []struct {
		level *Level
		needs []cpuid.FeatureID // beyond those of the levels before it
	}{
		{vectorLevel("avx2", avx2Floats, avx2Blocks), []cpuid.FeatureID{cpuid.AVX2, cpuid.FMA3, cpuid.F16C}},
		{vectorLevel("avx512", avx512Floats, avx2Blocks), []cpuid.FeatureID{cpuid.AVX512F, cpuid.AVX512BW, cpuid.AVX512DQ, cpuid.AVX512VL}},
		{vectorLevel("avx512vnni", avx512Floats, avx512Blocks), []cpuid.FeatureID{cpuid.AVX512VNNI}},
		{vectorLevel("avx512bf16", avx512Floats, avx512Blocks, avx512Pairs), []cpuid.FeatureID{cpuid.AVX512BF16}},
	} {
		if !cpuid.CPU.Supports(next.needs...) {
			return levels
		}
		next.level.streams = cpuid.CPU.IsVendor(cpuid.AMD)
		levels = slices.Insert(levels, 0, next.level)
	}
	if cpuid.CPU.IsVendor(cpuid.Intel) { // its VDPBF16PS is slower than the two multiply-adds that it replaces
		levels[0], levels[1] = levels[1], levels[0]
	}
	if cpuid.CPU.Supports(cpuid.AMXTILE, cpuid.AMXBF16) && systemHasAMX() {
		amx := vectorLevel("amx", avx512Floats, avx512Blocks)
		amx.unit = &matrixUnit{multiplyAMX, transposeAMX, requestAMX}
		levels = slices.Insert(levels, 0, amx)
	}
	return levels
}
