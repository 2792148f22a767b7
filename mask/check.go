package mask

import "fmt"

// IDError reports an id that is neither [Skip] nor one of the experts that its token may use.
type IDError struct {
	Token, Slot int
	ID          int32
	Valid       Range
}

func (e *IDError) Error() string {
	return fmt.Sprintf("token %d, slot %d: expert id %d is neither -1 nor in [%d, %d)", e.Token, e.Slot, e.ID, e.Valid.Lo, e.Valid.Hi)
}

// Check returns an [*IDError] for the first of ids, [T, slots], that is neither [Skip] nor in valid.
func Check(ids []int32, slots int, valid Range) error {
	if slots < 0 || slots == 0 && len(ids) > 0 || slots > 0 && len(ids)%slots != 0 {
		return fmt.Errorf("%d ids are not whole tokens of %d slots", len(ids), slots)
	}
	for i, id := range ids {
		if id != Skip && (id < valid.Lo || id >= valid.Hi) {
			return &IDError{Token: i / slots, Slot: i % slots, ID: id, Valid: valid}
		}
	}
	return nil
}
