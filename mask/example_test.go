package mask_test

import (
	"fmt"
	"log"

	"github.com/moe/moe/mask"
)

// Two big experts and two small ones: each bank sees its own ids, counted from 0, and -1 for the rest.
func Example() {
	ids := []int32{2, 0, 1, 3}
	for _, bank := range []mask.Range{{Lo: 0, Hi: 2}, {Lo: 2, Hi: 4}} {
		masked := make([]int32, len(ids))
		if err := bank.Apply(masked, ids); err != nil {
			log.Fatal(err)
		}
		fmt.Println(masked)
	}
	// Output:
	// [-1 0 1 -1]
	// [0 -1 -1 1]
}
