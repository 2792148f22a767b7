//go:build gorgoniacu && cgo

package gorgoniacu_test

import (
	"fmt"
	"log"

	"github.com/moe/moe/cuda"
	"github.com/moe/moe/cuda/gorgoniacu"
)

// Open a GPU through gorgonia.org/cu. The module's examples/longcat-shortcut also lends it a context, streams and memory.
func ExampleDriver() {
	driver, err := gorgoniacu.Driver()
	if err != nil {
		log.Fatal(err)
	}
	dev, err := cuda.Open(cuda.Options{Driver: driver})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(driver.Name(), dev.Kind(), dev.Close())
	// Output: gorgonia.org/cu cuda <nil>
}
