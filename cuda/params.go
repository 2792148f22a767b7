package cuda

import (
	"cmp"
	"math"

	"github.com/moe/moe/cuda/driver"
	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/fault"
	"github.com/moe/moe/internal/kernels"
)

// These mirror the structs of kernels/src/params.cuh, which documents them.

type pointer = driver.Pointer

type view struct {
	data         pointer
	outer, inner int64
	typ, aligned int32
}

type matrix struct {
	tensorMap       kernels.TensorMap
	data, bias      pointer
	pitch           int64
	rows, cols, typ int32
	factor          float32
	_               [3]int64
}

type status struct {
	fault.Record
	unfilled uint64
}

const identityWork = -2

type slots struct {
	work             pointer
	tokens, perToken int32
	lo, hi           int32
}

func (s slots) count() int { return int(s.tokens) * int(s.perToken) }

type activation struct{ alpha, limit, offset float32 }

type product struct {
	first, second       pointer
	codebook            pointer
	in, out             view
	rowScale, slotScale pointer
	rowsPerToken        int32
	activation          activation
}

const runBytes, listHeaderBytes, boardBytes = 32, 20, 24832

type workList struct {
	header, runs, order, finished pointer
	tileSlots, tileRows           int32
}

type groupedParams struct {
	slots      slots
	list       workList
	products   [2]product
	begin, end int32
}

type planParams struct {
	grouped                groupedParams
	counts                 pointer
	experts, slotsPerBlock int32
	lastLeads              int32
}

type combineParams struct {
	out, rows, identity, ids, weights              view
	tokens, slots, rowsPerToken, width, accumulate int32
	spentBytes                                     int32
	spent                                          view
}

type fewParams struct {
	slots           slots
	product         product
	selection       selectParams
	parts, partCols int32
}

type fewSumParams struct {
	few fewParams
	sum combineParams
}

type logitsParams struct {
	weights, bias, logits       pointer
	in                          view
	tokens, rows, hidden, terms int32
}

type pool struct {
	first, experts, score, normalize       int32
	groups, keepGroups, groupTop, minSlots int32
	epsilon, scale, minShare, _            float32
}

type bank struct{ lo, hi, first, _ int32 }

type selectParams struct {
	pools, bias, table, status            pointer
	ownLogits, givenLogits                view
	replayIDs, replayWeights, types, keep view
	ids, weights                          view
	banks                                 pointer
	slots                                 slots
	mix, slotScale                        pointer
	bankCount, shared, sharedGated        int32
	poolCount, idCount, topK              int32
	widest, wordsPerWarp, firstToken      int32
	inRegisters                           int32
}

type layerParams struct {
	selection            selectParams
	logits               logitsParams
	matrices             [3]pointer
	board                pointer
	hidden, out          view
	activation           activation
	accumulate, ringRows int32
}

type maskParams struct {
	in, out, keep                              view
	table, status                              pointer
	tokens, slots, experts, lo, hi, firstToken int32
}

type capacityParams struct {
	ids                         view
	mirror                      slots
	served                      pointer
	slots, capacity, firstToken int32
}

type zeroParams struct {
	ids, out                                              view
	status                                                pointer
	tokens, slots, experts, width, firstToken, behindPlan int32
}

type stageParams struct {
	slots        slots
	readers      pointer
	in, out      view
	rowScale     pointer
	rowsPerToken int32
}

type activateParams struct {
	out, gate, up, scale view
	tokens, slots, width int32
	activation           activation
}

type packParams struct {
	from, to                         pointer
	pitch                            int64
	scales, offsets                  view
	rows, cols, blockRows, blockCols int32
	factor                           float32
}

// viewOf describes a buffer from the given token on. The zero Buffer gives an absent view.
func viewOf(b experts.Buffer, token int) view {
	t := b.Type()
	v := view{data: addressOf(b), typ: int32(t)}
	if b.Dim(0) > 1 {
		v.outer = int64(t.Bytes(b.Stride(0)))
	}
	if b.Dim(2) > 0 && b.Dim(1) > 1 {
		v.inner = int64(t.Bytes(b.Stride(1)))
	}
	v.aligned = oneIf((int64(v.data)|v.outer|v.inner)%16 == 0)
	v.data += pointer(int64(token) * v.outer)
	return v
}

// paddedView describes scratch rows, which are padded to 8 values.
func paddedView(data pointer, t experts.Type, rowsPerToken, width int) view {
	row := int64(paddedBytes(t, width))
	return view{data, int64(rowsPerToken) * row, row, int32(t), 1}
}

func paddedBytes(t experts.Type, width int) int { return t.Bytes(roundUp(width, 8)) }

// wordsView describes a dense scratch matrix of 4-byte values.
func wordsView(data pointer, perToken int) view { return view{data: data, outer: 4 * int64(perToken)} }

// direct reports whether tensor cores can read the rows as they are, 16 bytes at a time.
func (v view) direct(t experts.Type, width int) bool {
	return v.typ == int32(t) && v.aligned != 0 && width%8 == 0
}

func activationOf(a experts.Activation) activation {
	return activation{cmp.Or(a.Alpha, 1), cmp.Or(a.Limit, float32(math.Inf(1))), a.Offset}
}

func oneIf(set bool) int32 {
	if set {
		return 1
	}
	return 0
}
