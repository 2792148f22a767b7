package driver_test

import (
	"fmt"
	"log"

	"github.com/moe/moe/cuda/driver"
)

// Print the first GPU's name and free memory, or say what the machine lacks.
func ExampleLoad() {
	cuda, err := driver.Load()
	if err != nil {
		log.Fatal(err)
	}
	gpu, err := cuda.Open(0, 0)
	if err != nil {
		log.Fatal(err)
	}
	defer gpu.Close()
	free, total, err := gpu.MemoryInfo()
	fmt.Println(gpu.Properties().Name, free, total, err)
}
