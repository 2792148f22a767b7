package cuda

import "fmt"

// kernel is an entry point of an embedded module.
type kernel struct {
	module      string // empty if each weight format has its own
	name        string
	threads     int // of a block, unless a launch has fewer
	sharedBytes int // the most dynamic shared memory that it takes
	index       int // in declared
}

const maxKernels = 64

// declared lists every kernel.
var declared []*kernel

func declare(k kernel) *kernel {
	k.index, declared = len(declared), append(declared, &k)
	return &k
}

// moduleFor returns the module that has the kernel for a format of weights.
func (k *kernel) moduleFor(weights format) string {
	if k.module == "" {
		return weights.module()
	}
	return k.module
}

var (
	selectExperts    = declare(kernel{module: "select", name: "select_experts", threads: selectThreads, sharedBytes: selectBytes})
	maskIDs          = declare(kernel{module: "masks", name: "mask_ids", threads: maskThreads})
	maskCapacity     = declare(kernel{module: "masks", name: "mask_capacity", threads: capacityThreads})
	zeroSkipped      = declare(kernel{module: "masks", name: "zero_skipped", threads: maskThreads})
	countSlots       = declare(kernel{module: "sort", name: "count_slots", threads: sortThreads, sharedBytes: 33 << 10})
	sortSlots        = declare(kernel{module: "sort", name: "sort_slots", threads: sortThreads, sharedBytes: 65 << 10})
	stageRows        = declare(kernel{module: "rows", name: "stage_rows", threads: stageThreads})
	stageE4M3        = declare(kernel{name: "stage_e4m3", threads: stageThreads})
	activateRows     = declare(kernel{module: "rows", name: "activate_rows", threads: rowThreads})
	combineRows      = declare(kernel{module: "rows", name: "combine_rows", threads: rowThreads})
	combineAnyRows   = declare(kernel{module: "rows", name: "combine_any_rows", threads: rowThreads})
	gatherRows       = declare(kernel{module: "rows", name: "gather_rows", threads: rowThreads})
	normalizeRows    = declare(kernel{module: "rows", name: "normalize_rows", threads: normThreads})
	permuteRows      = declare(kernel{module: "rows", name: "permute_rows", threads: rowThreads})
	reduceThin       = declare(kernel{module: "adapters", name: "reduce_thin", threads: thinThreads})
	reduceTiles      = declare(kernel{module: "adapters", name: "reduce_tiles", threads: reduceThreads, sharedBytes: reduceBytes})
	reorderRows      = declare(kernel{module: "adapters", name: "reorder_rows", threads: rowThreads, sharedBytes: 48 << 10})
	projectTiles     = declare(kernel{module: "latent", name: "project_tiles", threads: projectThreads, sharedBytes: projectBytes})
	plainProduct     = declare(kernel{module: "plain", name: "plain", threads: plainThreads})
	packMatrix       = declare(kernel{name: "pack_matrix", threads: packThreads})
	fewProduct       = declare(kernel{name: "few_product", threads: fewThreads, sharedBytes: fewBytes})
	fewProductHopper = declare(kernel{name: "few_product", threads: fewThreads, sharedBytes: fewProductHopperBytes})
	fewSum           = declare(kernel{name: "few_sum", threads: fewThreads, sharedBytes: fewBytes})
	oneLaunch        = declare(kernel{module: "one_launch", name: "one_launch", threads: oneLaunchThreads, sharedBytes: oneLaunchFixedBytes + oneLaunchRingBytes})
	oneLaunchAny     = declare(kernel{module: "one_launch_any", name: "one_launch_any", threads: oneLaunchThreads, sharedBytes: oneLaunch.sharedBytes})
	groupedHopper    = declare(kernel{name: "grouped", threads: hopperThreads, sharedBytes: hopperBytes})
	groupedPairs     = declare(kernel{name: "grouped_pairs", threads: hopperThreads, sharedBytes: hopperBytes})
	groupedFP8       = declare(kernel{name: "grouped_fp8", threads: hopperThreads, sharedBytes: hopperBytes})
	groupedNarrow    = declare(kernel{name: "grouped_narrow", threads: narrowThreads, sharedBytes: hopperBytes})
	groupedPortable  = declare(kernel{name: "grouped", threads: portableThreads, sharedBytes: portableBytes})
)

// projectThin takes no dynamic shared memory. Declaring some makes a multiprocessor set all that it has aside as shared
// memory, and only then can the experts' kernel start beside this one.
var projectThin = declare(kernel{module: "latent", name: "project_thin", threads: thinThreads, sharedBytes: oneLaunch.sharedBytes})

// logitsTile is a kernel for the router's product.
type logitsTile struct {
	kernel       *kernel
	rows, tokens int
	direct       bool // it takes only BF16 rows that it can read 16 bytes at a time
	interleaved  bool // it reads routing.interleaved, and not routing.weights
	splits       bool // it takes only F16 and F32 rows that it can read 16 bytes at a time
}

func declareLogits(name string, rows, tokens int, direct bool) logitsTile {
	k := kernel{module: "logits", name: name, threads: logitsThreads}
	if direct && rows >= 64 { // these read through a ring
		k.sharedBytes = logitsRingBytes
	}
	return logitsTile{declare(k), rows, tokens, direct, true, false}
}

// logitsTiles is in order of preference. All of them add in one order, and so give the same bits.
var logitsTiles = []logitsTile{
	declareLogits("logits_16x8", 16, 8, true),
	declareLogits("logits_32x16", 32, 16, true),
	declareLogits("logits_32x32", 32, 32, true),
	declareLogits("logits_64x32", 64, 32, true),
	declareLogits("logits_64x128", 64, 128, true),
	declareLogits("logits_128x128", 128, 128, true),
	declareLogits("logits_any_16x8", 16, 8, false),
	declareLogits("logits_any_64x32", 64, 32, false),
}

func declareHopperLogits(rows, tokens, stages int) logitsTile {
	k := kernel{module: "logits_hopper", name: fmt.Sprintf("logits_%dx%dx%d", rows, tokens, stages), threads: logitsThreads, sharedBytes: stages * 128 / rows * (rows + tokens) * 128}
	return logitsTile{declare(k), rows, tokens, true, false, false}
}

func declareSplittingLogits(rows, tokens, stages int) logitsTile {
	k := kernel{module: "logits_hopper", name: fmt.Sprintf("logits_split_%dx%dx%d", rows, tokens, stages), threads: logitsThreads, sharedBytes: stages * 128 / rows * (rows + 3*tokens) * 128}
	return logitsTile{kernel: declare(k), rows: rows, tokens: tokens, splits: true}
}

// hopperLogitsTiles is faster for many tokens, but gives other bits.
var hopperLogitsTiles = append([]logitsTile{
	declareHopperLogits(64, 32, 6),
	declareHopperLogits(64, 64, 6),
	declareHopperLogits(64, 128, 4),
	declareHopperLogits(128, 128, 6),
	declareHopperLogits(128, 160, 6),
	declareSplittingLogits(64, 32, 5),
	declareSplittingLogits(128, 32, 7),
}, logitsTiles[len(logitsTiles)-2:]...)
