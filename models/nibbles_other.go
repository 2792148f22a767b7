//go:build !amd64

package models

func joinBlocks(dst, codes, scales []byte) { joinWords(dst, codes, scales) }
