package cpu

import (
	"context"
	"fmt"
	"unsafe"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/experts/cpu/internal/simd"
	"github.com/moe/moe/experts/internal/host"
	"github.com/moe/moe/internal/budget"
)

// chunkBytes bounds the rows of scratch that an operation uses. A larger batch runs a chunk of tokens at a time.
// Where memory is short the bound falls, but not below leastChunkBytes, since each chunk reads its experts' weights again.
const chunkBytes, leastChunkBytes = 128 << 20, 8 << 20

// queue holds the scratch memory and the arguments of the operation in progress, whose steps its threads share.
type queue struct {
	host.Queue
	level      *simd.Level
	chunkBytes int
	granted    int       // the largest chunk, in bytes, for which the host has had room
	paths      [2]string // without and with decoding
	seats      []seat
	step       func(q *queue, s *seat, item int)
	callStep   func(seat, item int) // calls step; a closure for each step would be allocated in each call

	product host.Product
	routing host.Routing
	borrowed

	first   int // token of the chunk
	work    workList
	ids     []int32    // the chunk's slots, as the work list takes them
	x, h    simd.Input // by token, and by place
	y       simd.Input // by place: logits, or the results of experts
	adapted [projectionCount]adaptedInputs
	gates   []float32 // by token: the weight of the shared expert
}

// borrowed is what the queue refers to only during an operation.
type borrowed struct {
	weights *weights
	layer   *fusedLayer
	hidden  int
	adding  bool
}

// seat is the scratch memory of one thread.
type seat struct {
	simd.Scratch
	out    [simd.MaxGroup * simd.MaxPanel]float32
	places [simd.MaxGroup]int32
}

// outputs returns room for the products of a panel with a group, and their stride.
func (s *seat) outputs(rows int) ([]float32, int) { return s.out[:], simd.Padded(rows) }

func (b *backend) NewQueue() (experts.Queue, error) {
	q := &queue{Queue: b.BaseQueue(), level: b.level, chunkBytes: chunkBytes, paths: [2]string{"cpu/" + b.level.Name, "cpu/" + b.level.Name + "-decoded"}}
	if err := budget.Host(q.Threads, int(unsafe.Sizeof(seat{}))); err != nil {
		return nil, fmt.Errorf("a stream of %d threads: %w", q.Threads, err)
	}
	q.seats, q.h.Activated = make([]seat, q.Threads), true
	q.callStep = func(seat, item int) { q.step(q, &q.seats[seat], item) }
	return q, nil
}

// run shares the items of a step among the threads.
func (q *queue) run(ctx context.Context, items int, step func(q *queue, s *seat, item int)) error {
	q.step = step
	return q.Run(ctx, items, q.callStep)
}

// chunks divides tokens evenly into as few chunks as hold so many floats for each, and as the host has room for.
// It calls reserve, which allocates the scratch for a chunk of that size.
func (q *queue) chunks(tokens, floats int, reserve func(size int)) (size int, err error) {
	for {
		most := max(q.chunkBytes/4/max(floats, 1), 1)
		count := (tokens + most - 1) / most
		size = (tokens + count - 1) / count
		bytes := 4 * size * floats
		if bytes <= q.granted {
			reserve(size)
			return size, nil
		}
		switch err := budget.Hold(func() { reserve(size) }, 2, bytes); { // a row may also be kept as integers, with their remainders
		case err == nil:
			q.granted = bytes
			return size, nil
		case q.chunkBytes <= leastChunkBytes:
			return 0, fmt.Errorf("scratch for %d tokens: %w", size, err)
		default:
			q.chunkBytes /= 2
		}
	}
}

func (q *queue) ran(decoded bool) {
	if q.Report.Path = q.paths[0]; decoded {
		q.Report.Path = q.paths[1]
	}
}

func (q *queue) release() {
	q.product.Release()
	q.routing.Release()
	q.borrowed, q.work.matrices = borrowed{}, nil
}

// multiply writes the products of one item with the rows of an input to y.
func (q *queue) multiply(s *seat, item int, in *simd.Input) {
	g, panel := q.work.item(item)
	panel.Multiply(&s.Scratch, q.y.Values[g.lo*q.y.Stride+panel.First:], q.y.Stride, in, q.work.inputs[g.lo:g.hi], q.work.after(item))
}
