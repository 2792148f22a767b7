package moe

import (
	"maps"
	"sync"
	"weak"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/compose"
)

// streamPool keeps streams between calls of [Layer.Run], since a new stream must allocate its scratch memory again.
// All the layers of a device share one pool, so a model needs no more scratch memory than its largest layer.
type streamPool struct {
	device *experts.Device
	layers int // that use the pool; guarded by pools

	mutex sync.Mutex
	idle  []*experts.Stream
	busy  int
}

var pools = struct {
	sync.Mutex
	// Both sides are weak, so that a layer that is dropped without Close is still collected.
	byDevice map[weak.Pointer[experts.Device]]weak.Pointer[streamPool]
}{byDevice: map[weak.Pointer[experts.Device]]weak.Pointer[streamPool]{}}

// joinPool returns the pool of a device, which the caller must close.
func joinPool(dev *experts.Device) *streamPool {
	pools.Lock()
	defer pools.Unlock()
	maps.DeleteFunc(pools.byDevice, func(_ weak.Pointer[experts.Device], p weak.Pointer[streamPool]) bool { return p.Value() == nil })
	p := pools.byDevice[weak.Make(dev)].Value()
	if p == nil {
		p = &streamPool{device: dev}
		pools.byDevice[weak.Make(dev)] = weak.Make(p)
	}
	p.layers++
	return p
}

func (p *streamPool) take() (s *experts.Stream, err error) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	if last := len(p.idle) - 1; last >= 0 {
		s, p.idle[last], p.idle = p.idle[last], nil, p.idle[:last]
	} else if s, err = p.device.NewStream(); err != nil {
		return nil, err
	}
	p.busy++
	return s, nil
}

// put takes a stream back. The pool keeps one idle stream more than are busy, so steady callers reuse their streams,
// and the memory of a burst is released as it ends.
func (p *streamPool) put(s *experts.Stream) error {
	p.mutex.Lock()
	p.busy--
	p.idle = append(p.idle, s)
	spare := p.trim(p.busy + 1)
	p.mutex.Unlock()
	return spare.Close()
}

// trim removes and returns the idle streams past the first so many. The caller holds the mutex.
func (p *streamPool) trim(keep int) (spare compose.Closers) {
	for last := len(p.idle) - 1; last >= keep; last-- {
		spare = append(spare, p.idle[last].Close)
		p.idle[last], p.idle = nil, p.idle[:last]
	}
	return spare
}

// Close ends one layer's use of the pool. The last layer's releases the streams.
func (p *streamPool) Close() error {
	pools.Lock()
	defer pools.Unlock()
	if p.layers--; p.layers > 0 {
		return nil
	}
	p.mutex.Lock()
	defer p.mutex.Unlock()
	spare := p.trim(0)
	return spare.Close()
}
