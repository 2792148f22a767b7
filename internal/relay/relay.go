// Package relay is what package parallel needs of a device to queue a call between ranks without waiting for it.
// The CUDA back end implements it.
package relay

import (
	"io"

	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/paging"
)

// Backend is an [experts.Backend] whose queues run without the host.
type Backend interface {
	// Pin, NewFence and Capturing are those of [paging.Backend].
	Pin(bytes int) ([]byte, experts.Memory, error)
	NewFence() (paging.Fence, error)
	Capturing(q experts.Queue) (bool, error)

	// Record keeps what work puts on a queue, and runs none of it. All the recordings of a queue share one block of scratch
	// memory, so they must not run at the same time, nor after the queue is closed.
	Record(q experts.Queue, work func() error) (Recording, error)
	// MaskReporting is [experts.Queue.Mask] with only a table, and with its first fault left in report instead of the queue.
	// That is I32 [ReportWords], and starts with a fault.Record. No argument is checked.
	MaskReporting(q experts.Queue, dst, ids, table, report experts.Buffer) error
	// SumParts computes dst[t] = factors[t] · Σ_p parts[p][t] in float32 and in order, and may add that to what dst holds.
	// parts is [P, T, H], and factors, which is optional, F32 [T]. No argument is checked.
	SumParts(q experts.Queue, dst, parts, factors experts.Buffer, accumulate bool) error
	// Watch has every Sync of the device return the error that failure gives, until stop is called. After such an error,
	// a Sync waits only briefly for its queue. Several goroutines may call failure at once.
	Watch(failure func() error) (stop func())
}

// ReportWords is the length of the report of [Backend.MaskReporting].
const ReportWords = 8

// Recording is work that one call of the driver queues again.
type Recording interface {
	Play(q experts.Queue) error
	io.Closer
}
