// Package spans writes lists of layers for people.
package spans

import (
	"strconv"
	"strings"
)

// Format writes rising numbers as "1-3, 5".
func Format(numbers []int) string {
	if len(numbers) == 0 {
		return "none"
	}
	var parts []string
	for first := 0; first < len(numbers); {
		last := first
		for last+1 < len(numbers) && numbers[last+1] == numbers[last]+1 {
			last++
		}
		part := strconv.Itoa(numbers[first])
		if last > first {
			part += "-" + strconv.Itoa(numbers[last])
		}
		parts, first = append(parts, part), last+1
	}
	return strings.Join(parts, ", ")
}
