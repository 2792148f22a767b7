//go:build gorgoniacu && cgo

package main

import "github.com/moe/moe/cuda/gorgoniacu"

var loadDriver = gorgoniacu.Driver
