package models

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/router"
)

// projections names the gate, up and down matrices.
type projections [3]string

var usualNames = projections{"gate_proj", "up_proj", "down_proj"}

func (p projections) under(prefix string) projections {
	return projections{prefix + p[0], prefix + p[1], prefix + p[2]}
}

// orientation is how a family's fused tensors hold their matrices.
type orientation uint8

const (
	outputMajor orientation = iota // [E, 2W, H] and [E, H, W]
	inputMajor                     // [E, H, 2W] and [E, W, H]
	eitherMajor                    // both are in circulation
)

// layout is the ways in which a family may store a bank. The tensors' names tell which one a checkpoint took.
type layout struct {
	count, width int

	prefix string      // of the bank; "experts." by default
	names  projections // of one expert's matrices; usualNames by default
	first  int         // the number of the bank's first expert in those names
	spare  int         // experts past the count that may have gate and up tensors, which nothing reads

	gateUp, down string // the fused tensors, if not under their usual names
	orientation  orientation
	interleaved  bool // gate and up alternate in the fused tensor, instead of gate coming first
	biased       bool

	mlx string // the prefix of MLX's stacks; "switch_mlp." by default
}

// Experts returns the routed experts, from whichever of these layouts the block has:
//
//	experts.N.gate_proj.weight, up_proj and down_proj     one expert each
//	experts.gate_up_proj and experts.down_proj            [E, 2W, H], gate first, and [E, H, W]
//	switch_mlp.gate_proj.weight, up_proj and down_proj    [E, W, H] and [E, H, W]; also under experts.
func (b *Block) Experts(count, width int) []experts.Expert {
	return b.bank(layout{count: count, width: width})
}

func (b *Block) bank(l layout) []experts.Expert {
	if l.count < 1 || l.count > router.MaxExperts || l.width < 1 {
		b.Failf("a bank of %d experts of width %d is out of range", l.count, l.width)
		return nil
	}
	l.prefix, l.names, l.mlx = cmp.Or(l.prefix, "experts."), cmp.Or(l.names, usualNames), cmp.Or(l.mlx, "switch_mlp.")
	l.gateUp, l.down = cmp.Or(l.gateUp, l.prefix+"gate_up_proj"), cmp.Or(l.down, l.prefix+"down_proj")

	// A layout shows in any of its tensors, so that the one that is missing is the one named.
	separate, stacks := l.prefix+strconv.Itoa(l.first)+".", l.prefix+"up_proj."
	if !b.Has(stacks) {
		stacks = l.prefix + "gate_proj."
	}
	fused := l.gateUp
	if (b.holds(l.down) || b.Has(l.down+"_")) && !b.Has(fused) {
		fused = l.down
	}
	switch b.oneOf(separate, fused, stacks, l.mlx) {
	case fused:
		return b.fused(l)
	case stacks:
		return b.stacked(usualNames.under(l.prefix), l)
	case l.mlx:
		return b.stacked(usualNames.under(l.mlx), l)
	}
	return b.separate(l)
}

// separate reads a tensor for each expert and projection.
func (b *Block) separate(l layout) []experts.Expert {
	names := func(id int) projections { return l.names.under(l.prefix + strconv.Itoa(l.first+id) + ".") }
	list := make([]experts.Expert, l.count)
	for id := 0; id < l.count && b.err == nil; id++ {
		list[id] = b.expert(names(id), l.width)
		for p, m := range matrices(&list[id]) {
			name, like := names(id)[p], matrices(&list[0])[p].Weights.Type()
			if m.Weights.Type() != like {
				b.fail(fmt.Errorf("tensor %q is %v, but the bank's first expert has %v", b.scope.prefix+name+".weight", m.Weights.Type(), like))
			}
			if l.biased {
				m.Bias = b.Floats(name+".bias", m.Weights.Dim(0))
			}
		}
	}
	for id := l.count; id < l.count+l.spare; id++ {
		b.ignore(names(id)[0] + ".")
		b.ignore(names(id)[1] + ".")
	}
	return list
}

// stacked reads a tensor, [E, M, K], for each projection.
func (b *Block) stacked(names projections, l layout) []experts.Expert {
	list := make([]experts.Expert, l.count)
	for p, name := range names {
		rows, cols := l.width, b.hidden
		if p == 2 {
			rows, cols = cols, rows
		}
		t := b.shaped(name+".weight", l.count, rows, cols)
		var bias []float32
		if l.biased {
			bias = b.Floats(name+".bias", l.count, rows)
		}
		for id := range list {
			m := matrices(&list[id])[p]
			*m = b.matrix(t, whole(id, rows))
			m.Bias = pick(bias, id*rows, rows, 1)
		}
	}
	return list
}

// orient checks the shapes of the fused tensors, and returns the orientation of each.
//
// Packed weights show theirs. Otherwise it departs from the family's only if both tensors fit the other one.
// A square tensor fits either, so beside one, a single tensor that was transposed by mistake would pass for
// a transposed pair.
func (b *Block) orient(l layout, gateUp, down stored) (majors [2]orientation) {
	h, w := b.hidden, l.width
	count := l.count
	if b.dim(l.gateUp, 0) == l.count+l.spare {
		count += l.spare
	}
	shapes := map[orientation][2][]int{
		outputMajor: {{count, 2 * w, h}, {l.count, h, w}},
		inputMajor:  {{count, h, 2 * w}, {l.count, w, h}},
	}
	taken, other := outputMajor, inputMajor
	if l.orientation == inputMajor {
		taken, other = other, taken
	}
	gateUpFits, downFits := slices.Equal(gateUp.Shape, shapes[other][0]), slices.Equal(down.Shape, shapes[other][1])
	switch {
	case l.orientation == eitherMajor:
		if gateUpFits && h != 2*w || downFits && h != w {
			taken = other
		}
	case !gateUpFits || !downFits || gateUp.major != eitherMajor || down.major != eitherMajor:
	case h == w || h == 2*w:
		b.fail(fmt.Errorf("the layout is ambiguous: of %q %v and %q %v, one is transposed, and the other is square and may be too",
			gateUp.Name, gateUp.Shape, down.Name, down.Shape))
	default:
		taken = other
	}
	for i, s := range []stored{gateUp, down} {
		if majors[i] = s.major; s.major == eitherMajor {
			majors[i] = taken
		}
		b.checkShape(s.Tensor, shapes[majors[i]][i]...)
	}
	return majors
}

// fused reads gate and up from one tensor, and down from another.
func (b *Block) fused(l layout) []experts.Expert {
	h, w := b.hidden, l.width
	gateUp, down := b.stored(l.gateUp), b.stored(l.down)
	majors := b.orient(l, gateUp, down)
	var gateUpBias, downBias []float32
	if l.biased {
		gateUpBias, downBias = b.Floats(biasOf(l.gateUp), l.count, 2*w), b.Floats(biasOf(l.down), l.count, h)
	}
	// Output i of the gate is number i·step of the fused outputs, and that of up is gap later.
	gap, step := w, 1
	if l.interleaved {
		gap, step = 1, 2
	}
	list := make([]experts.Expert, l.count)
	for id := range list {
		e := &list[id]
		for p, m := range matrices(e)[:2] {
			*m = b.matrix(gateUp, cut{id, p * gap, step, w, majors[0]})
			m.Bias = pick(gateUpBias, id*2*w+p*gap, w, step)
		}
		e.Down = b.matrix(down, cut{id, 0, 1, h, majors[1]})
		e.Down.Bias = pick(downBias, id*h, h, 1)
	}
	return list
}

func biasOf(fused string) string {
	if stem, ok := strings.CutSuffix(fused, ".weight"); ok {
		return stem + ".bias"
	}
	return fused + "_bias"
}

func matrices(e *experts.Expert) []*experts.Matrix { return []*experts.Matrix{&e.Gate, &e.Up, &e.Down} }

// pick returns count values, step apart, or nil if there are none to pick from.
func pick(values []float32, start, count, step int) []float32 {
	if values == nil {
		return nil
	}
	picked := make([]float32, count)
	for i := range picked {
		picked[i] = values[start+i*step]
	}
	return picked
}
