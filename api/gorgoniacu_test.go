//go:build gorgoniacu && cgo

package api_test

import (
	"testing"

	"github.com/moe/moe/internal/record"
)

func TestTheTaggedAPIIsAsRecorded(t *testing.T) {
	record.Check(t, "gorgoniacu.txt", load(t, "-tags=gorgoniacu", module+"/cuda/gorgoniacu"))
}
