package parallel

import (
	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/sequence"
)

// gatherer is an [experts.Queue] that does what gather describes on its device.
type gatherer interface {
	Gather(dst, rows, index experts.Buffer, accumulate bool) error
}

// gather computes dst[t] = Σ_s rows[index[t][s]] in float32 and in slot order, over the entries that are not negative.
// dst is [T, H], rows [N, H] and index I32 [T, S]. A device that cannot do so has its rows pass through the host.
func gather(c *sequence.Call, dst, rows, index experts.Buffer, accumulate bool) {
	if dst.Len() == 0 {
		return
	}
	if _, ok := c.Stream.Queue().(gatherer); ok {
		c.Do(func() error {
			return c.Stream.Do(func(q experts.Queue) error { return q.(gatherer).Gather(dst, rows, index, accumulate) })
		})
		return
	}
	to, from, list := onHost(c, dst), onHost(c, rows), sequence.Fetch(c, index, experts.Buffer.Int32s)
	c.Do(func() error { return gatherOnHost(to, from, list, accumulate) })
	if !dst.OnHost() {
		c.Do(func() error { return c.Stream.Copy(dst, to) })
	}
}

func onHost(c *sequence.Call, b experts.Buffer) experts.Buffer {
	if b.OnHost() {
		return b
	}
	return c.Buffer(func() (experts.Buffer, error) { return c.Stream.Download(b) })
}

func gatherOnHost(dst, rows experts.Buffer, index []int32, accumulate bool) (err error) {
	hidden, slots := dst.Dim(1), len(index)/dst.Dim(0)
	sum, values := make([]float32, hidden), make([]float32, hidden)
	code := func(convert func([]byte) error, b experts.Buffer, row int) {
		var data []byte
		if err == nil {
			data, err = b.Bytes()
		}
		if err == nil {
			err = convert(data[b.Type().Bytes(row*b.Stride(0)):][:b.Type().Bytes(hidden)])
		}
	}
	add := func(b experts.Buffer, row int) {
		code(func(data []byte) error { return b.Type().Decode(values, data) }, b, row)
		for i, v := range values {
			sum[i] += v
		}
	}
	for t := range dst.Dim(0) {
		clear(sum)
		for _, row := range index[t*slots:][:slots] {
			if row >= 0 {
				add(rows, int(row))
			}
		}
		if accumulate {
			add(dst, t)
		}
		code(func(data []byte) error { return dst.Type().Encode(data, sum) }, dst, t)
	}
	return err
}
