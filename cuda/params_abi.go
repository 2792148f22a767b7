package cuda

import (
	"github.com/moe/moe/cuda/driver"
	"github.com/moe/moe/internal/fault"
	"github.com/moe/moe/internal/kernels"
)

// The structs that the host shares with the kernels. Each kernel takes one of the *Params by value.
//
// This file is their only definition: go generate ./internal/kernels writes kernels/src/abi/structs.cuh from it,
// in which rowsPerToken is rows_per_token. A field's tag gives its C++ type where Go's says less, and
// cuda:align and cuda:method lines give a struct its alignment and the methods of kernels/src/abi/abi.cuh.
// A flag is an int32 that is 0 or 1. kernels/src/README.md defines slot, work, tile, item and the other words.

// pointer is an address on the device.
type pointer = driver.Pointer

// view is the rows of a buffer: row r of token t starts at data + t·outer + r·inner. Without data it is absent.
//
//cuda:method __device__ char* row(int token, int r = 0) const
//cuda:method template <class T> __device__ T& at(int token, int column = 0) const
type view struct {
	data         pointer `cuda:"char*"`
	outer, inner int64   // in bytes
	typ          int32   `cuda:"Type"`
	aligned      int32   // every row starts on 16 bytes
}

// matrix is one projection of one expert, row-major or packed. On the tensor-core paths its rows start on
// 16 bytes, and are padded with zeros to a multiple of 8 columns.
//
//cuda:align 64
type matrix struct {
	tensorMap  kernels.TensorMap
	data       pointer `cuda:"const char*"`
	bias       pointer `cuda:"const float*"` // or 0
	pitch      int64   // bytes from one row to the next, or from one packed tile to the next
	rows, cols int32
	typ        int32   `cuda:"Type"`
	factor     float32 // multiplies every weight

	// Only a packed matrix has the rest. update is B and then A of a low-rank update, in BF16, with the columns of A in the order
	// of the weights'. Zeros pad the rank and the rows of B to 16, and the columns of A to 8.
	update    pointer `cuda:"const uint16_t*"`
	columns   pointer `cuda:"const int32_t*"` // the input that each column multiplies, padded to 8; or 0
	rank      int32   // padded; 0 without an update
	ownFactor float32 // with an update, factor is 1, and this multiplies the weights but not the update; else it is 1
}

// status is what kernels leave for a stream's next synchronisation: the first fault, and a count of tokens
// that have a slot which no expert could fill.
type status struct {
	fault.Record
	unfilled uint64 `cuda:"unsigned long long"`
}

// slots says what each slot of a batch does. Its work is an expert with weights, counted over the whole layer,
// or -1 for none, or identityWork.
//
//cuda:method __device__ int count() const
type slots struct {
	work             pointer `cuda:"int32_t*"` // [tokens, perToken]; in a MulMatID, the caller's ids if they are dense
	tokens, perToken int32
	lo, hi           int32 // the experts of this launch; its tables of matrices start at lo
}

// activation is an experts.Activation with its defaults filled in, by activationOf.
type activation struct {
	function             int32 `cuda:"Function"`
	limitAfter           int32
	alpha, limit, offset float32
	gateCap, upCap       float32 // 0 for none
	_                    int32
}

// product computes, for each slot (t, s) with work e, and v = scale · in[t][s mod rowsPerToken]:
//
//	out[t][s] = activation(first[e]·v + bias, second[e]·v + bias)   gated: it has second
//	out[t][s] = activation(first[e]·v + bias)                       ungated
//	out[t][s] = first[e]·v + bias                                   linear: neither
//
// On the tensor-core paths, in has the format's operand type and is padded as the weights are. There the out
// of a gated or ungated product is BF16, and the kernel pads it likewise.
type product struct {
	first, second pointer `cuda:"const Matrix*"`
	codebook      pointer `cuda:"const uint4*"` // if their format has one
	in, out       view
	rowScale      pointer `cuda:"const float*"` // [tokens, rowsPerToken] or 0: one factor of scale
	slotScale     pointer `cuda:"const float*"` // [tokens, perToken] or 0: the other
	rowsPerToken  int32
	ungated       int32
	activation    activation
	// If some matrices have low-rank updates, low holds A·in for each place of the work list: lowRank values of first, and as many
	// of second, 16 of each by turns.
	low     pointer `cuda:"uint16_t*"`
	lowRank int32
	// The narrow kernel cuts the columns of an item among 2^split warps, and the item has as many times fewer rows.
	split int32
}

// workList is the computed slots, sorted by expert. The run of one expert's slots is cut into tiles of at most
// tileSlots, and an item is one such tile times tileRows rows of weights.
type workList struct {
	header              pointer `cuda:"struct ListHeader*"`
	runs                pointer `cuda:"struct Run*"`
	order               pointer `cuda:"int32_t*"` // the slots, run by run
	finished            pointer `cuda:"int32_t*"` // for each tile, how many items of the first product are complete
	tileSlots, tileRows int32
}

// groupedParams is one product, or two of which the second reads what the first writes.
type groupedParams struct {
	slots      slots
	list       workList
	products   [2]product
	begin, end int32 // the products of this launch
}

// panels is the hidden rows in E4M3, as kernels/src/epilogue/fp8_hidden.cuh lays them out.
type panels struct {
	data      pointer `cuda:"char*"`
	exponents pointer `cuda:"uint8_t*"`
	steps     int32   // of the widest expert
}

// fp8Params is grouped products with FP8 activations. If there are two, the first hands its rows on through panels.
type fp8Params struct {
	grouped groupedParams
	panels  panels
}

// sortParams asks for the work list of grouped.
type sortParams struct {
	grouped                groupedParams
	counts                 pointer `cuda:"int32_t*"` // [blocks, experts], if there are several blocks
	experts, slotsPerBlock int32
	lastLeads              int32 // the last expert's run comes first
}

// combineParams computes out[t] (+)= factors[t] · Σ_s weights[t][s] · rows[t][s mod rowsPerToken], over the
// slots whose id is not negative. If identity is present, slots whose id is identityWork take identity[t].
type combineParams struct {
	out, rows, identity, ids, weights              view
	factors                                        view // F32 [tokens] or absent: what selectParams.factors received
	tokens, slots, rowsPerToken, width, accumulate int32
	// If spentBytes is not 0, nothing will read rows again, nor that many bytes of each row of spent.
	spentBytes int32
	spent      view
}

// logitsParams is the router's product.
type logitsParams struct {
	// weights is [terms, rows padded to logitsRowPadding, hidden padded to logitsStep]: BF16 terms, largest first.
	// For logits.cu, each 16 bytes of rows g and g + 8 of a tile are interleaved word by word, as mma takes them.
	weights                     pointer `cuda:"const uint16_t*"`
	bias                        pointer `cuda:"const float*"` // [rows] or 0
	logits                      pointer `cuda:"float*"`       // [tokens, rows]
	scales                      pointer `cuda:"const float*"` // [tokens] or 0: factors on the sums, before the bias. The one-launch kernel takes none.
	in                          view
	tokens, rows, hidden, terms int32
	// rounded, unless 0, receives the input in BF16, as [tokens, hidden]. That needs a tile that canRound, and F16 or F32 rows that are direct.
	rounded pointer `cuda:"uint4*"`
}

// pool is the rule of one router, and the ids that it chooses among. A layer without routers has one pool,
// with all its ids and nothing else set.
//
//cuda:align 16
type pool struct {
	first, experts                         int32
	score                                  int32 `cuda:"Score"`
	normalize                              int32 `cuda:"Normalize"`
	groups, keepGroups, groupTop, minSlots int32
	epsilon, scale, minShare               float32
	vocabulary                             int32   // the rows of tokenExperts
	tokenExperts                           pointer `cuda:"const int32_t*"` // [vocabulary, topK], counted from first; or 0
	logitCap                               float32 // if not 0, a logit l counts as logitCap·tanh(l/logitCap)
	_                                      int32
}

// bank maps the ids [lo, hi) to work. An id that no bank holds is skipped.
//
//cuda:align 16
type bank struct {
	lo, hi int32
	first  int32 // the work of id lo, or identityWork
	// weighsOutput keeps the weights on the outputs of its experts, although the layer has a slotScale.
	weighsOutput int32
}

// selectParams turns logits, or replayed ids, into slots.
type selectParams struct {
	pools  pointer `cuda:"const Pool*"`
	bias   pointer `cuda:"const float*"` // for each id, its correction bias, or NaN if it is banned; 0 without routers
	table  pointer `cuda:"const int32_t*"`
	status pointer `cuda:"Status*"`
	// expertScales has a factor on the weight of each id, or is 0.
	expertScales pointer `cuda:"const float*"`

	ownLogits   view // a column for each id that has a router, and perhaps gateColumn
	givenLogits view // the caller's, from the first id of the token's pool
	// With replayIDs and no replayWeights the weights come from the scores, which need logits.
	replayIDs, replayWeights view
	types, keep, tokenIDs    view

	ids, weights view // optional results
	// factors, F32 [tokens], receives 1, or NaN for a token whose scores hold a NaN. A fused layer must have it
	// and pass it on in combineParams, except that the one-launch kernel needs none.
	factors view

	// These serve a fused layer, whose slots end with the shared expert's if it has one.
	banks       pointer `cuda:"const Bank*"` // 0 if bankCount is
	slots       slots
	mix         pointer `cuda:"float*"` // receives the weights on the experts' outputs
	slotScale   pointer `cuda:"float*"` // receives the weights on their inputs, or is 0
	bankCount   int32
	shared      int32 // the shared expert's work
	sharedGated int32
	gateColumn  int32 // of ownLogits, if sharedGated

	poolCount, idCount, topK int32 // topK may be 0 in a layer that has only a shared expert
	widest                   int32 // the most experts of any pool
	wordsPerWarp             int32 // of shared memory: see tableWords
	firstToken               int32 // of this part of the batch, for faults
	// inRegisters lets a warp choose without tables in shared memory, as the few-token kernels must. No pool may then
	// have groups, over mostInRegisters experts, SqrtSoftplus, SparseMixer, tokenExperts or logitCap, and replayed
	// ids need their weights.
	inRegisters int32
}

// fewParams is a product on the few-token path.
type fewParams struct {
	slots           slots
	product         product
	selection       selectParams // if it has pools, the kernel fills the slots itself
	parts, partCols int32        // how the columns of a tile are cut into jobs
}

// fewSumParams is a product whose rows go straight into the sum, so product.out and sum.rows are unused.
type fewSumParams struct {
	few fewParams
	sum combineParams
}

// layerParams is a whole layer. Its input is that of logits, which has no rows if routing needs none.
type layerParams struct {
	selection   selectParams
	logits      logitsParams
	matrices    [3]pointer `cuda:"const Matrix*"` // gate, up and down; if ungated, up twice and down
	board       pointer    `cuda:"struct Board*"`
	hidden, out view
	activation  activation
	weightType  int32 `cuda:"Type"`
	ungated     int32
	accumulate  int32
	ringRows    int32
}

// maskParams checks ids against [0, experts), and applies keep, table and the range [lo, hi), in that order.
type maskParams struct {
	in, out, keep                              view
	table                                      pointer `cuda:"const int32_t*"`
	status                                     pointer `cuda:"Status*"`
	tokens, slots, experts, lo, hi, firstToken int32
}

// capacityParams skips each id's slots after the first capacity of them.
type capacityParams struct {
	ids                         view
	mirror                      slots   // its work, if it has any, loses the same slots
	served                      pointer `cuda:"int32_t*"` // for each id, its slots in earlier parts of the batch; or 0
	slots, capacity, firstToken int32
}

// zeroParams checks the ids of a MulMatID, and zeroes the rows of its skipped slots.
type zeroParams struct {
	ids, out                                  view
	status                                    pointer `cuda:"Status*"`
	tokens, slots, experts, width, firstToken int32
	behindSort                                int32 // the kernel in front of this one builds the work list
}

// stageParams copies a product's input into the type and padding that its kernel reads.
type stageParams struct {
	slots        slots
	readers      pointer `cuda:"const Matrix*"` // the product's matrices, whose columns give the length of each row
	in, out      view
	rowScale     pointer `cuda:"float*"` // receives each row's scale, for F16 and E4M3
	rowsPerToken int32
}

// activateParams computes out = activation(scale·gate, scale·up), or activation(scale·up) if gate is absent.
type activateParams struct {
	out, gate, up, scale view
	tokens, slots, width int32
	activation           activation
}

// normParams computes out = in / sqrt(mean(in²) + epsilon) · weights, for each row (t, s). out may be in.
// With ids, row (t, s) takes the weights of its id, and becomes zeros if that is -1.
// Its kernel takes a block of normThreadsFor(width) for each row.
type normParams struct {
	out, in                                   view
	weights                                   view    // width values, in one row or one for each id; or absent
	ids                                       view    // or absent
	owned                                     slots   // if it has work, that takes the place of ids, and the rows of other experts stay as they are
	scales                                    pointer `cuda:"float*"` // [tokens, slots] or 0: receives each row's 1/sqrt(...), and out may then be absent
	status                                    pointer `cuda:"Status*"`
	tokens, slots, width, experts, firstToken int32
	weightsFirst                              int32 // in is multiplied by the weights before its mean square is taken, and not after
	epsilon                                   float32
}

// permuteParams computes out[t][s][j] = in[t][s mod rowsPerToken][columns[ids[t][s]][j]]. It gives zeros for an id of -1,
// and for a column outside the row. Its kernel takes a thread for each eight values.
type permuteParams struct {
	out, in, ids, columns                                   view
	status                                                  pointer `cuda:"Status*"`
	tokens, slots, rowsPerToken, width, experts, firstToken int32
}

// reduceParams fills product.low, for a work list that has at most blocks/shares runs. Without a list, each slot has a block.
type reduceParams struct {
	slots   slots
	list    workList
	product product
	shares  int32
	_       int32
}

// reorderParams gives each slot its row of in, as BF16 in the order of its matrix's columns. Its kernel takes a block for each row of in.
type reorderParams struct {
	slots         slots
	readers       pointer `cuda:"const Matrix*"`
	in, out       view
	rowsPerToken  int32 // of in
	throughShared int32 // the block's shared memory has room for a row
}

// projectParams computes out[t] (+)= weights·in[t] + bias + addend[t], or 0 for a token that keep marks as padding.
// in and addend are BF16 rows that start on 16 bytes, and rows and cols are multiples of 8.
type projectParams struct {
	weights               pointer `cuda:"const char*"`  // BF16 [rows, cols]
	bias                  pointer `cuda:"const float*"` // or 0
	in, out, addend, keep view
	tokens, rows, cols    int32
	accumulate            int32
	// If logits has rows, project_thin computes those too. Their input is BF16 that starts on 16 bytes, and they have no scales.
	logits logitsParams
}

// packParams rearranges a quantized matrix from its layout in files into the kernels' own.
type packParams struct {
	from                             pointer `cuda:"const uint8_t*"`
	to                               pointer `cuda:"uint32_t*"`
	pitch                            int64
	scales, offsets                  view // a row for each blockRows rows, and a value for each blockCols columns
	rows, cols, blockRows, blockCols int32
	factor                           float32 // the matrix's own, which its scales leave out
}
