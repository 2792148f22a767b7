package cuda

import (
	"os"
	"regexp"
	"strconv"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/half"
	"github.com/moe/moe/kernels"
)

func TestStructsHaveTheKernelsSizes(t *testing.T) {
	source, err := os.ReadFile("../kernels/src/params.cuh")
	require.NoError(t, err)
	asserted := map[string]uintptr{}
	for _, match := range regexp.MustCompile(`static_assert\(sizeof\((\w+)\) == (\d+)\)`).FindAllStringSubmatch(string(source), -1) {
		size, err := strconv.Atoi(match[2])
		require.NoError(t, err)
		asserted[match[1]] = uintptr(size)
		require.LessOrEqual(t, uintptr(size), unsafe.Sizeof(queue{}.params), match[1])
	}
	require.Equal(t, asserted, map[string]uintptr{
		"View": unsafe.Sizeof(view{}), "Matrix": unsafe.Sizeof(matrix{}), "Status": unsafe.Sizeof(status{}),
		"Slots": unsafe.Sizeof(slots{}), "Product": unsafe.Sizeof(product{}), "Run": runBytes,
		"ListHeader": listHeaderBytes, "WorkList": unsafe.Sizeof(workList{}), "Pool": unsafe.Sizeof(pool{}),
		"Bank": unsafe.Sizeof(bank{}), "GroupedParams": unsafe.Sizeof(groupedParams{}),
		"PlanParams": unsafe.Sizeof(planParams{}), "CombineParams": unsafe.Sizeof(combineParams{}),
		"FewParams": unsafe.Sizeof(fewParams{}), "FewSumParams": unsafe.Sizeof(fewSumParams{}),
		"LogitsParams": unsafe.Sizeof(logitsParams{}), "SelectParams": unsafe.Sizeof(selectParams{}),
		"MaskParams": unsafe.Sizeof(maskParams{}), "CapacityParams": unsafe.Sizeof(capacityParams{}),
		"AdmitParams": unsafe.Sizeof(admitParams{}), "StageParams": unsafe.Sizeof(stageParams{}),
		"ActivateParams": unsafe.Sizeof(activateParams{}),
	})
}

func TestPathFollowsTypeSizeAndGPU(t *testing.T) {
	choose := defaultTuning.choose
	require.Same(t, fewTokensPath, choose(kernels.Hopper, experts.BF16, 1, 8))
	require.Same(t, fewTokensPath, choose(kernels.Portable, experts.F16, 1, 8))
	require.Same(t, hopperPath, choose(kernels.Hopper, experts.BF16, 64, 2))
	require.Same(t, hopperPath, choose(kernels.Hopper, experts.BF16, 1, fewSlots+1))
	require.Same(t, portablePath, choose(kernels.Portable, experts.BF16, 64, 2))
	require.Same(t, plainPath, choose(kernels.Hopper, 0, 1, 8))
}

func TestRouterWeightsLoseNoBits(t *testing.T) {
	for count, weights := range map[int][]float32{1: {1, -0.375, 0}, 2: {1, 1 + 0x1p-10, -3}, 3: {0.1, -1.0 / 3, 1234.567}} {
		terms := splitTerms(append([]float32(nil), weights...), len(weights))
		require.Len(t, terms, count)
		sums, term := make([]float64, len(weights)), make([]float32, len(weights))
		for _, data := range terms {
			half.DecodeBF16(term, data)
			for i, v := range term {
				sums[i] += float64(v)
			}
		}
		for i, w := range weights {
			require.Equal(t, float64(w), sums[i])
		}
	}
}
