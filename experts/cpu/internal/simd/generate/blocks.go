package main

import (
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// Each quantized type gets two functions, whose tiles are one vector of rows. One multiplies by a single token, and the other
// unpacks weights for the functions of strip.go. Both ways sum the same integers, and round at the same points.

// blockSink is a sink that is told where it stands in the tile.
type blockSink interface {
	sink
	startTile()
	moveOn()
	endTile()
}

// writeBlocks writes a function that decodes the tiles of a simd.tile into a sink.
func writeBlocks(m machine, name string, format blockFormat, lanes int, out blockSink) {
	m.begin(name, "tile")
	d := &decoder{machine: m, format: format, out: out, blocks: lanes, ahead: newPrefetcher(m, 0)}
	d.bytes, _ = out.(byteSink)
	if format.entry > 0 {
		d.book = m.integer(m.field("book", 0))
	}
	m.countDown(m.field("tiles", 0), func() {
		d.block = m.rows(moved(m, m.field("weights", 0), m.field("passed", 0)), m.field("stride", 0), lanes)
		var moves reg.Register
		if format.beside {
			d.outside = m.rows(moved(m, m.field("beside", 0), m.field("besidePassed", 0)), m.field("besideStride", 0), lanes)
			moves = m.integer(m.field("besideMoves", 0))
		}
		out.startTile()
		loop := func(blocks int) func() {
			return func() {
				d.ahead.restart(blocks * format.bytes * lanes)
				for i := range blocks {
					d.start = i * format.bytes
					if format.decode(d); format.beside {
						d.outside.advance(m.integer(at(moves, 8*i)))
					}
				}
				out.moveOn()
				d.block.advance(operand.U32(blocks * format.bytes))
				if d.ahead.next(blocks); format.beside {
					m.advance(moves, operand.U32(8*blocks))
				}
			}
		}
		if format.weights > 32 {
			m.repeat(m.field("steps", 0), loop(1))
		} else { // the loop's own instructions would be a sixth of a short block's
			left := m.integer(m.field("steps", 0))
			m.takeSteps(left, 4, loop(4))
			m.takeSteps(left, 1, loop(1))
		}
		out.endTile()
		if increase(m, "passed", m.field("jump", 0)); format.beside {
			increase(m, "besidePassed", m.field("besideJump", 0))
		}
	})
	m.end()
}

// cursor is a pointer that moves once in each pass through a loop, by as many bytes as the pass has taken.
type cursor struct {
	pointer reg.Register
	taken   int
}

func (c *cursor) take(bytes int) operand.Mem {
	c.taken += bytes
	return at(c.pointer, c.taken-bytes)
}

func (c *cursor) next(m machine) {
	if c.taken > 0 {
		m.advance(c.pointer, operand.U32(c.taken))
	}
	c.taken = 0
}

// singleProduct is the sink that multiplies by one token.
type singleProduct struct {
	machine
	format blockFormat
	lanes  int

	x, xSums       cursor
	sum, offsetSum value
	// A group is summed in one or two chains. Integers give the same total in either, and two hide a slow multiply-add.
	chains []value
	turn   int
}

func (p *singleProduct) startTile() {
	p.x.pointer, p.sum = p.integer(p.field("x", 0)), p.zero()
	if p.format.offsets > 0 {
		p.xSums.pointer, p.offsetSum = p.integer(p.field("xSums", 0)), p.zero()
	}
	if p.chains = make([]value, 1); p.lanes != 2 && p.format.group > 64 {
		p.chains = make([]value, 2)
	}
}

func (p *singleProduct) weights(w value) {
	chain := &p.chains[p.turn%len(p.chains)]
	*chain = addTerm(p, p.format.floats, *chain, w, p.load(p.x.take(16)))
	p.turn++
}

func (p *singleProduct) endGroup(scale value) {
	for _, other := range p.chains[1:] {
		p.update(addInts, p.chains[0], other)
	}
	addGroup(p, p.format.floats, p.sum, p.chains[0], scale)
	clear(p.chains)
}

func (p *singleProduct) offsets(v value) {
	p.addProduct(p.offsetSum, v, p.load(p.xSums.take(p.format.offsetPace())))
}

func (p *singleProduct) moveOn() {
	p.x.next(p)
	p.xSums.next(p)
}

func (p *singleProduct) endTile() {
	if p.format.offsets > 0 {
		p.update(add, p.sum, p.offsetSum)
	}
	from, to := moved(p, p.field("from", 0), p.field("done", 0)), moved(p, p.field("to", 0), p.field("done", 0))
	p.finish(at(to, 0), at(from, 0), p.sum, p.loadFloat(p.field("scale", 0)))
	increase(p, "done", operand.U32(4*p.lanes))
}

// offsetPace returns the bytes of the input's sums that one vector of offsets meets. A block with one offset fills
// the rest of its vector with zeros.
func (f blockFormat) offsetPace() int { return 4 * min(f.weights/f.offsets, 4) }

// addTerm adds the products of a vector of weights and one of input to a group's sum, or starts the sum if it is nil.
func addTerm(m machine, floats bool, sum, w, x value) value {
	switch {
	case !floats:
		return m.addWordProducts(sum, w, x)
	case sum == nil:
		return m.apply(mul, w, x)
	}
	m.addProduct(sum, w, x)
	return sum
}

// addGroup adds a group's sum, of ints or of floats, times its scale to a row's total.
func addGroup(m machine, floats bool, total, sum, scale value) {
	if !floats {
		sum = m.apply(toFloats, sum)
	}
	m.addProduct(total, sum, scale)
}

// unpacker is the sink that writes a stream for each vector of rows, as strip.go describes.
type unpacker struct {
	machine
	format               blockFormat
	lanes                int
	stream, offsetStream cursor
}

func (u *unpacker) startTile() {
	u.stream.pointer = moved(u, u.field("unpacked", 0), u.field("done", 0))
	if u.format.offsets > 0 {
		u.offsetStream.pointer = moved(u, u.field("unpacked", 0), u.field("done", 0))
		u.advance(u.offsetStream.pointer, operand.U32(streamOffsets))
	}
}

func (u *unpacker) weights(w value) { u.storeWide(u.stream.take(16*u.lanes), w) }
func (u *unpacker) offsets(v value) { u.storeWide(u.offsetStream.take(16*u.lanes), v) }

func (u *unpacker) endGroup(scale value) { u.weights(scale) }

func (u *unpacker) moveOn() {
	u.stream.next(u)
	u.offsetStream.next(u)
}

func (u *unpacker) endTile() { increase(u, "done", operand.U32(streamPitch)) }
