// Package kernels embeds the CUDA kernels, so that programs need a driver and no toolkit.
// It exports nothing: package cuda imports it for the images.
//
// The sources are in src, and built holds an image of each for each target. With nvcc 12.9 on the PATH,
// go generate rebuilds the images whose sources changed; a test fails while any is stale.
package kernels

import (
	"embed"

	"github.com/moe/moe/internal/kernels"
)

//go:generate go run ./internal/build

//go:embed built/*.fatbin.gz
var built embed.FS

func init() { kernels.Built = built }
