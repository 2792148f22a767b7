package cuda

import (
	"errors"

	"github.com/moe/moe/cuda/driver"
)

// loader copies constant data to the GPU. After its first failure it does nothing.
type loader struct {
	issuer
	err       error
	blocks    blocks
	temporary blocks // needed only while loading
	// spreadScales says that some MXFP4 matrix has too wide a range for the kernels for FP8 activations.
	spreadScales bool
}

// load runs fill on a stream of its own, waits for the copies and returns their memory. On failure it leaves none behind.
func (b *backend) load(fill func(l *loader)) (blocks, error) {
	stream, err := b.gpu.NewStream()
	if err != nil {
		return nil, err
	}
	l := &loader{issuer: b.issuer(stream)}
	fill(l)
	if err := errors.Join(l.err, b.gpu.SyncStream(stream), b.gpu.DestroyStream(stream), l.temporary.Close()); err != nil {
		return nil, errors.Join(err, l.blocks.Close())
	}
	return l.blocks, nil
}

// alloc adds a block to a list.
func (l *loader) alloc(list *blocks, bytes int) pointer {
	if l.err != nil {
		return 0
	}
	block, err := l.backend.alloc(bytes)
	if l.err = err; err != nil {
		return 0
	}
	*list = append(*list, block)
	return block.pointer
}

// upload returns a copy of the values on the GPU, or 0 if there are none.
func upload[T any](l *loader, values []T) pointer {
	data := bytesOf(values)
	return l.put(l.alloc(&l.blocks, len(data)), data)
}

// put copies data to an address, and returns that; or 0 if there is no data.
func (l *loader) put(to pointer, data []byte) pointer {
	if l.err != nil || len(data) == 0 {
		return 0
	}
	l.err = l.backend.gpu.Upload(l.stream, to, data, driver.Rows{Count: 1, Bytes: len(data)})
	return to
}

// launchNow puts one kernel on the loader's stream.
func launchNow[P any](l *loader, k *kernel, g grid, params *P) {
	if l.err == nil {
		add(&l.schedule, k, g, params)
		l.err = l.issue(false)
	}
}

// allocZeros returns a block that is already filled with zeros, and uses no stream of the program's.
func (b *backend) allocZeros(bytes int) (*memory, error) {
	loaded, err := b.load(func(l *loader) {
		if p := l.alloc(&l.blocks, bytes); l.err == nil {
			l.err = b.gpu.MemsetAsync(l.stream, p, 0, bytes)
		}
	})
	if err != nil {
		return nil, err
	}
	return loaded[0], nil
}
