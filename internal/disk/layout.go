package disk

import (
	"cmp"
	"slices"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/mapped"
)

// layout says how some buffers of a checkpoint lie in a frame.
type layout struct {
	packing             // of the frame
	staging     packing // of what the conversions read
	conversions []conversion
	views       []view
	files       mapped.Files
}

// packing is ranges of files in a block of memory.
type packing struct {
	extents []extent
	bytes   int
}

// extent is a range of a file, and its place in a block. All three numbers are whole sectors.
type extent struct {
	file               *mapped.File
	offset, length, at int
}

// conversion is weights that the checkpoint stores in another layout.
type conversion struct {
	mapped.Derived
	at      int   // in the frame
	sources []int // their places in the staging block
}

// view is the place in the frame of the buffer with an index.
type view struct{ index, at int }

// inNoFile is the place of bytes that need no reading.
const inNoFile = -1

// paddedBytes returns the size of a matrix with the gap after its last row.
func paddedBytes(b experts.Buffer) int { return b.Type().Bytes(b.Dim(0) * b.Stride(0)) }

// newLayout leaves out the buffers that come from no file. It reads no weights.
func newLayout(buffers []*experts.Buffer) (l layout) {
	direct, counts := make([][]byte, len(buffers)), make([]int, len(buffers))
	var sources [][]byte
	for i, b := range buffers {
		memory, _ := b.Memory()
		if derived, ok := memory.(mapped.Derived); ok {
			own := derived.Sources()
			sources, counts[i] = append(sources, own...), len(own)
		} else if b.OnHost() {
			direct[i], _ = b.Bytes() // memory that was closed is in no file, and its user reports it
		}
	}
	places, staged := l.pack(&l.packing, direct), l.pack(&l.staging, sources)
	for i, b := range buffers {
		if own := staged[:counts[i]]; len(own) > 0 && slices.Max(own) != inNoFile {
			memory, offset := b.Memory()
			l.conversions = append(l.conversions, conversion{memory.(mapped.Derived), l.bytes, own})
			places[i], l.bytes = l.bytes+offset, l.bytes+mapped.WholeSectors(memory.Size())
		}
		if staged = staged[counts[i]:]; places[i] != inNoFile {
			l.views = append(l.views, view{i, places[i]})
			l.bytes = max(l.bytes, mapped.WholeSectors(places[i]+paddedBytes(*b)))
		}
	}
	return l
}

// pack returns the place in a block of each part of a file. Parts that touch, such as a gate and an up that are one tensor, become one extent.
func (l *layout) pack(block *packing, parts [][]byte) (places []int) {
	type located struct {
		index int
		extent
	}
	var list []located
	for i, part := range parts {
		if file := mapped.Holding(part); file != nil {
			list, l.files = append(list, located{i, extent{file: file, offset: file.Offset(part), length: len(part)}}), l.files.With(file)
		}
	}
	slices.SortFunc(list, func(a, b located) int {
		return cmp.Or(cmp.Compare(slices.Index(l.files, a.file), slices.Index(l.files, b.file)), cmp.Compare(a.offset, b.offset))
	})
	places = slices.Repeat([]int{inNoFile}, len(parts))
	var last *extent
	for _, p := range list {
		if start := p.offset / mapped.Sector * mapped.Sector; last == nil || last.file != p.file || last.offset+last.length < start {
			block.extents = append(block.extents, extent{file: p.file, offset: start, at: block.bytes})
			last = &block.extents[len(block.extents)-1]
		}
		last.length = max(last.length, mapped.WholeSectors(p.offset+p.length)-last.offset)
		places[p.index], block.bytes = last.at+p.offset-last.offset, last.at+last.length
	}
	return places
}

// convert computes the converted parts of a frame, once their sources have been read into a staging block.
func (l *layout) convert(frame, staging []byte) {
	for _, c := range l.conversions {
		sources := c.Sources()
		for i, at := range c.sources {
			if at != inNoFile {
				sources[i] = staging[at:][:len(sources[i])]
			}
		}
		c.Derive(frame[c.at:], sources)
	}
}

// point makes the buffers views of a frame.
func (l *layout) point(buffers []*experts.Buffer, frame []byte) error {
	for _, v := range l.views {
		b := buffers[v.index]
		padded, err := experts.WrapBytes(b.Type(), frame[v.at:][:paddedBytes(*b)], b.Dim(0), b.Stride(0))
		if err == nil {
			*b, err = padded.Slice(1, 0, b.Dim(1))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// buffersOf returns the buffers of an expert that are streamed. Biases, orders of inputs and low-rank updates are small, and stay in memory.
func buffersOf(e *experts.Expert) (all []*experts.Buffer) {
	for _, m := range [...]*experts.Matrix{&e.Gate, &e.Up, &e.Down} {
		all = append(all, &m.Weights, &m.Scales, &m.Offsets)
	}
	return all
}
