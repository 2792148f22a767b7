package moe

import (
	"errors"
	"fmt"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/mask"
	"github.com/moe/moe/router"
)

// composed is a layer that is loaded as the separate parts that a stream's operations take.
type composed struct {
	*Layer
	routers *experts.Routers
	routed  []composedBank
	shared  *projections
	// The shared expert's gate is a product, and a router that takes its sigmoid.
	gate    *experts.Weights
	sigmoid *experts.Routers

	activation  experts.Activation
	weightInput bool
}

type composedBank struct {
	ids         mask.Range
	projections *projections // nil for identity experts
}

type projections struct {
	gate, up, down *experts.Weights
	width          int
}

func (l *Layer) compose(spec experts.Spec) (err error) {
	if spec.BatchInvariant && !l.device.OnHost() {
		return fmt.Errorf("composing a layer that is BatchInvariant on %s: %w", l.device.Kind(), errors.ErrUnsupported)
	}
	c := &composed{Layer: l, activation: spec.Activation, weightInput: spec.WeightInput}
	if c.routers, err = l.loadRouters(spec.Routers...); err != nil {
		return err
	}
	for i, b := range spec.Banks {
		bank := composedBank{ids: l.banks[i].ids}
		if b.Identity == 0 {
			if bank.projections, err = l.loadExperts(b.Experts...); err != nil {
				return fmt.Errorf("bank %d (%s): %w", i, b.Name, err)
			}
		}
		c.routed = append(c.routed, bank)
	}
	if spec.Shared != nil {
		if c.shared, err = l.loadExperts(*spec.Shared); err != nil {
			return fmt.Errorf("shared expert: %w", err)
		}
	}
	if spec.SharedGate != nil {
		if err := c.loadGate(spec.SharedGate); err != nil {
			return fmt.Errorf("shared gate: %w", err)
		}
	}
	l.forward = c.run
	return nil
}

// loadGate gives the gate's router a second expert, whose logit is always -Inf. It takes the slot, with
// weight 0, when the gate's logit is NaN; otherwise the stream would report that token as unfilled twice.
func (c *composed) loadGate(values []float32) error {
	row, err := experts.Encode(experts.F32, values, 1, len(values))
	if err != nil {
		return err
	}
	var gateErr, sigmoidErr error
	c.gate, gateErr = c.loadWeights(experts.Matrix{Weights: row})
	c.sigmoid, sigmoidErr = c.loadRouters(router.Router{Experts: 2, TopK: 1, Score: router.Sigmoid})
	return errors.Join(gateErr, sigmoidErr)
}

func (l *Layer) loadExperts(bank ...experts.Expert) (p *projections, err error) {
	var gates, ups, downs []experts.Matrix
	for _, e := range bank {
		gates, ups, downs = append(gates, e.Gate), append(ups, e.Up), append(downs, e.Down)
	}
	p = &projections{width: bank[0].Gate.Weights.Dim(0)}
	if p.gate, err = l.loadWeights(gates...); err != nil {
		return nil, fmt.Errorf("gate: %w", err)
	}
	if p.up, err = l.loadWeights(ups...); err != nil {
		return nil, fmt.Errorf("up: %w", err)
	}
	if p.down, err = l.loadWeights(downs...); err != nil {
		return nil, fmt.Errorf("down: %w", err)
	}
	return p, nil
}

func (l *Layer) loadWeights(matrices ...experts.Matrix) (*experts.Weights, error) {
	w, err := l.device.LoadWeights(matrices)
	l.owned = append(l.owned, w)
	return w, err
}

func (l *Layer) loadRouters(routers ...router.Router) (*experts.Routers, error) {
	r, err := l.device.LoadRouters(routers...)
	l.owned = append(l.owned, r)
	return r, err
}
