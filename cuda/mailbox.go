package cuda

import (
	"cmp"
	"errors"
	"unsafe"

	"github.com/moe/moe/cuda/driver"
	"github.com/moe/moe/experts"
)

// The two status records of a mailbox.
const (
	streamStatus = iota // for the stream's own work
	graphStatus         // for the graphs that were captured on it, wherever they are replayed
	statusCount
)

const statusBytes = int(unsafe.Sizeof(status{}))

// mailbox is where kernels leave what a stream's next Sync reports.
//
// A graph may be writing to it from another stream while it is read. So the counts of unfilled tokens only ever rise,
// and a fault is erased only once it has been read.
type mailbox struct {
	block    *memory
	read     [statusCount]status
	reported [statusCount]uint64 // of each record's unfilled tokens

	// The records pass through pinned memory while the device has watches, so that the copy does not wait.
	landing      experts.Memory
	landingBytes []byte
}

func (b *backend) newMailbox() (*mailbox, error) {
	block, err := b.allocZeros(statusCount * statusBytes)
	if err != nil {
		return nil, err
	}
	return &mailbox{block: block}, nil
}

func (m *mailbox) address(record int) pointer { return m.block.pointer + pointer(record*statusBytes) }

func (m *mailbox) free() error {
	err := m.block.Free() // this waits for any copy
	if m.landing != nil {
		err = errors.Join(err, m.landing.Free())
	}
	return err
}

// download waits for a stream, and reads the records.
func (m *mailbox) download(stream driver.Stream) (err error) {
	b, data := m.block.backend, bytesOf(m.read[:])
	rows := driver.Rows{Count: 1, Bytes: len(data)}
	if b.watches.empty() {
		return b.gpu.Download(stream, data, m.block.pointer, rows)
	}
	if b.watches.failure() != nil { // the stream may be blocked and full, and then even queuing the copy would wait
		if err := b.awaitWatched(stream); err != nil {
			return err
		}
	}
	if m.landing == nil {
		if m.landingBytes, m.landing, err = b.Pin(len(data)); err != nil {
			return err
		}
	}
	if err := b.gpu.CopyAsync(stream, pointer(m.landing.Address()), m.block.pointer, rows); err != nil {
		return err
	}
	if err := b.awaitWatched(stream); err != nil {
		return err
	}
	copy(data, m.landingBytes)
	return nil
}

// collect waits for a stream, and returns what is new in the records from the given one on.
func (m *mailbox) collect(stream driver.Stream, first int) (unfilled int, fault error) {
	gpu := m.block.backend.gpu
	if err := m.download(stream); err != nil {
		return 0, err
	}
	for i := first; i < statusCount; i++ {
		s := &m.read[i]
		unfilled += int(s.unfilled - m.reported[i])
		m.reported[i] = s.unfilled
		if err := s.Err(); err != nil {
			fault = cmp.Or(fault, err)
			// Waiting keeps this from erasing the fault of a later replay.
			if err := errors.Join(gpu.MemsetAsync(stream, m.address(i), 0, int(unsafe.Sizeof(s.Record))), gpu.SyncStream(stream)); err != nil {
				return unfilled, errors.Join(fault, err)
			}
		}
	}
	return unfilled, fault
}
