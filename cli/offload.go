package cli

import (
	"errors"
	"fmt"

	"github.com/dustin/go-humanize"

	"github.com/moe/moe"
	"github.com/moe/moe/cli/internal/describe"
	"github.com/moe/moe/experts"
	"github.com/moe/moe/experts/cpu"
	"github.com/moe/moe/internal/budget"
	"github.com/moe/moe/offload"
)

// offloadFlags bound what a layer takes of the GPU and of the host.
type offloadFlags struct {
	GPUMemory  *budget.Size `group:"Device" help:"The most GPU memory for the layer, as bytes or as a share of the experts; the rest stay on the host (default: what is free)." name:"gpu-memory" placeholder:"SIZE"`
	HostMemory *budget.Size `group:"Device" help:"The most host memory for the experts, as bytes or as a share of them; the rest are read from disk when chosen (default: no bound if they fit)." placeholder:"SIZE"`
}

func errNoOffload(d *experts.Device) error {
	return fmt.Errorf("--gpu-memory needs a cuda device, not %v", d)
}

// fitted is a layer that takes no more memory than it may.
type fitted struct {
	*moe.Layer
	cache *offload.Cache
	host  *experts.Device
}

// fit loads a layer, and leaves on the host the experts for which the device has no room, and on disk those for which the host has none.
func (f offloadFlags) fit(c console, d *device, spec experts.Spec, threads uint16) (l fitted, err error) {
	// One call uploads an expert at most once, so a pinned copy would be made for nothing.
	specs, options := []experts.Spec{spec}, offload.Options{Pinned: -1}
	if f.GPUMemory != nil {
		least, most, err := offload.Need(d.Device, specs)
		if errors.Is(err, errors.ErrUnsupported) {
			err = errNoOffload(d.Device)
		}
		if err != nil {
			return l, err
		}
		options.Memory = f.GPUMemory.Between(least, most)
	}
	if f.HostMemory != nil {
		least, most, err := offload.HostNeed(specs)
		if err != nil {
			return l, err
		}
		options.HostMemory = f.HostMemory.Of(least, most)
	}
	if options.CPU, err = cpu.Open(cpu.Options{Threads: int(threads)}); err != nil {
		return l, err
	}
	defer d.loading(c, describe.Spec(spec).Bytes)()
	cache, err := offload.New(d.Device, specs, options)
	if err != nil {
		return l, errors.Join(err, options.CPU.Close())
	}
	return fitted{cache.Layers()[0], cache, options.CPU}, nil
}

func (l fitted) Close() error { return errors.Join(l.cache.Close(), l.host.Close()) }

// offloadUse is where the slots of an offloaded layer ran.
type offloadUse struct {
	Room     int `json:"room"`
	Experts  int `json:"experts"`
	Hits     int `json:"hits"`
	Misses   int `json:"misses"`
	CPUSlots int `json:"cpu_slots"`
	Uploads  int `json:"uploads"`
	// HostMemory is 0 unless experts were streamed from disk.
	HostMemory int `json:"host_memory"`
	Reads      int `json:"reads"`
	ReadBytes  int `json:"read_bytes"`
	onHost     bool
}

// use returns nil if all the experts fit.
func (l fitted) use() *offloadUse {
	room, all := l.cache.Room()
	if room == all && l.cache.HostMemory() == 0 {
		return nil
	}
	s := l.cache.Stats()
	return &offloadUse{room, all, s.Hits, s.Misses, s.CPUSlots, s.Uploads, l.cache.HostMemory(), s.Reads, s.ReadBytes, l.Device().OnHost()}
}

func (u *offloadUse) layout(p *page) {
	if u == nil {
		return
	}
	if !u.onHost && u.Room < u.Experts {
		p.row("offload", fmt.Sprintf("room for %d of %d experts: %d slots hit, %d ran on the CPU, and %d waited for an upload",
			u.Room, u.Experts, u.Hits, u.CPUSlots, u.Misses-u.CPUSlots))
	}
	if u.HostMemory > 0 {
		p.row("disk", fmt.Sprintf("read %d of %d experts (%s) within %s of host memory",
			u.Reads, u.Experts, humanize.IBytes(uint64(u.ReadBytes)), humanize.IBytes(uint64(u.HostMemory))))
	}
}
