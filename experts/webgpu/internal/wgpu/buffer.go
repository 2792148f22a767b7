package wgpu

import (
	"cmp"
	"errors"
	"unsafe"
)

// maxStaged bounds the memory in which the library holds written data until the device has taken it.
const maxStaged = 128 << 20

// Buffer is device memory that starts as zeros.
type Buffer struct {
	handle handle // 0 once released
	size   int
}

// NewBuffer returns a storage buffer. Its size is a multiple of 4, and within the adapter's limit.
func (d *Device) NewBuffer(size int) (b *Buffer, err error) {
	err = d.do(func() (err error) {
		const usage = usageStorage | usageCopySrc | usageCopyDst
		b, err = d.newBuffer(size, usage)
		if errors.Is(err, ErrOutOfMemory) && d.wait() == nil { // queued work may have held on to released buffers
			b, err = d.newBuffer(size, usage)
		}
		return err
	})
	return b, err
}

func (d *Device) newBuffer(size int, usage uint64) (*Buffer, error) {
	b := &Buffer{lib.DeviceCreateBuffer(d.handle, &bufferDescriptor{usage: usage, size: uint64(size)}), size}
	if err := d.check(); err != nil {
		d.release(b)
		return nil, err
	}
	d.buffers[b] = true
	return b, nil
}

// Release frees a buffer once the work that was submitted is done with it.
func (d *Device) Release(b *Buffer) {
	d.lock.Lock()
	defer d.lock.Unlock()
	d.release(b)
}

func (d *Device) release(b *Buffer) {
	if b != nil && b.handle != 0 {
		lib.BufferRelease(b.handle)
		b.handle = 0
		delete(d.buffers, b)
	}
}

// Write copies data, whose offset and length are multiples of 4, to a buffer. It is done with data when it returns.
func (d *Device) Write(b *Buffer, offset int, data []byte) error {
	return d.do(func() error { return d.write(b, offset, data) })
}

func (d *Device) write(b *Buffer, offset int, data []byte) error {
	if b.handle == 0 {
		return ErrReleased
	}
	if d.staged > maxStaged {
		if err := d.wait(); err != nil {
			return err
		}
	}
	d.staged += max(len(data), Alignment)
	lib.QueueWriteBuffer(d.queue, b.handle, uint64(offset), unsafe.SliceData(data), uintptr(len(data)))
	return d.checkVital()
}

// Read waits for the queue, and lends use a copy of part of a buffer. Offset and size are multiples of 4.
func (d *Device) Read(b *Buffer, offset, size int, use func([]byte)) error {
	return d.do(func() (err error) {
		if b.handle == 0 {
			return ErrReleased
		}
		if d.readback == nil || d.readback.size < size {
			d.release(d.readback)
			if d.readback, err = d.newBuffer(max(size, 1<<20), usageMapRead|usageCopyDst); err != nil {
				return err
			}
		}
		host := d.readback.handle
		if err := d.submit(func(encoder handle) {
			lib.CommandEncoderCopyBufferToBuffer(encoder, b.handle, uint64(offset), host, 0, uint64(size))
		}); err != nil {
			return err
		}
		d.mapped = false
		lib.BufferMapAsync(host, mapRead, 0, uintptr(size), d.callback(callbacks().mapped))
		if err := d.drain(); err != nil || !d.mapped {
			return cmp.Or(err, errors.New("wgpu-native could not map a buffer for reading"))
		}
		use(unsafe.Slice(lib.BufferGetConstMappedRange(host, 0, uintptr(size)), size))
		lib.BufferUnmap(host)
		return d.check()
	})
}
