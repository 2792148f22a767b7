package simd

import (
	"encoding/binary"
	"unsafe"

	"github.com/moe/moe/experts/internal/host"
)

// A matrix unit, which is Intel's AMX, multiplies 16 rows of 32 BF16 weights by up to 16 tokens in one instruction.
// It reads the weights where they lie. Each value of the input is split into two BF16s, so it keeps 16 bits.
const unitRows, unitStep, unitTokens = 16, 32, 16

// matrixUnit has the routines of a matrix unit, which may run once the system has granted its use.
type matrixUnit struct {
	multiply  func(*matrixTile)
	transpose func(*columns)
	request   func() bool
}

// matrixTile is the argument of a matrix unit, which multiplies two tiles of rows by one or two tiles of tokens.
type matrixTile struct {
	config [64]byte // the shapes of the tile registers, as LDTILECFG takes them

	weights       [2]*byte
	stride, steps int
	// x is [tiles, 2, steps·16, tokens] pairs of BF16: for each tile of tokens, the high parts and then the low ones.
	x             *uint32
	tiles, tokens int
	// The call prefetches two or four streams of eight rows each, from ahead on. A single stream is 7% slower.
	ahead   uintptr
	streams int

	sums [2][2][unitRows * unitTokens]uint32 // by tile of rows and tile of tokens: [rows, tokens] float32s
}

// columns is the argument of a transposition: to[i·stride+j] = from[starts[j]+i], for i below length and j below count.
type columns struct {
	starts                [16]int32
	to, from              *uint32
	stride, length, count int
}

// configure shapes the registers for tiles of so many rows: four of sums, two of weights and two of input.
func (t *matrixTile) configure(rows int) {
	const palette, rowBytesAt, rowsAt = 1, 16, 48
	t.config[0] = palette
	for register := range 8 {
		height, width := rows, 4*t.tokens
		if register >= 6 {
			height = unitStep / 2
		} else if register >= 4 {
			width = 2 * unitStep
		}
		binary.LittleEndian.PutUint16(t.config[rowBytesAt+2*register:], uint16(width))
		t.config[rowsAt+register] = byte(height)
	}
}

// multiplyOnUnit is [Panel.Multiply] for a matrix unit.
func (p Panel) multiplyOnUnit(s *Scratch, out []float32, stride int, in *Input, rows []int32, ahead []byte) {
	t, unit, data := &s.matrixTile, p.kernel.unit, p.bytes()
	tiles := (len(rows) + unitTokens - 1) / unitTokens
	t.tokens, t.stride, t.steps = (len(rows)+tiles-1)/tiles, p.stride, p.Cols/unitStep
	x, passes := s.transposedInput(unit, in, rows, p.Cols), (tiles+1)/2
	t.streams = 4 / passes
	results := &s.columns
	for r := range results.starts {
		results.starts[r] = int32(r * t.tokens)
	}
	for first := 0; first < p.Count; {
		// The last rows may be a single tile, which then stands for both.
		rowTiles := min(max((p.Count-first)/unitRows, 1), 2)
		results.count, results.stride = min(unitRows, p.Count-first), stride
		if first == 0 || results.count < unitRows {
			t.configure(results.count)
		}
		t.weights = [2]*byte{&data[first*p.stride], &data[(first+(rowTiles-1)*unitRows)*p.stride]}
		t.ahead = following(data, first*p.stride, rowTiles*results.count*p.stride, ahead)
		for tile := 0; tile < tiles; tile += 2 {
			t.x, t.tiles = &x[tile*p.Cols*t.tokens], min(2, tiles-tile)
			unit.multiply(t)
			t.ahead += uintptr(8 * t.streams * p.stride)
			for i := range rowTiles * t.tiles {
				token := (tile + i/rowTiles) * t.tokens
				results.from, results.length = &t.sums[i%rowTiles][i/rowTiles][0], min(t.tokens, len(rows)-token)
				results.to = (*uint32)(unsafe.Pointer(&out[token*stride+first+i%rowTiles*unitRows]))
				unit.transpose(results)
			}
		}
		first += rowTiles * results.count
	}
	t.weights = [2]*byte{}
	if p.bias != nil {
		for i := range rows {
			host.AddScaled(out[i*stride:], 1, p.bias[p.First:][:p.Count])
		}
	}
}

// transposition tells which input a scratch holds transposed.
type transposition struct {
	version     uint64
	cols, count int
	rows        [MaxGroup]int32
}

// transposedInput returns rows of input as the x of the scratch's matrixTile. A last tile that is not full keeps stale tokens,
// whose sums nothing reads. A thread mostly takes one panel after another for the same rows, which it then transposes once.
func (s *Scratch) transposedInput(unit *matrixUnit, in *Input, rows []int32, cols int) []uint32 {
	tokens, parts := s.matrixTile.tokens, in.coded[splitPairs]
	s.transposed = host.Resized(s.transposed, MaxGroup*cols+16)
	x := s.transposed[-uintptr(unsafe.Pointer(&s.transposed[0]))%64/4:]
	now := transposition{version: in.version.Load(), cols: cols}
	if now.count = copy(now.rows[:], rows); now == s.transposition {
		return x
	}
	s.transposition = now
	c := &s.columns
	for first := 0; first < len(rows); first += tokens {
		c.stride, c.length, c.count = tokens, cols/2, min(tokens, len(rows)-first)
		for i, row := range rows[first:][:c.count] {
			c.starts[i] = row * int32(parts.stride/4)
		}
		for part := range 2 {
			c.to, c.from = &x[first*cols+part*tokens*cols/2], (*uint32)(unsafe.Pointer(&parts.row(part * in.rows)[0]))
			unit.transpose(c)
		}
	}
	return x
}
