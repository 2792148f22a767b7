package cpu

import "github.com/moe/moe/experts"

// SetChunkBytes makes a stream divide smaller batches into chunks.
func SetChunkBytes(s *experts.Stream, bytes int) { s.Queue().(*queue).chunkBytes = bytes }
