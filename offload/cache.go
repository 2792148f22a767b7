// Package offload runs layers whose experts outgrow a GPU's memory, or the host's.
//
// The layers of a model share one budget. Their routers, shared experts, norms and latent projections stay on the GPU, and the rest of the budget
// is a cache of the experts that are most in demand. For a few tokens, the CPU computes the absent experts while the GPU
// computes the others; the GPU also takes those that the cache uploads, if they arrive sooner. For many, the absent
// experts that the batch uses pass through the cache in waves, each uploaded while the one before it is computed.
//
// An offloaded layer is an ordinary [moe.Layer], with three differences. A call waits for the router's choice, so it
// cannot be captured in a graph. Calls on the layers of one cache run one after the other. And the last bits of a result
// depend on where each expert was computed, so it refuses BatchInvariant. A layer whose experts all stay on the GPU has none of these.
//
// Experts that outgrow host memory are streamed from the checkpoint's files, on a CPU device as well as behind a GPU. The layers
// share a second budget for that. A call reads only the absent experts that it has chosen, each while those before it are computed.
package offload

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/moe/moe"
	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/compose"
	"github.com/moe/moe/internal/disk"
	"github.com/moe/moe/internal/paging"
)

// Options configures a cache. The zero value fits it to the machine.
type Options struct {
	// Memory is the most bytes of the GPU that the layers take, beside what a stream needs for its batches.
	// 0 means what is free, less a tenth of that or 4 GiB, whichever is smaller.
	Memory int
	// HostMemory is the most bytes of host memory that the routed experts take, pinned copies included. Those that do not fit are read
	// from the checkpoint when they are chosen. Weights that come from no file, and what a batch needs, are not counted.
	// 0 means no bound if the experts fit what the process can still use, and otherwise half of that. A negative number means no bound.
	HostMemory int
	// Pinned is the most bytes of host memory for pinned copies of experts, which upload several times faster than
	// the weights themselves. 0 means half of what the process can still use, within the limits of its container,
	// or as much of that as the system will pin; but none while experts are streamed from disk. A negative number means none.
	Pinned int
	// Place, if set, is asked once about each expert that has weights. layer counts the descriptions given to [New].
	Place func(layer, id int) Place
	// Loaded, if set, is called as [New] finishes each layer, to show progress.
	Loaded func(layer int)

	// CPU is the host device that computes absent experts. It must outlive the cache. Nil means one of the cache's own.
	CPU *experts.Device
	// CPUTokens is the largest batch whose absent experts the CPU computes; those of larger ones are uploaded.
	// 0 means 16, and a negative number none.
	CPUTokens int
}

const defaultCPUTokens = 16

// Place says where an expert is computed.
type Place int

// The places.
const (
	Cached Place = iota // wherever the cache finds best
	OnGPU               // always on the GPU, out of the budget
	OnCPU               // always on the CPU
)

// Stats counts what the offloaded layers of a cache have done. Layers that are wholly on the device count nothing.
type Stats struct {
	// Hits and Misses are the slots whose expert was, and was not, in the device's memory when the call began.
	// Skipped and identity slots are neither, nor are those of shared experts.
	Hits, Misses int
	// CPUSlots is the misses that the CPU computed.
	CPUSlots int
	// Uploads and UploadedBytes are the experts that were sent to the GPU after loading.
	Uploads, UploadedBytes int
	// Reads and ReadBytes are the experts that were read from disk after loading, and their size in memory.
	Reads, ReadBytes int
}

// HitRate returns the share of the slots that were hits, or 1 if there were none.
func (s Stats) HitRate() float64 {
	if s.Misses == 0 {
		return 1
	}
	return float64(s.Hits) / float64(s.Hits+s.Misses)
}

// Cache is the layers of a model under one budget. It and they are safe for concurrent use.
type Cache struct {
	device        *experts.Device
	backend       paging.Backend
	layers        []*moe.Layer
	room, experts int
	cpuTokens     int

	store        *disk.Store // nil unless experts are streamed from disk
	hostMemory   int
	hostShare    float64 // of the experts, that hostMemory has room for
	loadingReads disk.Stats

	mutex   sync.Mutex // held during every call of an offloaded layer
	stats   Stats
	demand  demand
	pace    pace
	uploads *experts.Stream
	staging experts.Buffer // the room that storing an expert needs
	workspace
	owned compose.Closers
}

// New loads the layers of a model on a device. If they fit the budget, each is just what [moe.New] returns. Otherwise
// the experts must be in host memory, such as a mapped checkpoint, and the cache borrows them until it is closed.
//
// Experts with a norm, a low-rank update or an order of inputs of their own cannot move. Unless their layer stays on the GPU
// as a whole, the CPU computes them all.
//
// Only cuda can offload. On another device Memory and Place are [errors.ErrUnsupported], and the layers are loaded whole, unless
// that is a host device and they outgrow HostMemory.
func New(dev *experts.Device, specs []experts.Spec, options Options) (*Cache, error) {
	c := &Cache{device: dev, cpuTokens: cmp.Or(options.CPUTokens, defaultCPUTokens)}
	if err := c.load(specs, options); err != nil {
		return nil, errors.Join(err, c.Close())
	}
	return c, nil
}

// Need returns the least and the most bytes of a device that the layers can use: with no routed expert on it, and with all.
func Need(dev *experts.Device, specs []experts.Spec) (least, most int, err error) {
	backend, err := pagingOf(dev)
	if err != nil {
		return 0, 0, err
	}
	plans, err := lower(specs)
	if err != nil {
		return 0, 0, err
	}
	a, err := newAllotment(dev, backend, plans, nil)
	if err != nil {
		return 0, 0, err
	}
	return a.least, a.most, nil
}

func pagingOf(dev *experts.Device) (paging.Backend, error) {
	backend, ok := dev.Backend().(paging.Backend)
	if !ok {
		return nil, fmt.Errorf("offloading from %v: %w", dev, errors.ErrUnsupported)
	}
	return backend, nil
}

// Layers returns a layer for each description. Closing the cache closes them.
func (c *Cache) Layers() []*moe.Layer { return slices.Clone(c.layers) }

// Room returns how many routed experts the device has room for, and how many the layers have.
func (c *Cache) Room() (fit, all int) { return c.room, c.experts }

// HostMemory returns the budget under which experts are streamed from disk, or 0 if they are not.
func (c *Cache) HostMemory() int { return c.hostMemory }

// Stats returns the counts so far.
func (c *Cache) Stats() Stats {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	stats := c.stats
	if c.store != nil {
		all := c.store.Stats()
		stats.Reads, stats.ReadBytes = all.Reads-c.loadingReads.Reads, all.Bytes-c.loadingReads.Bytes
	}
	return stats
}

// Close waits for calls in progress, and releases the layers and the cache. The devices that it was given stay open.
func (c *Cache) Close() (err error) {
	if c == nil {
		return nil
	}
	for _, l := range c.layers {
		err = errors.Join(err, l.Close())
	}
	c.mutex.Lock()
	defer c.mutex.Unlock()
	return errors.Join(err, c.owned.Close())
}
