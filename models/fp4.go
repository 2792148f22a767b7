package models

import "github.com/moe/moe/experts"

// joined returns a cut of 4-bit floats in ggml's blocks, which it makes on first use. A block is the scales
// of its groups and then their codes.
func (b *Block) joined(s stored, c cut, outputs, inputs int) experts.Buffer {
	group := 32
	if s.typ == experts.NVFP4 {
		group = 16
	}
	groups, size := s.typ.Block()/group, group/2 // in a block; the bytes of a group
	return b.copied(s.typ, c.rows, inputs, func() []byte {
		codes, scales := byteRows(s.Data, c.window(outputs, inputs/2)), byteRows(s.groupScales, c.window(outputs, inputs/group))
		data, pitch := make([]byte, s.typ.Bytes(c.rows*inputs)), s.typ.Bytes(inputs)
		inBands(c.rows, func(top, rows int) {
			for i := top; i < top+rows; i++ {
				from, scale := codes(i), scales(i)
				for to := data[i*pitch:][:pitch]; len(to) > 0; to = to[groups+groups*size:] {
					for g, value := range scale[:groups] {
						var signs byte
						if s.typ == experts.NVFP4 && value >= 0x80 { // ggml's scale has no sign, so the codes take it
							value, signs = value&0x7f, 0x88
						}
						to[g] = value
						splitNibbles(to[groups+g*size:][:size], from[g*size:][:size], signs)
					}
					from, scale = from[groups*size:], scale[groups:]
				}
			}
		})
		return data
	})
}

// splitNibbles reorders a group in which neighbours share a byte, so that the low nibbles hold its first half.
func splitNibbles(dst, src []byte, flip byte) {
	half := len(src) / 2
	for i, first := range src[:half] {
		second := src[half+i]
		dst[2*i], dst[2*i+1] = (first&0x0f|second<<4)^flip, (first>>4|second&0xf0)^flip
	}
}

// byteRows returns the way to each row of a window of bytes.
func byteRows(data []byte, w window) func(i int) []byte {
	if w.colStep != 1 {
		data, w = gather[byte](data, w), window{0, w.rows, w.cols, w.cols, 1}
	}
	return func(i int) []byte { return data[w.start+i*w.rowStep:][:w.cols] }
}
