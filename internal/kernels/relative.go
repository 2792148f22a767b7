package kernels

import (
	"slices"
	"strconv"
)

// PTX numbers its registers and labels from the start of a kernel, so the same code reads differently in each place,
// and compresses badly. In the relative form, each such number is replaced by a code. An odd code says how recently the
// name was last used, and an even one how far it is from the last name that was new.

// recentNames is how many names of one kind an odd code can refer to.
const recentNames = 1024

// history is of one kind of name, such as %r or %rd.
type history struct {
	recent []int // the most recent is last
	newest int
}

func (h *history) reuse(age int) int {
	at := len(h.recent) - 1 - age
	number := h.recent[at]
	h.recent = append(slices.Delete(h.recent, at, at+1), number)
	return number
}

func (h *history) add(number int) {
	h.recent, h.newest = append(h.recent[max(len(h.recent)+1-recentNames, 0):], number), number
}

func (h *history) encode(number int) int {
	for at, known := range slices.Backward(h.recent) {
		if age := len(h.recent) - 1 - at; known == number {
			h.reuse(age)
			return 2*age + 1
		}
	}
	step := number - h.newest
	h.add(number)
	if step < 0 {
		return -4*step - 2
	}
	return 4 * step
}

func (h *history) decode(code int) int {
	switch {
	case code%2 == 1 && code/2 < len(h.recent):
		return h.reuse(code / 2)
	case code%4 == 0:
		h.add(h.newest + code/4)
	default:
		h.add(h.newest - (code+2)/4)
	}
	return h.newest
}

// ToRelative returns the relative form of an image.
func ToRelative(image []byte) []byte { return renumber(image, (*history).encode) }

// fromRelative undoes [ToRelative].
func fromRelative(stored []byte) []byte { return renumber(stored, (*history).decode) }

// renumber replaces the number at the end of each name that starts with % or $. It leaves a number with leading zeros alone.
func renumber(text []byte, replace func(*history, int) int) []byte {
	out, kinds, copied := make([]byte, 0, len(text)+len(text)/4), map[string]*history{}, 0
	for start, first := range text {
		if first != '%' && first != '$' {
			continue
		}
		digits, end := numberOfName(text, start)
		if digits == end || text[digits] == '0' && end > digits+1 {
			continue
		}
		number := 0
		for _, digit := range text[digits:end] {
			number = 10*number + int(digit-'0')
		}
		kind := kinds[string(text[start:digits])]
		if kind == nil {
			kind = &history{}
			kinds[string(text[start:digits])] = kind
		}
		out, copied = strconv.AppendInt(append(out, text[copied:digits]...), int64(replace(kind, number)), 10), end
	}
	return append(out, text[copied:]...)
}

// numberOfName returns where the last digits of the name at start begin, and where the name ends.
func numberOfName(text []byte, start int) (digits, end int) {
	for digits, end = start+1, start+1; end < len(text); end++ {
		if c := text[end]; c == '_' || 'a' <= c && c <= 'z' || 'A' <= c && c <= 'Z' {
			digits = end + 1
		} else if c < '0' || c > '9' {
			break
		}
	}
	return digits, end
}
