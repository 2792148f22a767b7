package models

// joinBlocks is joinWords in SSE2, which every x86-64 processor has. It needs at least one block, and checks no lengths.
//
//go:noescape
func joinBlocks(dst, codes, scales []byte)
