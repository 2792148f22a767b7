package simd

import (
	"encoding/binary"
	"math"
	"slices"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"

	"github.com/moe/moe/experts"
)

// plainUnit is a matrix unit in Go. It takes its shapes from the configuration, as the processor does.
func plainUnit(t *matrixTile) {
	rows, tokens := int(t.config[48]), int(binary.LittleEndian.Uint16(t.config[16:]))/4
	pairs := t.steps * unitStep / 2
	var sums [2][2][unitRows * unitTokens]float32
	for i, pair := range unsafe.Slice(t.x, t.tiles*2*pairs*tokens) {
		token, k, tile := i%tokens, i/tokens%pairs, i/tokens/pairs/2
		for r := range 2 * rows {
			w := *(*uint32)(unsafe.Add(unsafe.Pointer(t.weights[r/rows]), r%rows*t.stride+4*k))
			sums[r/rows][tile][r%rows*tokens+token] += math.Float32frombits(w<<16)*math.Float32frombits(pair<<16) +
				math.Float32frombits(w&^0xffff)*math.Float32frombits(pair&^0xffff)
		}
	}
	t.sums = *(*[2][2][unitRows * unitTokens]uint32)(unsafe.Pointer(&sums))
}

func plainTranspose(c *columns) {
	for i := range c.length {
		for j, start := range c.starts[:c.count] {
			*(*uint32)(unsafe.Add(unsafe.Pointer(c.to), 4*(i*c.stride+j))) = *(*uint32)(unsafe.Add(unsafe.Pointer(c.from), 4*(int(start)+i)))
		}
	}
}

// testedLevels adds a level whose matrix unit is plainUnit, so that every machine with vectors tests the code around one.
var testedLevels = func() []*Level {
	if !Levels[0].rowwise {
		return Levels
	}
	plain := *Levels[len(Levels)-1]
	plain.Name = "go-unit"
	plain.unit = &matrixUnit{plainUnit, plainTranspose, func() bool { return true }}
	return append(slices.Clone(Levels), &plain)
}()

func TestAMatrixUnitSeesInputThatHasChanged(t *testing.T) {
	const cols = 64
	m, _ := weightsOf(t, testedLevels[len(testedLevels)-1], experts.BF16, unitRows, cols)
	var s Scratch
	x := gaussian(1, 3*cols)
	in, _ := inputOf(&s, m.Forms(), cols, x)
	multiply := func(rows ...int32) []float32 {
		out := make([]float32, len(rows)*m.Rows)
		Panel{&m, 0, m.Rows}.Multiply(&s, out, m.Rows, in, rows, Panel{})
		return out
	}
	want := product(t, m, x)
	assert.Equal(t, want[:2*m.Rows], multiply(0, 1))
	assert.Equal(t, want[m.Rows:], multiply(1, 2))
	assert.Equal(t, want[m.Rows:2*m.Rows], multiply(1))
	copy(in.Row(1, cols), x)
	in.Prepare(&s, 1, cols, m.Forms())
	assert.Equal(t, want[:m.Rows], multiply(1))
}
