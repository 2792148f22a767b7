//go:build !gorgoniacu || !cgo

package main

import "github.com/moe/moe/cuda/driver"

var loadDriver = driver.Load
