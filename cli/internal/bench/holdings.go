package bench

import (
	"io"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/compose"
)

// holdings is what must be released, last first.
type holdings compose.Closers

func (h *holdings) keep(c io.Closer) { *h = append(*h, c.Close) }

// buffer passes on a new buffer and holds it.
func (h *holdings) buffer(b experts.Buffer, err error) (experts.Buffer, error) {
	*h = append(*h, b.Free)
	return b, err
}

func (h *holdings) release() error { return (*compose.Closers)(h).Close() }
