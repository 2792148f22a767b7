package experts

import (
	"fmt"
	"strings"

	"github.com/moe/moe/internal/half"
)

// Type is the element type of a buffer, which for weights is their format.
type Type uint8

// The types. Weights and activations are F32, F16 or BF16; ids, token types and masks are I32.
const (
	F32 Type = iota + 1
	F16
	BF16
	I32
)

var types = [...]struct {
	name   string
	size   int
	decode func(dst []float32, src []byte)
	encode func(dst []byte, src []float32)
}{
	F32: {
		"f32", 4,
		func(dst []float32, src []byte) { copy(bytesOf(dst), src) },
		func(dst []byte, src []float32) { copy(dst, bytesOf(src)) },
	},
	F16:  {"f16", 2, half.DecodeF16, half.EncodeF16},
	BF16: {"bf16", 2, half.DecodeBF16, half.EncodeBF16},
	I32:  {"i32", 4, nil, nil},
}

// ParseType returns the type with the given name, in any case.
func ParseType(name string) (Type, error) {
	var names []string
	for t := F32; t.valid(); t++ {
		if strings.EqualFold(name, t.String()) {
			return t, nil
		}
		names = append(names, t.String())
	}
	return 0, fmt.Errorf("unknown type %q: the types are %s", name, strings.Join(names, ", "))
}

func (t Type) String() string {
	if !t.valid() {
		return fmt.Sprintf("type(%d)", uint8(t))
	}
	return types[t].name
}

// Bytes returns the size of n consecutive elements.
func (t Type) Bytes(n int) int {
	if !t.valid() {
		return 0
	}
	return n * types[t].size
}

// Decode fills dst with the values at the start of src.
func (t Type) Decode(dst []float32, src []byte) error {
	if err := t.holds(len(dst), src); err != nil {
		return err
	}
	types[t].decode(dst, src)
	return nil
}

// Encode writes src at the start of dst, rounding to nearest.
func (t Type) Encode(dst []byte, src []float32) error {
	if err := t.holds(len(src), dst); err != nil {
		return err
	}
	types[t].encode(dst, src)
	return nil
}

func (t Type) holds(n int, data []byte) error {
	if !t.float() {
		return fmt.Errorf("%v is not a floating-point type", t)
	}
	if len(data) < t.Bytes(n) {
		return fmt.Errorf("%d values of %v need %d bytes, not %d", n, t, t.Bytes(n), len(data))
	}
	return nil
}

func (t Type) valid() bool { return t >= F32 && int(t) < len(types) }

func (t Type) float() bool { return t == F32 || t == F16 || t == BF16 }
