// Package stats measures how routing spreads over experts, compares two such measures, and draws them.
package stats

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"

	"gonum.org/v1/gonum/floats"
	"gonum.org/v1/gonum/stat"

	"github.com/moe/moe/cli/internal/describe"
	"github.com/moe/moe/internal/capture"
	"github.com/moe/moe/mask"
	"github.com/moe/moe/router"
)

// These bound the memory that a file can ask for.
const (
	maxLayers = 4096
	maxLoads  = 1 << 19 // layers times experts
)

var errNoSlots = errors.New("it has no slots to count")

// Counts is the number of slots that each layer gave to each id. The zero value is empty.
type Counts struct {
	// Declared is the number of ids that the source says there are, or 0.
	Declared int
	// Banks is the banks that the source names, or nil.
	Banks []describe.Bank
	// Reading says how the source was understood, where there is more than one way.
	Reading string
	// layers holds for each layer the count of -1, and then those of the ids from 0.
	layers   map[int][]int
	captured map[int]capture.Totals // by layer, from a source that has totals
	seen     int
	slots    int // in all layers
}

// Add counts so many slots of one id.
func (c *Counts) Add(layer, id, slots int) error {
	switch {
	case slots < 0 || slots > maxCount-c.slots:
		return fmt.Errorf("the count %d is negative, or takes the sum past the limit of 2^50", slots)
	case layer < 0 || layer >= maxLayers:
		return fmt.Errorf("layer %d is not in [0, %d)", layer, maxLayers)
	case id < mask.Skip || id >= router.MaxExperts:
		return fmt.Errorf("expert id %d is neither -1 nor in [0, %d)", id, router.MaxExperts)
	case c.layers == nil:
		c.layers = map[int][]int{}
	}
	counts := grown(c.layers[layer], id+2)
	counts[id+1] += slots
	c.layers[layer], c.seen, c.slots = counts, max(c.seen, id+1), c.slots+slots
	return c.fits(c.seen)
}

func (c *Counts) fits(experts int) error {
	if len(c.layers)*experts > maxLoads {
		return fmt.Errorf("it has %d layers of %d experts, and the limit is %d experts in all", len(c.layers), experts, maxLoads)
	}
	return nil
}

// AddIDs counts the ids, [T, slots], of one layer.
func (c *Counts) AddIDs(layer int, ids []int32, slots int) error {
	for i, id := range ids {
		if err := c.Add(layer, int(id), 1); err != nil {
			return fmt.Errorf("token %d, slot %d: %w", i/slots, i%slots, err)
		}
	}
	return nil
}

// Only drops every layer but one. The ids of the others still count as seen.
func (c *Counts) Only(layer int) error {
	if c.layers[layer] == nil {
		return fmt.Errorf("it has no layer %d: its layers are %v", layer, slices.Sorted(maps.Keys(c.layers)))
	}
	c.layers = map[int][]int{layer: c.layers[layer]}
	return nil
}

// Loads returns the slots of each of a layer's ids. An error reads on from the name of the source.
func (c *Counts) Loads(layer, ids int) ([]int, error) {
	switch {
	case c.layers[layer] == nil:
		return nil, fmt.Errorf("has no loads for layer %d", layer)
	case c.Declared != 0 && c.Declared != ids || c.seen > ids:
		return nil, fmt.Errorf("has the loads of %d experts, and the layer has %d", max(c.Declared, c.seen), ids)
	}
	return grown(c.layers[layer], ids+1)[1:], nil
}

// Seen returns one more than the highest id.
func (c *Counts) Seen() int { return c.seen }

func grown(counts []int, length int) []int {
	return append(counts, make([]int, max(length-len(counts), 0))...)
}

// reportVersion is the format of a report in JSON. The first release wrote this format without saying so.
const reportVersion = 1

// Report is the figures of each layer, in rising order.
type Report struct {
	Version int     `json:"format_version"`
	Reading string  `json:"reading,omitempty"`
	Experts int     `json:"experts"`
	Layers  []Layer `json:"layers"`
}

// Layer is the figures of one layer. Shares are of all its slots.
type Layer struct {
	Index    int      `json:"layer"`
	Slots    int      `json:"slots"`
	Skipped  float64  `json:"skipped_share"`
	Identity float64  `json:"identity_share"`
	Banks    []Spread `json:"banks"`
	Load     []int    `json:"load"` // slots by id
	// Only a capture has these, which are those of [capture.Totals].
	Weights    []float64 `json:"summed_weights,omitempty"`
	Importance []float64 `json:"importance,omitempty"`
}

// Spread is how the slots of one bank fall on its experts. Without slots, its figures are 0.
type Spread struct {
	Name     string `json:"name"`
	FirstID  int    `json:"first_id"`
	Experts  int    `json:"experts"`
	Identity bool   `json:"identity,omitempty"`
	Slots    int    `json:"slots"`
	Used     int    `json:"experts_used"`
	Busiest  int    `json:"busiest_id"` // -1 without slots
	// Skew is the busiest expert's load over the mean load: 1 if they are even.
	Skew float64 `json:"skew"`
	// Entropy is that of a slot's expert, which is EvenEntropy if the loads are even.
	Entropy     float64 `json:"entropy_bits"`
	EvenEntropy float64 `json:"even_entropy_bits"`
}

// Report computes the figures for banks that cover every id.
func (c *Counts) Report(banks []describe.Bank) (*Report, error) {
	r := &Report{Version: reportVersion, Reading: c.Reading, Experts: describe.Layer{Banks: banks}.IDs()}
	switch {
	case len(c.layers) == 0:
		return nil, errNoSlots
	case c.Seen() > r.Experts:
		return nil, fmt.Errorf("it has the expert id %d, but there are only %d experts", c.Seen()-1, r.Experts)
	}
	if err := c.fits(r.Experts); err != nil {
		return nil, err
	}
	for _, index := range slices.Sorted(maps.Keys(c.layers)) {
		counts := grown(c.layers[index], r.Experts+1)
		l := Layer{Index: index, Slots: counts[0], Load: counts[1:]}
		if totals := c.captured[index]; len(totals.Importance) == r.Experts {
			l.Weights, l.Importance = totals.Weights, totals.Importance
		}
		for _, bank := range banks {
			s := spreadOf(bank, l.Load[bank.FirstID:][:bank.Experts])
			l.Banks, l.Slots = append(l.Banks, s), l.Slots+s.Slots
			if bank.Identity {
				l.Identity += float64(s.Slots)
			}
		}
		all := float64(max(l.Slots, 1)) // a table of counts may list a layer with none
		l.Skipped, l.Identity = float64(counts[0])/all, l.Identity/all
		r.Layers = append(r.Layers, l)
	}
	return r, nil
}

func spreadOf(bank describe.Bank, load []int) Spread {
	s := Spread{Name: bank.Name, FirstID: bank.FirstID, Experts: bank.Experts, Identity: bank.Identity, Busiest: mask.Skip, EvenEntropy: math.Log2(float64(bank.Experts))}
	for _, n := range load {
		s.Slots, s.Used = s.Slots+n, s.Used+min(n, 1)
	}
	if s.Slots > 0 {
		p := shares(load)
		s.Busiest, s.Skew, s.Entropy = bank.FirstID+floats.MaxIdx(p), floats.Max(p)*float64(len(p)), stat.Entropy(p)/math.Ln2
	}
	return s
}

// shares returns each load over their sum, or zeros.
func shares(load []int) []float64 {
	p := make([]float64, len(load))
	for i, n := range load {
		p[i] = float64(n)
	}
	floats.Scale(1/max(floats.Sum(p), 1), p)
	return p
}
