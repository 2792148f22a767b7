package models

// splitNibbles reorders a group in which neighbours share a byte, so that the low nibbles hold its first half.
func splitNibbles(dst, src []byte, flip byte) {
	half := len(src) / 2
	for i, first := range src[:half] {
		second := src[half+i]
		dst[2*i], dst[2*i+1] = (first&0x0f|second<<4)^flip, (first>>4|second&0xf0)^flip
	}
}

// joinMXFP4 fills a row of blocks, each with its scale and then its codes in the order of splitNibbles.
// It has to be fast, since experts that are streamed from disk pass through it at every read.
func joinMXFP4(dst, codes, scales []byte) {
	if blocks := len(dst) / (1 + mxGroup/2); blocks > 0 {
		joinBlocks(dst, codes[:blocks*mxGroup/2], scales[:blocks])
	}
}

// joinWords joins a block for each scale, in plain Go.
func joinWords(dst, codes, scales []byte) {
	const size = mxGroup / 2
	for _, scale := range scales {
		to, from := (*[1 + size]byte)(dst), (*[size]byte)(codes)
		// The nibbles of the two words are to alternate. Each exchange doubles the length of the runs in which they do.
		a, b := exchange(le.Uint64(from[:8]), le.Uint64(from[8:]), 4, 0x0f0f0f0f0f0f0f0f)
		a, b = exchange(a, b, 8, 0x00ff00ff00ff00ff)
		a, b = exchange(a, b, 16, 0x0000ffff0000ffff)
		to[0] = scale
		le.PutUint32(to[1:], uint32(a))
		le.PutUint32(to[5:], uint32(b))
		le.PutUint32(to[9:], uint32(a>>32))
		le.PutUint32(to[13:], uint32(b>>32))
		dst, codes = dst[1+size:], codes[size:]
	}
}

// exchange swaps the fields of b that a mask selects with the fields of a that lie so many bits higher.
func exchange(a, b uint64, bits int, mask uint64) (uint64, uint64) {
	differ := (a>>bits ^ b) & mask
	return a ^ differ<<bits, b ^ differ
}
