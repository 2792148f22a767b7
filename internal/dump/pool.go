package dump

import (
	"fmt"

	"github.com/moe/moe/mask"
	"github.com/moe/moe/router"
)

// Pool returns the router of a token type, and the ids that it owns.
func Pool(routers []router.Router, kind int32) (router.Router, mask.Range) {
	own := min(int(kind), len(routers)-1)
	lo := 0
	for i := range own {
		lo += routers[i].Experts
	}
	return routers[own], mask.Range{Lo: int32(lo), Hi: int32(lo + routers[own].Experts)}
}

// PlaceIDs checks that each id is -1 or in its token's pool. With local, the ids count from 0 within
// their pool, and it renumbers them as the layer does.
func (r *Run) PlaceIDs(routers []router.Router, local bool) error {
	for i, id := range r.IDs {
		if id == mask.Skip {
			continue
		}
		_, pool := Pool(routers, r.Type(i/r.Slots))
		valid := pool
		if local {
			valid = mask.Range{Hi: pool.Hi - pool.Lo}
		}
		if valid.ID(id) == mask.Skip {
			err := &mask.IDError{Token: i / r.Slots, Slot: i % r.Slots, ID: id, Valid: valid}
			if !local && id >= 0 && id < pool.Lo {
				return fmt.Errorf("%w; if vision ids count from 0 within their pool, pass --pool-ids", err)
			}
			return err
		}
		r.IDs[i] = pool.Lo + valid.ID(id)
	}
	return nil
}
