package disk

import (
	"cmp"
	"slices"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/mapped"
)

// layout says how some buffers of a checkpoint lie in a frame.
type layout struct {
	extents     []extent
	conversions []conversion
	sources     []source
	views       []view
	files       mapped.Files
	bytes       int // of the frame
	sourceBytes int // of the pages that the conversions read
}

// extent is a range of a file that is read as it is, and its place in the frame. All three numbers are whole sectors.
type extent struct {
	file               *mapped.File
	offset, length, at int
}

// conversion is weights that the checkpoint stores in another layout, and their place in the frame.
type conversion struct {
	mapped.Derived
	at int
}

// source is a part of a file that the conversions read.
type source struct {
	file *mapped.File
	part []byte
}

// view is the place in the frame of the buffer with an index.
type view struct{ index, at int }

func wholeSectors(bytes int) int { return (bytes + mapped.Sector - 1) / mapped.Sector * mapped.Sector }

// paddedBytes returns the size of a matrix with the gap after its last row.
func paddedBytes(b experts.Buffer) int { return b.Type().Bytes(b.Dim(0) * b.Stride(0)) }

// newLayout leaves out the buffers that come from no file. It reads no weights.
func newLayout(buffers []*experts.Buffer) (l layout) {
	type part struct {
		index int
		extent
	}
	var parts []part
	for i, b := range buffers {
		memory, offset := b.Memory()
		if b.Len() == 0 || !b.OnHost() {
			continue
		}
		if derived, ok := memory.(mapped.Derived); ok {
			l.addConversion(derived, memory.Size(), view{i, offset})
			continue
		}
		data, _ := b.Bytes() // memory that was closed is in no file, and its user reports it
		if file := mapped.Holding(data); file != nil {
			parts, l.files = append(parts, part{i, extent{file: file, offset: file.Offset(data), length: len(data)}}), l.files.With(file)
		}
	}
	// Parts that touch, such as a gate and an up that are one tensor, become one extent.
	slices.SortFunc(parts, func(a, b part) int {
		return cmp.Or(cmp.Compare(slices.Index(l.files, a.file), slices.Index(l.files, b.file)), cmp.Compare(a.offset, b.offset))
	})
	for _, p := range parts {
		start := p.offset / mapped.Sector * mapped.Sector
		if n := len(l.extents); n == 0 || l.extents[n-1].file != p.file || l.extents[n-1].offset+l.extents[n-1].length < start {
			l.extents = append(l.extents, extent{file: p.file, offset: start, at: l.bytes})
		}
		e := &l.extents[len(l.extents)-1]
		e.length = max(e.length, wholeSectors(p.offset+p.length)-e.offset)
		l.views, l.bytes = append(l.views, view{p.index, e.at + p.offset - e.offset}), e.at+e.length
	}
	for _, v := range l.views {
		l.bytes = max(l.bytes, wholeSectors(v.at+paddedBytes(*buffers[v.index])))
	}
	return l
}

// addConversion takes a view whose place counts from the start of the derived memory.
func (l *layout) addConversion(derived mapped.Derived, size int, v view) {
	onDisk := false
	for _, part := range derived.Sources() {
		file := mapped.Holding(part)
		onDisk = onDisk || file != nil
		// A gate and an up may come from one tensor.
		if file != nil && !slices.ContainsFunc(l.sources, func(s source) bool { return &s.part[0] == &part[0] && len(s.part) == len(part) }) {
			l.sources, l.files = append(l.sources, source{file, part}), l.files.With(file)
			l.sourceBytes += wholeSectors(len(part)) + mapped.Sector
		}
	}
	if onDisk {
		l.conversions, l.views = append(l.conversions, conversion{derived, l.bytes}), append(l.views, view{v.index, l.bytes + v.at})
		l.bytes += wholeSectors(size)
	}
}

// convert fills in the converted parts of a frame. Their sources pass through the page cache, and leave it again.
func (l *layout) convert(frame []byte) error {
	return l.files.Read(func() error {
		for _, s := range l.sources {
			s.file.Fetch(s.part)
		}
		defer l.dropSources(false)
		for _, c := range l.conversions {
			if err := c.Derive(frame[c.at:]); err != nil {
				return err
			}
		}
		return nil
	})
}

// dropEdges drops the pages that the sources share with their neighbours. It waits until no conversion runs,
// since one that missed a page would make the system read megabytes around it.
func (l *layout) dropEdges() {
	if len(l.conversions) > 0 {
		_ = l.files.Read(func() error { // a file that is closed has no pages left
			l.dropSources(true)
			return nil
		})
	}
}

func (l *layout) dropSources(edges bool) {
	for _, s := range l.sources {
		s.file.Drop(s.part, edges)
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
