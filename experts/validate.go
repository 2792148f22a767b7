package experts

import (
	"errors"
	"fmt"
	"math"

	"github.com/moe/moe/router"
)

// Validate reports the first part of the description that contradicts the rest.
func (s Spec) Validate() error { return s.validate(anywhere) }

// anywhere accepts weights on any device.
func anywhere(Matrix) error { return nil }

func (s Spec) validate(usable func(Matrix) error) error {
	if s.Hidden < 1 {
		return fmt.Errorf("the hidden size is %d", s.Hidden)
	}
	shape, err := routingOf(s.Routers)
	if err != nil {
		return err
	}
	if shape.weighted && shape.hidden != s.Hidden {
		return fmt.Errorf("the routers take %d inputs, but the hidden size is %d", shape.hidden, s.Hidden)
	}
	ids := 0
	for i, bank := range s.Banks {
		if err := s.validateBank(bank, usable); err != nil {
			return fmt.Errorf("bank %d (%s): %w", i, bank.Name, err)
		}
		ids += bank.Len()
	}
	if ids != shape.ids {
		return fmt.Errorf("the banks own %d ids, but the routers choose among %d", ids, shape.ids)
	}
	if s.Shared != nil {
		if err := s.Shared.validate(*s.Shared, s.Hidden, usable); err != nil {
			return fmt.Errorf("shared expert: %w", err)
		}
	}
	if s.SharedGate != nil && s.Shared == nil {
		return errors.New("there is a shared gate but no shared expert")
	}
	if s.SharedGate != nil && len(s.SharedGate) != s.Hidden {
		return fmt.Errorf("the shared gate has %d values, want %d", len(s.SharedGate), s.Hidden)
	}
	return s.Activation.validate()
}

func (s Spec) validateBank(bank Bank, usable func(Matrix) error) error {
	if bank.Identity < 0 || bank.Identity > router.MaxExperts || (bank.Identity > 0) == (len(bank.Experts) > 0) {
		return fmt.Errorf("it has %d experts with weights and %d identity experts, and needs just one kind, up to %d",
			len(bank.Experts), bank.Identity, router.MaxExperts)
	}
	for id, e := range bank.Experts {
		if err := e.validate(bank.Experts[0], s.Hidden, usable); err != nil {
			return fmt.Errorf("expert %d: %w", id, err)
		}
		if s.WeightInput && (e.Gate.Bias != nil || e.Up.Bias != nil || e.Down.Bias != nil) {
			return fmt.Errorf("expert %d has a bias, which WeightInput rules out", id)
		}
	}
	return nil
}

// validate holds e to the width and types of another expert.
func (e Expert) validate(like Expert, hidden int, usable func(Matrix) error) error {
	width := like.Gate.Weights.Dim(0)
	for _, p := range []struct {
		name       string
		got, like  Matrix
		rows, cols int
	}{{"gate", e.Gate, like.Gate, width, hidden}, {"up", e.Up, like.Up, width, hidden}, {"down", e.Down, like.Down, hidden, width}} {
		err := p.got.validate(p.like, p.rows, p.cols)
		if err == nil {
			err = usable(p.got)
		}
		if err != nil {
			return fmt.Errorf("%s: %w", p.name, err)
		}
	}
	if width == 0 {
		return errors.New("the width is 0")
	}
	return nil
}

func (a Activation) validate() error {
	if sum := float64(a.Alpha) + float64(a.Offset); math.IsNaN(sum) || math.IsInf(sum, 0) || !(a.Limit >= 0) {
		return fmt.Errorf("activation %+v needs a finite alpha and offset, and a limit that is not negative", a)
	}
	return nil
}

// routing is what the check of a batch needs to know of a layer's routers.
type routing struct {
	hidden   int  // 0 if unknown
	weighted bool // the routers can compute their logits
	ids      int
	widest   int // the largest pool
	topK     int
}

func routingOf(routers []router.Router) (routing, error) {
	if len(routers) == 0 {
		return routing{}, errors.New("there is no router")
	}
	first := &routers[0]
	shape := routing{hidden: first.Hidden(), weighted: first.Hidden() > 0, topK: first.TopK}
	for i := range routers {
		r := &routers[i]
		if err := r.Validate(); err != nil {
			return routing{}, fmt.Errorf("router %d: %w", i, err)
		}
		if r.TopK != shape.topK || r.Hidden() != shape.hidden {
			return routing{}, fmt.Errorf("router %d takes %d inputs and chooses %d, but router 0 takes %d and chooses %d",
				i, r.Hidden(), r.TopK, shape.hidden, shape.topK)
		}
		shape.ids += r.Experts
		shape.widest = max(shape.widest, r.Experts)
	}
	if shape.ids > router.MaxExperts {
		return routing{}, fmt.Errorf("the routers choose among %d ids, and the limit is %d", shape.ids, router.MaxExperts)
	}
	return shape, nil
}
