package simd

import (
	"cmp"
	"unsafe"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/experts/internal/host"
)

// grid is the scales or the offsets that stand beside a matrix's weights. The zero value has none.
type grid struct {
	typ    experts.Type
	data   []byte
	stride int // bytes
}

func gridOf(b experts.Buffer) (grid, error) {
	if b.IsZero() {
		return grid{}, nil
	}
	data, err := b.Bytes()
	return grid{b.Type(), data, b.Type().Bytes(b.Stride(0))}, err
}

// load decodes rows of the grid, of so many values each, from a given row on. Where there is no grid, every value is 1.
func (g grid) load(dst []float32, first, values int) {
	if g.data == nil {
		dst[0] = 1
		return
	}
	if g.stride == g.typ.Bytes(values) {
		values = len(dst) // the rows are one run
	}
	for src := g.data[first*g.stride:]; ; dst, src = dst[values:], src[g.stride:] {
		if g.decode(dst[:values], src); len(dst) == values {
			return
		}
	}
}

func (g grid) decode(dst []float32, src []byte) {
	if whole := len(dst) &^ 7; whole > 0 && g.typ != experts.F32 {
		s := span{x: (*float32)(unsafe.Pointer(&src[0])), y: &bytesOf(dst)[0], steps: whole / 8}
		if g.typ == experts.F16 {
			widenF16Vector(&s)
		} else {
			widenBF16Vector(&s)
		}
		dst, src = dst[whole:], src[2*whole:]
	}
	_ = g.typ.Decode(dst, src) // the matrix is valid
}

// besideTable is the scales of a panel as float32, with a row for each of its rows. If the weights have offsets, each follows its scale.
type besideTable struct {
	values []float32
	pitch  int   // values in a row
	width  int   // columns that share a scale
	step   int   // columns that the kernel takes at a time
	each   int   // values for one scale
	moves  []int // for each step, the bytes from its scale to that of the next
	spare  []float32
}

func (b *besideTable) fill(p Panel) {
	height := cmp.Or(p.block[0], p.Rows)
	b.width, b.step, b.each = min(cmp.Or(p.block[1], p.Cols), p.Cols), p.kernel.step, 1
	if p.offsets.data != nil {
		b.each = 2
	}
	groups := (p.Cols + b.width - 1) / b.width
	b.pitch, b.moves = groups*b.each, host.Resized(b.moves, p.Cols/b.step)
	clear(b.moves)
	for end := b.width; end < p.Cols; end += b.width {
		b.moves[end/b.step-1] = 4 * b.each
	}
	// The rows of the grid come first. If several rows of weights share each, they are then copied, from the last row down.
	first := p.First / height
	n := ((p.First+p.Count-1)/height + 1 - first) * groups
	b.values, b.spare = host.Resized(b.values, 2*Padded(p.Count*groups)), host.Resized(b.spare, 2*Padded(p.Count*groups))
	if b.each == 1 {
		p.scales.load(b.values[:n], first, groups)
	} else {
		scales, offsets := b.spare[:n], b.spare[Padded(n):][:n]
		p.scales.load(scales, first, groups)
		p.offsets.load(offsets, first, groups)
		zipVector(&span{x: &scales[0], other: &offsets[0], y: &bytesOf(b.values)[0], steps: Padded(n) / 4})
	}
	for end := p.Count; end > 0 && height > 1; {
		shared := (p.First + end - 1) / height
		start := max(shared*height-p.First, 0)
		rows := b.values[start*b.pitch : end*b.pitch]
		for done := copy(rows[:b.pitch], b.values[(shared-first)*b.pitch:]); done < len(rows); {
			done += copy(rows[done:], rows[:done])
		}
		end = start
	}
}

// point gives a tile the scales from a row and a column of the panel on. The tile's rows are a gap apart, and the tiles a jump.
func (b *besideTable) point(t *tile, row, col, gap, jump int) {
	t.beside, t.besideMoves = &b.values[row*b.pitch+col/b.width*b.each], &b.moves[col/b.step]
	t.besideStride, t.besideJump, t.besidePassed = 4*gap*b.pitch, 4*jump*b.pitch, 0
}
