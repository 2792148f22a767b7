package nccl_test

import (
	"context"
	"fmt"
	"log"

	"github.com/moe/moe/cuda"
	"github.com/moe/moe/parallel"
	"github.com/moe/moe/parallel/nccl"
)

// One rank makes the id and hands it to the others. Each then opens its own GPU, joins the group, and loads its
// share of layers as package parallel shows.
func Example() {
	const rank, ranks = 0, 1
	ctx := context.Background()
	id, err := nccl.NewID()
	if err != nil {
		log.Fatal(err)
	}
	gpu, err := cuda.Open(cuda.Options{Ordinal: rank})
	if err != nil {
		log.Fatal(err)
	}
	comm, err := nccl.Open(ctx, gpu, id, rank, ranks)
	if err != nil {
		log.Fatal(err)
	}
	group, err := parallel.Join(gpu, comm, parallel.Options{})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(group.Close(), comm.Close(ctx), gpu.Close())
}
