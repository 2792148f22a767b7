// Package disk keeps as many of a checkpoint's experts in host memory as a budget allows, and reads the others when they are chosen.
//
// An expert that is in memory has a frame, which is anonymous memory. Reads go straight from the disk into frames and past
// the page cache, so the store knows exactly what it holds, and a failed read is an error and not a signal.
package disk

import (
	"container/heap"
	"errors"
	"fmt"
	"math"

	"github.com/dustin/go-humanize"
	"github.com/edsrzf/mmap-go"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/budget"
	"github.com/moe/moe/internal/mapped"
)

const (
	// maxWindow bounds the bytes that are read ahead of their use. They take the place of experts that could have stayed.
	maxWindow = 256 << 20
	// maxConverters bounds the experts that are converted at once. Each conversion is shared among all cores anyway.
	maxConverters = 4
)

// Expert is an expert whose weights come from files.
type Expert struct {
	stored experts.Expert
	layout

	frame  mmap.MMap       // nil while it is absent
	loaded *experts.Expert // views of the frame, once that is filled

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
	frame, source := 0, 0
	for _, e := range all {
		frame, source, most = max(frame, e.bytes), max(source, e.staging.bytes), most+e.bytes
	}
	return frame + source, most
}

// Stats counts the experts that a store has read, and their bytes.
type Stats struct{ Reads, Bytes int }

// Store holds the frames of some experts, which may be those of many layers. It is for one goroutine and one [Reading] at a time.
type Store struct {
	room, used int // bytes of frames
	window     int
	kept       idleHeap // the experts in memory that no reading holds, but for the passing ones
	passing    idleHeap
	clock      clock
	stats      Stats

	filler *filler
}

// NewStore returns an empty store for the experts of so many layers.
func NewStore(all []*Expert, layers, bytes int) (*Store, error) {
	least, _ := Need(all)
	if bytes < least {
		return nil, fmt.Errorf("the budget is %s of host memory, and reading one expert needs %s (%d bytes)",
			humanize.IBytes(uint64(max(bytes, 0))), humanize.IBytes(uint64(least)), least)
	}
	source := 0
	for _, e := range all {
		source = max(source, e.staging.bytes)
	}
	converters := min(max(bytes/4/least, 1), maxConverters)
	s := &Store{room: bytes - converters*source, clock: clock{layers: layers}, filler: newFiller(converters)}
	s.window = min(s.room/4, maxWindow)
	return s, nil
}

// Stats returns the counts so far.
func (s *Store) Stats() Stats { return s.stats }

// Close frees the frames.
func (s *Store) Close() error {
	err := s.filler.close()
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
func (e *Expert) evict() (frame mmap.MMap) {
	frame, e.frame, e.loaded = e.frame, nil, nil
	return frame
}

func (s *Store) free(frame mmap.MMap) error {
	s.used -= len(frame)
	return frame.Unmap()
}

// allocate returns a frame of at least so many bytes, and whether another expert made room for it. It evicts those that victim
// gives it, and returns no frame if they are too few.
func (s *Store) allocate(bytes int, victim func() *Expert) (frame mmap.MMap, displaced bool, err error) {
	for {
		if s.used+bytes <= s.room {
			// The spare sectors let the frame take any expert of this size, wherever in their sectors its tensors start.
			size := min(bytes+wholeSectors(min(bytes/256, 9*mapped.Sector)), (s.room-s.used)/mapped.Sector*mapped.Sector)
			if err = budget.Host(size); err == nil {
				frame, err = mapped.Anonymous(size)
			}
			if err == nil || s.used < bytes {
				s.used += len(frame)
				return frame, displaced, err
			}
			s.room = s.used // the rest of the process has taken the memory, so the store makes do with what it has
		}
		loser := victim()
		if loser == nil {
			return nil, displaced, nil
		}
		// New memory costs about as much as a fast disk's read, so a frame that is somewhat too large is used again.
		if frame, displaced = loser.evict(), true; bytes <= len(frame) && len(frame) <= bytes+bytes/4 {
			return frame, true, nil
		}
		if err := s.free(frame); err != nil {
			return nil, true, err
		}
	}
}
