package simd

import (
	"cmp"
	"slices"
	"unsafe"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/experts/internal/host"
)

const (
	// MaxPanel is the most rows that a panel has.
	MaxPanel = 256
	// panelBytes is about how much of the weights one thread takes at a time.
	panelBytes = 32 << 10
	// run is the most columns that are summed in one go, so that the error does not grow with their number.
	// A router's are fewer, since its logits decide near-ties.
	run, routerRun = 2048, 256
)

// Matrix is weights that are ready to multiply. It borrows them.
type Matrix struct {
	Rows, Cols int
	// Panel is how many rows Multiply should get at a time, a multiple of 16.
	Panel int

	buffers     [3]experts.Buffer
	kernel      *kernel
	typ         experts.Type // as the kernel sees it
	data        []byte
	stride, run int
	decode      func(dst []float32, row int) error // nil if the kernel reads data
	bias        []float32
}

// Load takes a valid matrix.
func (l *Level) Load(w experts.Matrix) (Matrix, error) {
	t := w.Weights.Type()
	m := Matrix{
		Rows: w.Weights.Dim(0), Cols: w.Weights.Dim(1), buffers: [...]experts.Buffer{w.Weights, w.Scales, w.Offsets},
		kernel: l.kernels[t], typ: t, stride: t.Bytes(w.Weights.Stride(0)), run: run, bias: slices.Clone(w.Bias),
	}
	var dataErr, decodeErr error
	if m.data, dataErr = w.Weights.Bytes(); m.kernel == nil || m.Cols%m.kernel.step != 0 {
		m.kernel, m.typ = l.decoded, experts.F32
		m.decode, decodeErr = w.RowDecoder()
	}
	m.Panel = min(Padded(1+(panelBytes-1)/max(m.typ.Bytes(m.Cols), 1)), MaxPanel)
	return m, cmp.Or(dataErr, decodeErr)
}

// LoadRouter takes a router's weights, [rows, H], and its bias.
func (l *Level) LoadRouter(weights, bias []float32, rows int) (Matrix, error) {
	w, err := experts.Wrap(weights, rows, len(weights)/rows)
	if err != nil {
		return Matrix{}, err
	}
	m, err := l.Load(experts.Matrix{Weights: w, Bias: bias})
	m.run = routerRun
	return m, err
}

// Forms returns the form of input that m takes.
func (m *Matrix) Forms() Forms { return 1 << m.kernel.layout }

// Decoded reports whether m has no kernel of its own.
func (m *Matrix) Decoded() bool { return m.decode != nil }

// Check reports memory that has been freed since m was loaded.
func (m *Matrix) Check() error {
	for i := range m.buffers {
		if b := &m.buffers[i]; !b.IsZero() {
			if _, err := b.Bytes(); err != nil {
				return err
			}
		}
	}
	return nil
}

// Panel is some rows of a matrix.
type Panel struct {
	*Matrix
	First, Count int
}

func (p Panel) bytes() []byte {
	if p.Matrix == nil || p.Cols == 0 {
		return nil
	}
	return p.data[p.First*p.stride : min((p.First+p.Count)*p.stride, len(p.data))]
}

// Scratch is the memory of one thread.
type Scratch struct {
	tile   tile
	floats []float32
	terms  []term
	spare  [maxTokens][maxRows]float32
}

// term is one row of input, and where its products go.
type term struct {
	x     []byte
	scale float32
	to    []float32
}

var zeros [MaxPanel]float32

// Multiply writes the products of the panel with the given rows of input, plus its bias, at every stride of out.
// Meanwhile it prefetches next, which may be the zero Panel.
func (p Panel) Multiply(s *Scratch, out []float32, stride int, in *Input, rows []int32, next Panel) {
	start, x := zeros[:p.Count], in.coded[p.kernel.layout]
	if p.bias != nil {
		start = p.bias[p.First:][:p.Count]
	}
	s.terms = s.terms[:0]
	for i, row := range rows {
		t := term{x.row(int(row)), 1, out[i*stride:][:p.Count]}
		if p.kernel.layout >= words {
			t.scale = in.scales[row][0]
		}
		if p.Cols == 0 {
			copy(t.to, start)
		}
		s.terms = append(s.terms, t)
	}
	p.sweep(s, start, next.bytes())
	if p.kernel.layout >= words && p.Cols > 0 {
		s.terms = s.terms[:0]
		for i, row := range rows {
			if scale := in.scales[row][1]; scale != 0 {
				s.terms = append(s.terms, term{x.row(in.rows + int(row)), scale, out[i*stride:][:p.Count]})
			}
		}
		p.sweep(s, nil, nil)
	}
	s.tile = tile{} // lets go of the weights
}

// weights returns the panel as its kernel reads it, with the bytes from row to row, and its columns in whole steps.
func (p Panel) weights(s *Scratch) (data []byte, stride, cols int) {
	if p.decode == nil {
		return p.bytes(), p.stride, p.Cols
	}
	cols = Padded(p.Cols)
	s.floats = host.Resized(s.floats, p.Count*cols)
	for r := range p.Count {
		row := s.floats[r*cols:][:cols]
		_ = p.decode(row[:p.Cols], p.First+r) // the row and its length are right
		clear(row[p.Cols:])
	}
	return bytesOf(s.floats), 4 * cols, cols
}

// sweep adds the products of the scratch's terms to start, or without it to what they hold.
// It shares the terms evenly among as few passes over the panel as it can.
func (p Panel) sweep(s *Scratch, start []float32, ahead []byte) {
	if len(s.terms) == 0 || p.Cols == 0 {
		return
	}
	k, t := p.kernel, &s.tile
	data, stride, cols := p.weights(s)
	passes := (len(s.terms) + len(k.byTokens) - 1) / len(k.byTokens)
	steps := max(passes*(p.Count/k.rows)*(cols/k.step), 1)
	t.ahead, t.pace = uintptr(unsafe.Pointer(unsafe.SliceData(ahead))), uintptr((len(ahead)+steps-1)/steps)
	if len(ahead) == 0 {
		t.ahead = uintptr(unsafe.Pointer(&data[0])) // a prefetch of no memory walks the page tables each time
	}
	for col := 0; col < cols; col += p.run {
		t.steps = min(p.run, cols-col) / k.step
		for pass := range passes {
			terms := s.terms[pass*len(s.terms)/passes : (pass+1)*len(s.terms)/passes]
			for i := range terms {
				t.x[i], t.scale[i] = &terms[i].x[k.layout.bytes(col)], terms[i].scale
			}
			k.pass(s, data[p.typ.Bytes(col):], stride, terms, start)
		}
		start = nil
	}
}

// pass runs the whole tiles, and then each remaining row as a tile whose rows are all that one.
func (k *kernel) pass(s *Scratch, data []byte, stride int, terms []term, start []float32) {
	t, count, multiply := &s.tile, len(terms[0].to), k.byTokens[len(terms)-1]
	from := func(i int) []float32 {
		if start == nil {
			return terms[i].to
		}
		return start
	}
	if tiles := count / k.rows; tiles > 0 {
		for i := range terms {
			t.from[i], t.to[i] = &from(i)[0], &terms[i].to[0]
		}
		t.weights, t.stride, t.jump, t.tiles, t.passed, t.done = &data[0], stride, k.rows*stride, tiles, 0, 0
		multiply(t)
		t.ahead += t.pace * uintptr(tiles*t.steps)
	}
	for row := count - count%k.rows; row < count; row++ {
		for i := range terms {
			s.spare[i][0], t.from[i], t.to[i] = from(i)[row], &s.spare[i][0], &s.spare[i][0]
		}
		t.weights, t.stride, t.jump, t.tiles, t.passed, t.done = &data[row*stride], 0, 0, 1, 0, 0
		multiply(t)
		for i := range terms {
			terms[i].to[row] = s.spare[i][0]
		}
	}
}
