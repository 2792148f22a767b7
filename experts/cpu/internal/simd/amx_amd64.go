package simd

//go:noescape
func multiplyAMX(arg *matrixTile)

//go:noescape
func transposeAMX(arg *columns)
