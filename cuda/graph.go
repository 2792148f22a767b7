package cuda

import (
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/moe/moe/cuda/driver"
)

// graph is the memory that one stream's work uses in one captured graph. It lasts as long as the CUDA graph does,
// even if the stream is closed. Where a capture forks, each of its streams has one, since their work is not in order.
type graph struct {
	workspace
	captureID uint64
	mailbox   *mailbox    // that of the stream
	gone      func() bool // the CUDA graph can never run again
}

// graphList is the graphs of a device whose memory has not been freed.
type graphList struct {
	sync.Mutex
	all []*graph
	// orphans are the mailboxes of closed streams, into which some of those graphs still report.
	orphans []*mailbox
}

// newGraph is for a stream that is being captured.
func (b *backend) newGraph(q *queue, captureID uint64) (*graph, error) {
	if err := b.freeDeadGraphs(); err != nil {
		return nil, err
	}
	g := &graph{captureID: captureID, mailbox: q.mailbox}
	var err error
	if g.workspace, err = b.newWorkspace(q.mailbox.address(graphStatus)); err == nil {
		g.gone, err = b.gpu.WatchGraph(q.stream)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("setting memory aside for a graph: %w", err), g.Close())
	}
	g.captured = true
	b.graphs.Lock()
	defer b.graphs.Unlock()
	b.graphs.all = append(b.graphs.all, g)
	return g, nil
}

// freeDeadGraphs frees the memory of graphs that have been destroyed. The driver allows no such call at the moment when
// it destroys one. So this is called where the device waits or allocates anyway.
func (b *backend) freeDeadGraphs() (err error) {
	list := &b.graphs
	list.Lock()
	defer list.Unlock()
	list.all = slices.DeleteFunc(list.all, func(g *graph) bool {
		gone := g.gone()
		if gone {
			err = errors.Join(err, g.Close())
		}
		return gone
	})
	list.orphans = slices.DeleteFunc(list.orphans, func(m *mailbox) bool {
		unused := !list.reportsTo(m)
		if unused {
			err = errors.Join(err, m.free())
		}
		return unused
	})
	return err
}

func (list *graphList) reportsTo(m *mailbox) bool {
	return slices.ContainsFunc(list.all, func(g *graph) bool { return g.mailbox == m })
}

// abandon takes the mailbox of a stream that is being closed, and frees it unless a graph still reports into it.
func (b *backend) abandon(m *mailbox) error {
	if m == nil {
		return nil
	}
	b.graphs.Lock()
	defer b.graphs.Unlock()
	if b.graphs.reportsTo(m) {
		b.graphs.orphans = append(b.graphs.orphans, m)
		return nil
	}
	return m.free()
}

// collectOrphans returns the faults of graphs whose own stream is no longer there to report them.
// It reads them on another stream, which is idle.
func (b *backend) collectOrphans(idle driver.Stream) (err error) {
	b.graphs.Lock()
	defer b.graphs.Unlock()
	for _, m := range b.graphs.orphans {
		if _, fault := m.collect(idle, graphStatus); fault != nil {
			err = errors.Join(err, fmt.Errorf("in a graph whose stream was closed: %w", fault))
		}
	}
	return err
}
