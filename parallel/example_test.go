package parallel_test

import (
	"context"
	"fmt"
	"log"

	"golang.org/x/sync/errgroup"

	"github.com/moe/moe"
	"github.com/moe/moe/experts"
	"github.com/moe/moe/experts/reference"
	"github.com/moe/moe/models"
	"github.com/moe/moe/parallel"
)

// channels is a transport between goroutines. Programs take one from package mpi or nccl.
type channels struct {
	rank  int
	pipes [][]chan experts.Buffer // by sender and receiver
}

func connect(ranks int) (all []parallel.Transport) {
	pipes := make([][]chan experts.Buffer, ranks)
	for rank := range pipes {
		for range ranks {
			pipes[rank] = append(pipes[rank], make(chan experts.Buffer, 32))
		}
		all = append(all, channels{rank, pipes})
	}
	return all
}

func (c channels) Rank() (rank, ranks int) { return c.rank, len(c.pipes) }

func (c channels) Exchange(ctx context.Context, s *experts.Stream, sends, receives []parallel.Message) error {
	for _, m := range sends {
		data, err := s.Download(m.Data)
		if err != nil {
			return err
		}
		c.pipes[c.rank][m.Peer] <- data
	}
	for _, m := range receives {
		select {
		case data := <-c.pipes[m.Peer][c.rank]:
			if err := s.Copy(m.Data, data); err != nil {
				return err
			}
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	return nil
}

// Two ranks hold four of LongCat's eight experts each. The first has three tokens, and the second none.
func Example() {
	model, err := models.Open("../testdata/models/longcat_flash", models.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer model.Close()
	spec, err := model.Layer(model.First())
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(parallel.Even(spec, 2))

	var ranks errgroup.Group
	results := make([]*moe.Result, 2)
	for rank, transport := range connect(2) {
		ranks.Go(func() error {
			dev := reference.Open()
			defer dev.Close()
			group, err := parallel.Join(dev, transport, parallel.Options{})
			if err != nil {
				return err
			}
			defer group.Close()
			layer, err := group.Load(spec, nil)
			if err != nil {
				return err
			}
			defer layer.Close()
			results[rank], err = layer.Run(context.Background(), moe.Input{X: make([]float32, 3*(1-rank)*spec.Hidden)})
			return err
		})
	}
	if err := ranks.Wait(); err != nil {
		log.Fatal(err)
	}
	fmt.Println(results[0].Tokens, results[1].Tokens)
	// Output:
	// [0 0 0 0 1 1 1 1 -1 -1 -1 -1] <nil>
	// 3 0
}

// A server loads each layer once, with a small bound for decoding and none for prompts.
func ExampleGroup_LoadBounded() {
	model, err := models.Open("../testdata/models/longcat_flash", models.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer model.Close()
	spec, err := model.Layer(model.First())
	if err != nil {
		log.Fatal(err)
	}
	ctx, dev := context.Background(), reference.Open()
	defer dev.Close()
	group, err := parallel.Join(dev, connect(1)[0], parallel.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer group.Close()
	layers, err := group.LoadBounded(ctx, spec, nil,
		parallel.Bound{Tokens: 64, Type: experts.BF16}, // decoding
		parallel.Bound{}) // prompts: no bound
	if err != nil {
		log.Fatal(err)
	}
	for _, layer := range layers {
		_, err := layer.Run(ctx, moe.Input{X: make([]float32, 65*spec.Hidden)})
		fmt.Println(err, layer.Close())
	}
	// Output:
	// forward: the batch has 65 tokens, but the layer was loaded with a bound of 64 <nil>
	// <nil> <nil>
}
