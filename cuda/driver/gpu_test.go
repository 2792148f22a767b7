package driver_test

import (
	"bytes"
	_ "embed"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"runtime"
	"runtime/debug"
	"slices"
	"sync"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/moe/moe/cuda/driver"
	"github.com/moe/moe/internal/kernels"
	"github.com/moe/moe/internal/testkit/gputest"
)

//go:embed testdata/fill.ptx
var fillPTX []byte

// fillShared is over the 48 KB that a kernel gets without asking.
const fillShared = 66 << 10

type fillParams struct {
	out         driver.Pointer
	attributes  uint64 // tells the stand-in library what to expect
	_           [37]uint64
	base, count uint32
}

// rig is a GPU and a stream, whose resources last until the test ends.
type rig struct {
	driver.GPU
	t      *testing.T
	stream driver.Stream
}

func newRig(t *testing.T) rig {
	g, err := gputest.Driver(t).Open(0, 0)
	require.NoError(t, err)
	s, err := g.NewStream()
	require.NoError(t, err)
	t.Cleanup(func() {
		assert.NoError(t, g.DestroyStream(s))
		assert.NoError(t, g.Close())
	})
	return rig{g, t, s}
}

func (r rig) alloc(bytes int) driver.Pointer {
	p, err := r.Alloc(bytes)
	require.NoError(r.t, err)
	r.t.Cleanup(func() { assert.NoError(r.t, r.Free(p)) })
	return p
}

func (r rig) event() driver.Event {
	e, err := r.NewEvent()
	require.NoError(r.t, err)
	r.t.Cleanup(func() { assert.NoError(r.t, r.DestroyEvent(e)) })
	return e
}

func (r rig) module() kernels.Module {
	m, err := r.LoadModule(fillPTX)
	require.NoError(r.t, err)
	r.t.Cleanup(func() { assert.NoError(r.t, r.UnloadModule(m)) })
	return m
}

func (r rig) fill() kernels.Function {
	f, err := r.Function(r.module(), "fill", fillShared)
	require.NoError(r.t, err)
	return f
}

func (r rig) read(p driver.Pointer, bytes int) []byte {
	host := make([]byte, bytes)
	assert.NoError(r.t, r.Download(r.stream, host, p, driver.Rows{Count: 1, Bytes: bytes}))
	return host
}

func (r rig) launch(l *kernels.Launch) error {
	_, err := r.Launch(r.stream, unsafe.Slice(l, 1))
	return err
}

func launchOf(f kernels.Function, p fillParams) *kernels.Launch {
	return &kernels.Launch{
		Function: f, Grid: [3]uint32{(p.count + 63) / 64, 1, 1}, Threads: 64, SharedBytes: fillShared,
		Overlap: p.attributes == 1, Params: unsafe.Pointer(&p), ParamBytes: int(unsafe.Sizeof(p)),
	}
}

func filled(base, count uint32) (want []byte) {
	for i := range count {
		want = binary.LittleEndian.AppendUint32(want, base+i)
	}
	return want
}

func noise(bytes int) []byte {
	b := make([]byte, bytes)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
}

func TestGPUDescribesItself(t *testing.T) {
	r := newRig(t)
	p := r.Properties()
	t.Logf("%s: %+v", gputest.Driver(t).Name(), p)
	assert.Regexp(t, `^[[:print:]]+$`, p.Name)
	assert.Greater(t, p.Major, 4)
	assert.Less(t, p.Minor, 10)
	assert.Positive(t, p.Multiprocessors)
	assert.Greater(t, p.L2Bytes, 1<<19)
	assert.GreaterOrEqual(t, p.DriverVersion, 12000)
	free, total, err := r.MemoryInfo()
	require.NoError(t, err)
	assert.Positive(t, free)
	assert.Greater(t, total, free)
}

func TestGPUOrdinalMustExist(t *testing.T) {
	d := gputest.Driver(t)
	count, err := d.Count()
	require.NoError(t, err)
	for _, ordinal := range []int{-1, count} {
		_, err := d.Open(ordinal, 0)
		assert.ErrorContains(t, err, "there is no GPU")
	}
}

func TestGPUClosedTwiceLeavesOtherUsersTheirContext(t *testing.T) {
	r := newRig(t)
	other, err := gputest.Driver(t).Open(0, 0)
	require.NoError(t, err)
	require.NoError(t, other.Close())
	require.NoError(t, other.Close())
	_, err = other.Alloc(1)
	assert.ErrorContains(t, err, "closed")
	assert.NotZero(t, r.alloc(1))
}

func TestGPUErrorsNameTheCallAndTheCause(t *testing.T) {
	r := newRig(t)
	_, err := r.Alloc(1 << 40)
	assert.ErrorContains(t, err, "cuMemAlloc: CUDA_ERROR_OUT_OF_MEMORY")
	_, err = r.Alloc(-1)
	assert.ErrorContains(t, err, "negative")
	_, err = r.LoadModule(nil)
	assert.ErrorContains(t, err, "empty")
	m := r.module()
	_, err = r.Function(m, "absent", 0)
	assert.ErrorContains(t, err, "kernel absent")
	assert.ErrorContains(t, err, "cuModuleGetFunction: CUDA_ERROR_NOT_FOUND")
	_, err = r.Function(m, "fill", 1<<20)
	assert.ErrorContains(t, err, "cuFuncSetAttribute: CUDA_ERROR_INVALID_VALUE")

	l := launchOf(r.fill(), fillParams{out: r.alloc(4), count: 1})
	l.Threads = 2048
	assert.Regexp(t, "cuLaunchKernel(Ex)?: CUDA_ERROR_INVALID_VALUE", r.launch(l))
	l.ParamBytes = 12
	assert.ErrorContains(t, r.launch(l), "multiple of 8")
}

func TestGPUTakesZeroSizes(t *testing.T) {
	r := newRig(t)
	p := r.alloc(0)
	assert.Zero(t, p)
	assert.NoError(t, r.MemsetAsync(r.stream, p, 1, 0))
	assert.NoError(t, r.Upload(r.stream, p, nil, driver.Rows{Count: 3}))
	assert.NoError(t, r.Download(r.stream, nil, p, driver.Rows{Bytes: 3}))
	assert.NoError(t, r.CopyAsync(r.stream, p, p, driver.Rows{}))
}

func TestGPUExtentRunsToTheEndOfTheAllocation(t *testing.T) {
	r := newRig(t)
	p := r.alloc(4096)
	for _, offset := range []int{0, 1, 4095} {
		n, err := r.Extent(p + driver.Pointer(offset))
		require.NoError(t, err)
		assert.Equal(t, 4096-offset, n)
	}
	for _, outside := range []uintptr{0, uintptr(unsafe.Pointer(&fillPTX[0]))} {
		_, err := r.Extent(driver.Pointer(outside))
		assert.ErrorContains(t, err, "address 0x")
	}
}

func TestGPUCopiesRowsAndLeavesTheGaps(t *testing.T) {
	r := newRig(t)
	for _, rows := range []driver.Rows{
		{Count: 1, Bytes: 37},
		{Count: 5, Bytes: 12, DstPitch: 12, SrcPitch: 12},
		{Count: 5, Bytes: 7, DstPitch: 13, SrcPitch: 7},
		{Count: 5, Bytes: 6, DstPitch: 6, SrcPitch: 1030},
		{Count: 70000, Bytes: 2, DstPitch: 6, SrcPitch: 4},
	} {
		// Each side starts off its alignment and ends with its last row.
		const skew = 3
		src := noise(skew + (rows.Count-1)*rows.SrcPitch + rows.Bytes)
		blank := bytes.Repeat([]byte{0xAA}, skew+(rows.Count-1)*rows.DstPitch+rows.Bytes)
		want := slices.Clone(blank)
		for i := range rows.Count {
			copy(want[skew+i*rows.DstPitch:], src[skew+i*rows.SrcPitch:][:rows.Bytes])
		}
		from, to := r.alloc(len(src)), r.alloc(len(want))
		require.NoError(t, r.Upload(r.stream, from, src, driver.Rows{Count: 1, Bytes: len(src)}))

		require.NoError(t, r.Download(r.stream, blank[skew:], from+skew, rows))
		assert.True(t, bytes.Equal(want, blank), "download of %+v", rows)

		require.NoError(t, r.MemsetAsync(r.stream, to, 0xAA, len(want)))
		require.NoError(t, r.CopyAsync(r.stream, to+skew, from+skew, rows))
		assert.True(t, bytes.Equal(want, r.read(to, len(want))), "copy of %+v", rows)

		require.NoError(t, r.MemsetAsync(r.stream, to, 0xAA, len(want)))
		require.NoError(t, r.Upload(r.stream, to+skew, src[skew:], rows))
		clear(src)
		assert.True(t, bytes.Equal(want, r.read(to, len(want))), "upload of %+v", rows)
	}
}

func TestGPUCopiesRowsThatAreGigabytesApart(t *testing.T) {
	r := newRig(t)
	const pitch, width = 1<<32 + 8, 16
	if free, _, _ := r.MemoryInfo(); free < 2*pitch {
		t.Skip("the GPU has too little free memory")
	}
	far, near, want := r.alloc(pitch+width), r.alloc(2*width), noise(2*width)
	require.NoError(t, r.Upload(r.stream, far, want, driver.Rows{Count: 2, Bytes: width, DstPitch: pitch, SrcPitch: width}))
	assert.Equal(t, want[width:], r.read(far+pitch, width))

	gather, got := driver.Rows{Count: 2, Bytes: width, DstPitch: width, SrcPitch: pitch}, make([]byte, 2*width)
	require.NoError(t, r.Download(r.stream, got, far, gather))
	assert.Equal(t, want, got)
	require.NoError(t, r.CopyAsync(r.stream, near, far, gather))
	assert.Equal(t, want, r.read(near, 2*width))
}

func TestGPUCopiesBytesThatLieBesideGoPointers(t *testing.T) {
	r := newRig(t)
	host := &struct {
		pointer *rig
		in, out [4]byte
	}{pointer: &r, in: [4]byte{1, 2, 3, 4}}
	p, rows := r.alloc(4), driver.Rows{Count: 1, Bytes: 4}
	require.NoError(t, r.Upload(r.stream, p, host.in[:], rows))
	require.NoError(t, r.Download(r.stream, host.out[:], p, rows))
	assert.Equal(t, host.in, host.out)
}

func TestGPURefusesShortSlices(t *testing.T) {
	r := newRig(t)
	p := r.alloc(64)
	for _, rows := range []driver.Rows{{Count: 1, Bytes: 20}, {Count: 3, Bytes: 4, DstPitch: 8, SrcPitch: 8}} {
		assert.ErrorContains(t, r.Upload(r.stream, p, make([]byte, 19), rows), "the source has 19 bytes")
		assert.ErrorContains(t, r.Download(r.stream, make([]byte, 19), p, rows), "the destination has 19 bytes")
	}
}

func TestGPULaunchesFromManyGoroutines(t *testing.T) {
	r := newRig(t)
	f := r.fill()
	var group sync.WaitGroup
	for worker := range uint32(16) {
		group.Go(func() {
			for round := range uint32(20) {
				out, err := r.Alloc(400)
				if !assert.NoError(t, err) {
					return
				}
				runtime.Gosched()
				base := worker<<16 | round<<8
				assert.NoError(t, r.launch(launchOf(f, fillParams{out: out, base: base, count: 100})))
				assert.Equal(t, filled(base, 100), r.read(out, 400))
				assert.NoError(t, r.Free(out))
			}
		})
	}
	group.Wait()
}

func TestGPULaunchesInOrderAsFarAsTheFirstFailure(t *testing.T) {
	r := newRig(t)
	f, out := r.fill(), r.alloc(400)
	all := make([]kernels.Launch, 4)
	for i := range all {
		all[i] = *launchOf(f, fillParams{out: out, base: uint32(i), count: 100})
	}
	all[2].Threads = 2048
	queued, err := r.Launch(r.stream, all)
	assert.Error(t, err)
	assert.Equal(t, 2, queued)
	assert.Equal(t, filled(1, 100), r.read(out, 400))
}

func TestGPULaunchesWithOverlap(t *testing.T) {
	r := newRig(t)
	if r.Properties().Major < 9 {
		t.Skip("overlapping launches need compute capability 9.0")
	}
	// The kernel has no predecessor to wait for.
	out := r.alloc(400)
	require.NoError(t, r.launch(launchOf(r.fill(), fillParams{out: out, attributes: 1, base: 7, count: 100})))
	assert.Equal(t, filled(7, 100), r.read(out, 400))
}

func TestGPUQueuesWorkWithoutAllocating(t *testing.T) {
	r := newRig(t)
	if info, _ := debug.ReadBuildInfo(); slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		t.Skip("the race detector makes sync.Pool drop items")
	}
	out, e := r.alloc(4), r.event()
	l := launchOf(r.fill(), fillParams{out: out, count: 1})
	for name, queue := range map[string]func() error{
		"Launch":      func() error { return r.launch(l) },
		"MemsetAsync": func() error { return r.MemsetAsync(r.stream, out, 0, 4) },
		"CaptureID": func() error {
			_, _, err := r.CaptureID(r.stream)
			return err
		},
		"Record": func() error { return r.Record(e, r.stream) },
	} {
		var err error
		assert.Zero(t, testing.AllocsPerRun(100, func() { err = queue() }), name)
		assert.NoError(t, err, name)
	}
	assert.NoError(t, r.SyncStream(r.stream))
}

func TestGPUReplaysACapturedLaunchBetweenEvents(t *testing.T) {
	r := newRig(t)
	f, out, start, end := r.fill(), r.alloc(400), r.event(), r.event()
	require.NoError(t, r.MemsetAsync(r.stream, out, 0, 400))
	require.NoError(t, r.BeginCapture(r.stream))
	require.NoError(t, r.launch(launchOf(f, fillParams{out: out, base: 5, count: 100})))
	graph, err := r.EndCapture(r.stream)
	require.NoError(t, err)
	assert.Equal(t, make([]byte, 400), r.read(out, 400), "capturing runs nothing")

	require.NoError(t, r.Record(start, r.stream))
	require.NoError(t, r.LaunchGraph(graph, r.stream))
	require.NoError(t, r.Record(end, r.stream))
	milliseconds, err := r.Elapsed(start, end)
	require.NoError(t, err)
	assert.Positive(t, milliseconds)
	assert.Equal(t, filled(5, 100), r.read(out, 400))
	assert.NoError(t, r.DestroyGraph(graph))
}

func TestGPUKnowsWhetherAStreamIsBeingCaptured(t *testing.T) {
	r := newRig(t)
	capturing := func() bool {
		answer, err := r.Capturing(r.stream)
		require.NoError(t, err)
		return answer
	}
	assert.False(t, capturing())
	require.NoError(t, r.BeginCapture(r.stream))
	assert.True(t, capturing())
	graph, err := r.EndCapture(r.stream)
	require.NoError(t, err)
	assert.False(t, capturing())
	assert.NoError(t, r.DestroyGraph(graph))
}

func TestGPUTellsWhenAGraphIsGone(t *testing.T) {
	r := newRig(t)
	_, err := r.WatchGraph(r.stream)
	assert.ErrorContains(t, err, "not being captured")
	f, out, ids := r.fill(), r.alloc(4), map[uint64]bool{}
	for range 2 {
		require.NoError(t, r.BeginCapture(r.stream))
		id, capturing, err := r.CaptureID(r.stream)
		require.NoError(t, err)
		assert.True(t, capturing)
		ids[id] = true
		gone, err := r.WatchGraph(r.stream)
		require.NoError(t, err)
		require.NoError(t, r.launch(launchOf(f, fillParams{out: out, count: 1})))
		graph, err := r.EndCapture(r.stream)
		require.NoError(t, err)
		require.NoError(t, errors.Join(r.LaunchGraph(graph, r.stream), r.SyncStream(r.stream)))
		assert.Never(t, gone, 20*time.Millisecond, time.Millisecond, "its instantiation lives")
		require.NoError(t, r.DestroyGraph(graph))
		require.Eventually(t, gone, 5*time.Second, time.Millisecond)
	}
	assert.Len(t, ids, 2)
}

func TestGPUReachesPinnedMemoryBehindAFence(t *testing.T) {
	r, other := newRig(t), newRig(t)
	host := make([]byte, 1<<20)
	pinned, err := r.Pin(host)
	require.NoError(t, err)
	fence, err := r.NewFence()
	require.NoError(t, err)
	copied := r.alloc(400)

	require.NoError(t, r.launch(launchOf(r.fill(), fillParams{out: pinned, base: 5, count: 100})))
	require.NoError(t, r.Record(fence, r.stream))
	_, err = r.Reached(fence)
	require.NoError(t, err, "work that is under way is no error")
	require.NoError(t, r.Await(other.stream, fence))
	require.NoError(t, r.CopyAsync(other.stream, copied, pinned, driver.Rows{Count: 1, Bytes: 400}))
	assert.Equal(t, filled(5, 100), other.read(copied, 400))

	require.NoError(t, r.SyncEvent(fence))
	assert.Equal(t, filled(5, 100), host[:400])
	reached, err := r.Reached(fence)
	assert.True(t, reached)
	idle, idleErr := r.Idle(other.stream)
	assert.True(t, idle)
	assert.NoError(t, idleErr)
	assert.NoError(t, errors.Join(err, r.DestroyEvent(fence), r.Unpin(host)))
	assert.ErrorContains(t, r.Unpin(host), "cuMemHostUnregister")
}

func TestGPUEncodesTensorMaps(t *testing.T) {
	r := newRig(t)
	if r.Properties().Major < 9 {
		t.Skip("tensor maps need compute capability 9.0")
	}
	tiling := kernels.Tiling{Data: uintptr(r.alloc(300 * 160)), Rows: 300, Cols: 72, Pitch: 160, BoxRows: 128, BoxCols: 64}
	first, err := r.EncodeTensorMap(tiling)
	require.NoError(t, err)
	tiling.Rows--
	second, err := r.EncodeTensorMap(tiling)
	require.NoError(t, err)
	assert.NotEqual(t, first, second)

	tiling.Pitch = 150
	_, err = r.EncodeTensorMap(tiling)
	assert.ErrorContains(t, err, "cuTensorMapEncodeTiled: CUDA_ERROR_INVALID_VALUE")
}
