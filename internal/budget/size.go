package budget

import (
	"fmt"
	"math"
	"strconv"
	"strings"

	"github.com/dustin/go-humanize"
)

// Size is a budget as a user writes it: bytes, such as 12GB or 500MiB, or a percentage.
type Size struct {
	text    string
	bytes   int
	percent float64
}

// UnmarshalText parses a size.
func (s *Size) UnmarshalText(text []byte) error {
	*s = Size{text: strings.TrimSpace(string(text))}
	if number, ok := strings.CutSuffix(s.text, "%"); ok {
		var err error
		if s.percent, err = strconv.ParseFloat(number, 64); err == nil && s.percent >= 0 && s.percent <= 100 {
			return nil
		}
	} else if bytes, err := humanize.ParseBytes(s.text); err == nil && bytes > 0 && !strings.Contains(s.text, ",") {
		s.bytes = int(min(bytes, math.MaxInt))
		return nil
	}
	return fmt.Errorf("%q is neither a size above 0, such as 12GB or 500MiB, nor from 0%% to 100%%", text)
}

func (s Size) String() string { return s.text }

// Between returns the bytes. A percentage lies that far from least to most.
func (s Size) Between(least, most int) int {
	if s.bytes > 0 {
		return s.bytes
	}
	return least + int(float64(most-least)*s.percent/100)
}

// Of returns the bytes. A percentage is that share of most, but no less than least.
func (s Size) Of(least, most int) int {
	if s.bytes > 0 {
		return s.bytes
	}
	return max(least, s.Between(0, most))
}
