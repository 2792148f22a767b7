// Package disk keeps as many of a checkpoint's experts in host memory as a budget allows, and reads the others when they are chosen.
//
// An expert that is in memory has a frame, which is anonymous memory. Reads go straight from the disk into frames and past
// the page cache, so the store knows exactly what it holds, and a failed read is an error and not a signal.
package disk

import (
	"cmp"
	"container/heap"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/dustin/go-humanize"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/budget"
	"github.com/moe/moe/internal/mapped"
)

const (
	// maxWindow bounds the bytes that are read ahead of their use. They take the place of experts that could have stayed.
	maxWindow = 256 << 20
	// maxConverters bounds the experts that are converted at once. Each conversion is shared among all cores anyway.
	maxConverters = 4
	// slabBytes is the most memory that is mapped at once, unless one frame is larger.
	slabBytes = 256 << 20
)

// Expert is an expert whose weights come from files.
type Expert struct {
	stored experts.Expert
	layout

	frameBytes int             // see sizeFrames
	frame      []byte          // nil while it is absent
	loaded     *experts.Expert // views of the frame, once that is filled

	demand  float64 // see policy.go
	passing bool    // it is the first to lose its frame, whatever its demand
	index   int     // in the heap of idle experts that it is in
}

// NewExpert returns nil if none of the weights come from a file. It reads none of them.
func NewExpert(weights experts.Expert) *Expert {
	e := &Expert{stored: weights, layout: newLayout(buffersOf(&weights)), demand: math.Inf(-1)}
	if e.bytes == 0 {
		return nil
	}
	return e
}

// Need returns the smallest budget under which the experts can run, and the bytes that all of them take.
func Need(all []*Expert) (least, most int) {
	frame := 0
	for _, e := range all {
		frame, most = max(frame, e.bytes), most+e.bytes
	}
	return frame + largestSource(all), most
}

// largestSource returns the most bytes that converting one of the experts reads.
func largestSource(all []*Expert) (bytes int) {
	for _, e := range all {
		bytes = max(bytes, e.staging.bytes)
	}
	return bytes
}

// Stats counts the experts that a store has read, and their bytes.
type Stats struct{ Reads, Bytes int }

// Store holds the frames of some experts, which may be those of many layers. It is for one goroutine and one [Reading] at a time.
type Store struct {
	most, used int // bytes of frames
	room       int // is less than most while the rest of the process has taken that memory
	window     int
	kept       idleHeap // the experts in memory that no reading holds, but for the passing ones
	passing    idleHeap
	clock      clock
	stats      Stats

	slabs  mapped.Slabs
	filler *filler
}

// NewStore returns an empty store for the experts of so many layers.
func NewStore(all []*Expert, layers, bytes int) (*Store, error) {
	least, _ := Need(all)
	if bytes < least {
		return nil, fmt.Errorf("the budget is %s of host memory, and reading one expert needs %s (%d bytes)",
			humanize.IBytes(uint64(max(bytes, 0))), humanize.IBytes(uint64(least)), least)
	}
	source := largestSource(all)
	converters := min(max(bytes/2/least, 1), maxConverters) // with only one, the disk stands still during each conversion
	filler, err := newFiller(converters, source)
	if err != nil {
		return nil, err
	}
	sizeFrames(all)
	room := bytes - converters*source
	return &Store{most: room, room: room, window: min(room/4, maxWindow), clock: clock{layers: layers}, filler: filler}, nil
}

// sizeFrames gives experts of similar sizes frames of one size, so that each can take over the frame of another.
// New memory costs about as much as a fast disk's read.
func sizeFrames(all []*Expert) {
	size := math.MaxInt
	for _, e := range slices.SortedFunc(slices.Values(all), func(a, b *Expert) int { return cmp.Compare(b.bytes, a.bytes) }) {
		if size-e.bytes > e.bytes/4 {
			size = e.bytes
		}
		e.frameBytes = size
	}
}

// Stats returns the counts so far.
func (s *Store) Stats() Stats { return s.stats }

// Close frees the frames.
func (s *Store) Close() error {
	err := errors.Join(s.filler.close(), s.slabs.Close())
	for e := s.popVictim(); e != nil; e = s.popVictim() {
		err = errors.Join(err, s.free(e.evict()))
	}
	return err
}

func (s *Store) heapOf(e *Expert) *idleHeap {
	if e.passing {
		return &s.passing
	}
	return &s.kept
}

// popVictim returns the idle expert that is to lose its frame first, or nil.
func (s *Store) popVictim() *Expert {
	for _, idle := range [...]*idleHeap{&s.passing, &s.kept} {
		if idle.Len() > 0 {
			return heap.Pop(idle).(*Expert)
		}
	}
	return nil
}

// evict takes an expert's frame.
func (e *Expert) evict() (frame []byte) {
	frame, e.frame, e.loaded = e.frame, nil, nil
	return frame
}

func (s *Store) free(frame []byte) error {
	s.used -= len(frame)
	return s.slabs.Free(frame)
}

// allocate returns a frame of so many bytes, and whether another expert made room for it. It evicts those that victim
// gives it, and returns no frame if they are too few.
func (s *Store) allocate(bytes int, victim func() *Expert) (frame []byte, displaced bool, err error) {
	for {
		if s.used+bytes <= s.room {
			if err = budget.Host(bytes); err == nil {
				frame, err = s.slabs.Take(bytes, max(min(s.room-s.used, slabBytes)/bytes, 1))
			}
			if err == nil || s.used < bytes {
				s.used += len(frame)
				return frame, displaced, err
			}
			s.room = s.used // the rest of the process has taken the memory, so this reading makes do with what the store has
		}
		loser := victim()
		if loser == nil {
			return nil, displaced, nil
		}
		if frame, displaced = loser.evict(), true; len(frame) == bytes {
			return frame, true, nil
		}
		if err := s.free(frame); err != nil {
			return nil, true, err
		}
	}
}
