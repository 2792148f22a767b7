package mpi_test

import (
	"context"
	"fmt"
	"log"

	"github.com/moe/moe/experts/cpu"
	"github.com/moe/moe/parallel"
	"github.com/moe/moe/parallel/mpi"
)

// Each of the processes that mpirun starts joins the group, and then loads its share of layers as package parallel shows.
func Example() {
	ctx := context.Background()
	world, err := mpi.Open(ctx)
	if err != nil {
		log.Fatal(err)
	}
	dev, err := cpu.Open(cpu.Options{})
	if err != nil {
		log.Fatal(err)
	}
	group, err := parallel.Join(dev, world, parallel.Options{})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(world.Rank())
	fmt.Println(group.Close(), world.Close(ctx), dev.Close())
}
