package cuda

// The constants that the host shares with the kernels. This file is their only definition: go generate
// ./internal/kernels writes kernels/src/abi/constants.cuh from it, in which fewSlots is kFewSlots. A kernel either
// takes its sizes from there, or asserts that it agrees.

// identityWork is the work of a slot whose expert returns its input.
const identityWork = -2

// The sizes of structs that only kernels read and write.
const (
	runBytes        = 32
	listHeaderBytes = 20
	boardBytes      = 256 + 4*oneLaunchTokens*oneLaunchIDs
)

// Routing.
const (
	logitsThreads    = 256
	logitsRingBytes  = 96 << 10 // of the tiles in logits.cu that have a ring
	logitsRowPadding = 128      // of the router's rows
	logitsStep       = 32       // columns, to which those rows are padded

	selectThreads   = 256
	selectBytes     = 99 << 10
	finalistWords   = 128 // at the start of a warp's tables
	mostInRegisters = 512 // experts of a pool

	maskThreads     = 256
	capacityThreads = 1024
	sortThreads     = 1024
)

// Kernels that pass once over rows.
const (
	stageThreads = 128
	rowThreads   = 256
	normThreads  = 1024 // at most
	normValues   = 16   // that each of them keeps in registers
)

// Packed weights come in tiles of so many rows, and steps of so many columns.
const (
	packedTileRows = 16
	stepCols       = 64
	packThreads    = 256

	// The bytes of a packed scale, for the types that have theirs beside the codes.
	plainScaleBytes  = 2
	affineScaleBytes = 5

	int4Group = 128 // columns of experts.Int4G128 that share a scale
)

// The grouped paths. An item is so many rows of weights by at most so many slots.
const (
	hopperThreads                = 384
	hopperBytes                  = 227 << 10
	hopperTileRows               = 2 * hopperBoxRows
	hopperTileSlots              = 160
	hopperPackedTileSlots        = 144 // decoded weights take some of the registers that sums could have
	hopperBoxRows, hopperBoxCols = 128, stepCols

	fp8TileSlots = 160
	fp8StepCols  = 128

	narrowThreads   = 640
	narrowTileSlots = 16

	portableThreads   = 256
	portableBytes     = 83 << 10
	portableTileRows  = 256
	portableTileSlots = 128

	plainThreads   = 256
	plainResidents = 3 // blocks on each multiprocessor
	plainTileRows  = 64
	plainTileSlots = 32
)

// Products of a single matrix: the A of a low-rank update, and latent projections.
const (
	thinThreads = 256
	thinRows    = 16
	thinInputs  = 32

	reduceThreads = 288
	reduceBytes   = 88 << 10
	reduceSlots   = 144

	projectThreads = 384
	projectBytes   = 193 << 10
	projectRows    = 256
	projectTokens  = 128
)

// The few-token path.
const (
	fewThreads   = 384
	fewSlots     = 32
	fewChoosing  = 4   // tokens that a product's kernel can route
	fewJobs      = 128 // of a block
	fewLeastCols = 256 // a job starts at a multiple of this

	// A Hopper multiprocessor has room for a block of each kernel, so that few_sum fills its rings while few_product
	// runs. It has no room for two of few_product, which would leave other multiprocessors idle.
	fewBytes              = 99 << 10
	fewProductHopperBytes = 120 << 10
)

// The one-launch path.
const (
	oneLaunchThreads    = 384
	oneLaunchTokens     = 6
	oneLaunchSlots      = 80
	oneLaunchIDs        = 1024
	oneLaunchWidth      = 1 << 18
	oneLaunchFixedBytes = 19 << 10
	oneLaunchRingBytes  = 94 << 10
	oneLaunchRowBytes   = 1 << 10 // of a row of the ring
)
