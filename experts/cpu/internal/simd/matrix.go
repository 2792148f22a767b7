package simd

import (
	"cmp"
	"slices"

	"github.com/moe/moe/experts"
)

const (
	// MaxPanel is the most rows that a panel has.
	MaxPanel = 256
	// MaxGroup is the most rows of input that pass a panel together. They should stay in the second-level cache.
	MaxGroup = 48
	// run is the most columns that are summed in one go, so that the error does not grow with their number.
	// A router's runs are short, since its logits decide near-ties. Quantized weights are summed by groups instead.
	run, routerRun = 2048, 256
)

// Matrix is weights that are ready to multiply. It borrows them.
type Matrix struct {
	Rows, Cols int

	buffers     [3]experts.Buffer
	kernel      *kernel
	typ         experts.Type // as the kernel sees it
	data        []byte
	stride, run int
	streams     bool
	decode      func(dst []float32, row int) error // nil if the kernel reads data
	bias        []float32

	scales, offsets grid
	block           [2]int
}

// Load takes a valid matrix.
func (l *Level) Load(w experts.Matrix) (Matrix, error) {
	t := w.Weights.Type()
	m := Matrix{
		Rows: w.Weights.Dim(0), Cols: w.Weights.Dim(1), buffers: [...]experts.Buffer{w.Weights, w.Scales, w.Offsets},
		kernel: l.kernels[t], typ: t, stride: t.Bytes(w.Weights.Stride(0)), run: run, streams: l.streams, bias: slices.Clone(w.Bias),
		block: w.Block,
	}
	if l.unit != nil && t == experts.BF16 && m.Cols > 0 && m.Cols%unitStep == 0 && l.unit.request() {
		m.kernel = &kernel{layout: splitPairs, step: unitStep, unit: l.unit}
	}
	var dataErr, decodeErr, scalesErr, offsetsErr error
	if m.data, dataErr = w.Weights.Bytes(); m.kernel == nil || m.Cols%m.kernel.step != 0 {
		m.kernel, m.typ = l.decoded, experts.F32
		m.decode, decodeErr = w.RowDecoder()
	}
	if m.kernel.blocks != nil {
		m.run = m.Cols
	}
	m.scales, scalesErr = gridOf(w.Scales)
	m.offsets, offsetsErr = gridOf(w.Offsets)
	return m, cmp.Or(dataErr, decodeErr, scalesErr, offsetsErr)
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

// Bytes returns the size of m as its kernel reads it.
func (m *Matrix) Bytes() int { return m.Rows * m.typ.Bytes(m.Cols) }

// PanelRows returns a multiple of 16 that divides m evenly into panels of up to about so many bytes.
func (m *Matrix) PanelRows(bytes int) int {
	panels := max((m.Bytes()+bytes-1)/bytes, (m.Rows+MaxPanel-1)/MaxPanel)
	return Padded((m.Rows + panels - 1) / panels)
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
