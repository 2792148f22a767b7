package main

import (
	"math"

	"gonum.org/v1/gonum/floats"
	"gonum.org/v1/gonum/mat"
)

// The rows of a prompt's positions.
const (
	timeAxis = iota
	heightAxis
	widthAxis
)

// attend is causal attention in which groups of query heads share a key and a value head.
func (b block) attend(c config, x, positions *mat.Dense) *mat.Dense {
	tokens, size := x.RawMatrix().Rows, c.headSize()
	head := func(m *mat.Dense, h int) *mat.Dense { return m.Slice(0, tokens, h*size, (h+1)*size).(*mat.Dense) }

	query, key, value := linear(x, b.query), linear(x, b.key), linear(x, b.value)
	rotate(c, query, positions)
	rotate(c, key, positions)
	mixed := mat.NewDense(tokens, c.Hidden, nil)
	for h := range c.Heads {
		shared := h / (c.Heads / c.KeyHeads)
		scores := linear(head(query, h), head(key, shared))
		scores.Scale(1/math.Sqrt(float64(size)), scores)
		for t := range tokens {
			row := scores.RawRowView(t)
			softmax(row[:t+1])
			clear(row[t+1:])
		}
		head(mixed, h).Mul(scores, head(value, shared))
	}
	return linear(mixed, b.output)
}

// rotate applies the 3-D rotary positions. Pair i of a head, its elements 2i and 2i+1, turns by
// position · θ^(-2i/size). The fast pairs take the height and the width by turns, and the slow ones the time.
// A text token has one position on all three axes, which makes this the ordinary rotation.
func rotate(c config, x, positions *mat.Dense) {
	size, spatial := c.headSize(), c.Rope.Sections[0]+c.Rope.Sections[1]
	for t := range x.RawMatrix().Rows {
		row := x.RawRowView(t)
		for at := 0; at < len(row); at += 2 {
			pair, axis := at%size/2, timeAxis
			if pair < spatial {
				axis = [...]int{heightAxis, widthAxis}[pair%2]
			}
			sin, cos := math.Sincos(positions.At(axis, t) * math.Pow(c.Rope.Theta, -2*float64(pair)/float64(size)))
			row[at], row[at+1] = row[at]*cos-row[at+1]*sin, row[at+1]*cos+row[at]*sin
		}
	}
}

func softmax(scores []float64) {
	total := floats.LogSumExp(scores)
	for i, score := range scores {
		scores[i] = math.Exp(score - total)
	}
}
