package cuda

import (
	"cmp"
	"math"
	"slices"

	"github.com/moe/moe/cuda/driver"
	"github.com/moe/moe/experts"
)

// unpackedBytes returns the room that pack needs for a matrix: its scales and offsets as float32, and its codes.
func unpackedBytes(m experts.Matrix) int {
	return 4*(m.Scales.Len()+m.Offsets.Len()) + m.Weights.Type().Bytes(m.Weights.Len())
}

// pack brings a quantized matrix to room as it is stored, and has the GPU rearrange it.
func (l *loader) pack(entry *matrix, m experts.Matrix, f format, room pointer) {
	w := m.Weights
	p := packParams{
		to: entry.data, rows: entry.rows, cols: entry.cols,
		blockRows: int32(min(cmp.Or(m.Block[0], w.Dim(0)), w.Dim(0))), blockCols: int32(min(cmp.Or(m.Block[1], w.Dim(1)), w.Dim(1))),
	}
	beside := func(b experts.Buffer) (values []float32, v view) {
		if b.IsZero() || l.err != nil {
			return nil, v
		}
		values, l.err = b.Float32s()
		v = wordsView(l.put(room, bytesOf(values)), b.Dim(1))
		v.typ = int32(experts.F32)
		room += pointer(4 * len(values))
		return values, v
	}
	var scales []float32
	scales, p.scales = beside(m.Scales)
	_, p.offsets = beside(m.Offsets)
	entry.factor = l.factor(w, scales)
	p.factor = entry.factor

	if w.OnHost() {
		p.from, p.pitch = room, int64(w.Type().Bytes(w.Dim(1)))
		l.copyRows(room, int(p.pitch), w)
	} else {
		p.from, p.pitch = addressOf(w), int64(w.Type().Bytes(w.Stride(0)))
	}
	launchNow(l, packMatrix, grid{blocks: ceilDiv(f.bytes(w.Type(), w.Dim(0), w.Dim(1))/4, packMatrix.threads), weights: f}, &p)
}

// factor returns the part of a matrix's scales that is applied to its sums, in float32. The decoders of small
// floats give values that are too small by a large power of two, and this leaves the scales room to make up for it.
func (l *loader) factor(w experts.Buffer, scales []float32) float32 {
	switch w.Type() {
	case experts.NVFP4:
		return 512 * append(scales, 1)[0]
	case experts.MXFP4:
		largest, counts := l.exponents(w)
		l.spreadScales = l.spreadScales || !fitsE4M3(counts[:largest+1])
		return float32(math.Ldexp(1, min(max(largest, 1), 254)-127))
	case experts.F8E4M3:
		return largestScale(scales)
	case experts.Int4G128: // a power of two, which changes no bit of a scale
		return float32(math.Ldexp(1, math.Ilogb(float64(largestScale(scales)))))
	}
	return 1
}

// largestScale returns the largest finite magnitude, or 1 if that is 0.
func largestScale(scales []float32) float32 {
	var largest float32
	for _, s := range scales {
		if s := float32(math.Abs(float64(s))); s > largest && s <= math.MaxFloat32 {
			largest = s
		}
	}
	return cmp.Or(largest, 1)
}

// exponents returns the largest of the bytes that start the blocks of an MXFP4 matrix, and how many blocks have each.
// Blocks of zeros may have any, and do not count for the largest.
func (l *loader) exponents(w experts.Buffer) (largest int, counts [256]int) {
	t := w.Type()
	rows := driver.Rows{Count: w.Dim(0), Bytes: t.Bytes(w.Dim(1)), DstPitch: t.Bytes(w.Stride(0)), SrcPitch: t.Bytes(w.Stride(0))}
	scan := func(data []byte) error {
		block := t.Bytes(t.Block())
		for row := range rows.Count {
			for at := 0; at < rows.Bytes; at += block {
				b := data[row*rows.DstPitch+at:][:block]
				if counts[b[0]]++; int(b[0]) > largest && slices.ContainsFunc(b[1:], func(codes byte) bool { return codes&0x77 != 0 }) {
					largest = int(b[0])
				}
			}
		}
		return nil
	}
	switch {
	case l.err != nil:
	case w.OnHost():
		l.err = w.Read(scan)
	default:
		data := make([]byte, rows.Count*rows.Bytes)
		rows.DstPitch = rows.Bytes
		if l.err = l.backend.gpu.Download(l.stream, data, addressOf(w), rows); l.err == nil {
			l.err = scan(data)
		}
	}
	return largest, counts
}
