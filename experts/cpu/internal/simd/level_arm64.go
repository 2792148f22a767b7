package simd

func vectorLevels() []*Level { return []*Level{vectorLevel("neon", neonFloats, neonBlocks)} }

// No kernel here takes its input in bytes.
func toBytesVector(*span)       {}
func toZippedBytesVector(*span) {}
