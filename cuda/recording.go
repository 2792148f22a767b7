package cuda

import (
	"context"
	"errors"

	"github.com/moe/moe/cuda/driver"
	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/relay"
	"github.com/moe/moe/mask"
)

var (
	_ relay.Backend = (*backend)(nil)
	_               = [4*relay.ReportWords - statusBytes]byte{} // a report has room for a status
)

// recording is a graph that the library captured for its own use.
type recording struct {
	backend *backend
	graph   driver.Graph
	path    string
}

func (b *backend) Record(on experts.Queue, work func() error) (relay.Recording, error) {
	q := on.(*queue)
	if q.recorded == nil {
		w, err := b.newWorkspace(q.mailbox.address(graphStatus))
		if err != nil {
			return nil, err
		}
		w.captured, q.recorded = true, &w
	}
	if err := b.gpu.BeginCapture(q.stream); err != nil {
		return nil, err
	}
	q.path = ""
	failure := work()
	graph, err := b.gpu.EndCapture(q.stream)
	if err != nil {
		return nil, errors.Join(failure, err)
	}
	r := &recording{b, graph, q.path}
	if b.live.Store(r, nil); failure != nil {
		return nil, errors.Join(failure, r.Close())
	}
	return r, nil
}

func (r *recording) Play(on experts.Queue) error {
	q := on.(*queue)
	q.path = r.path
	return r.backend.gpu.LaunchGraph(r.graph, q.stream)
}

func (r *recording) Close() error {
	if _, live := r.backend.live.LoadAndDelete(r); !live {
		return nil
	}
	return r.backend.gpu.DestroyGraph(r.graph)
}

func (b *backend) MaskReporting(on experts.Queue, dst, ids, table, report experts.Buffer) error {
	c := maskCall{
		extent: extentOf(ids), out: viewOf(dst, 0), in: viewOf(ids, 0), table: addressOf(table),
		experts: table.Len(), kept: mask.Range{Hi: int32(table.Len())},
	}
	return on.(*queue).run(context.Background(), c.extent, c.need, func(s *schedule, p part) {
		s.status = addressOf(report)
		c.schedule(s, p)
	})
}

func (b *backend) SumParts(on experts.Queue, dst, parts, factors experts.Buffer, accumulate bool) error {
	count := parts.Dim(0)
	c := combineCall{
		out: viewOf(dst, 0), rows: viewOf(parts, 0),
		slots: int32(count), rowsPerToken: int32(count), width: int32(dst.Dim(1)), accumulate: oneIf(accumulate),
	}
	c.rows.outer, c.rows.inner = c.rows.inner, c.rows.outer // a token's parts stand for its slots
	all := optional(&factors)
	return on.(*queue).run(context.Background(), extent{tokens: dst.Dim(0), slotsPerToken: count}, c.need, func(s *schedule, p part) {
		c.factors = all.from(p)
		c.schedule(s, p)
	})
}
