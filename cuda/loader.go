package cuda

import (
	"errors"

	"github.com/moe/moe/cuda/driver"
)

// loader copies constant data to the GPU. After its first failure it does nothing.
type loader struct {
	queue
	blocks  blocks
	passing blocks // needed only while loading
}

// load runs fill, waits for its copies and returns their memory. On failure it leaves none behind.
func (b *backend) load(fill func(l *loader)) (blocks, error) {
	stream, err := b.gpu.NewStream()
	if err != nil {
		return nil, err
	}
	l := &loader{queue: queue{backend: b, stream: stream}}
	fill(l)
	if err := errors.Join(l.err, b.gpu.SyncStream(stream), b.gpu.DestroyStream(stream), l.passing.Close()); err != nil {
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
