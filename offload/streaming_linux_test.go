package offload_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime/debug"
	"strconv"
	"strings"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/moe/moe"
	"github.com/moe/moe/experts"
	"github.com/moe/moe/offload"
)

// counter returns a number from a file of /proc/self, and skips the test if the system keeps none.
func counter(t *testing.T, file, name string) (n int) {
	t.Helper()
	text, _ := os.ReadFile("/proc/self/" + file)
	_, rest, _ := strings.Cut(string(text), "\n"+name+":")
	if _, err := fmt.Sscan(rest, &n); err != nil {
		t.Skipf("/proc/self/%s has no %s", file, name)
	}
	return n
}

// evict takes the file out of the page cache.
func (f filed) evict(tb testing.TB) {
	file := must(os.Open(f.path))
	defer file.Close()
	require.NoError(tb, errors.Join(unix.Madvise(f.file.Bytes(), unix.MADV_DONTNEED), unix.Fadvise(int(file.Fd()), 0, 0, unix.FADV_DONTNEED)))
}

// cachedBytes returns how much of a file is in the page cache.
func cachedBytes(t *testing.T, f filed) (bytes int) {
	t.Helper()
	data := f.file.Bytes()
	pages := make([]byte, (len(data)+os.Getpagesize()-1)/os.Getpagesize())
	_, _, errno := unix.Syscall(unix.SYS_MINCORE, uintptr(unsafe.Pointer(&data[0])), uintptr(len(data)), uintptr(unsafe.Pointer(&pages[0])))
	require.Zero(t, errno)
	for _, page := range pages {
		bytes += int(page&1) * os.Getpagesize()
	}
	return bytes
}

func TestTheProcessStaysWithinTheBudgetAndReadsOnlyWhatIsChosen(t *testing.T) {
	for name, write := range map[string]func(*testing.T) filed{
		"as stored": func(t *testing.T) filed { return newFiled(t, experts.BF16, 2, 32, 4, 512, 256, 1) },
		"converted": func(t *testing.T) filed { return newGPTOSS(t, 2, 32, 704) },
	} {
		t.Run(name, func(t *testing.T) {
			const slack = 6 << 20 // for the batch, the threads and Go's garbage
			r, f := onTheCPU(t), write(t)
			_, most, err := offload.HostNeed(f.specs)
			require.NoError(t, err)
			in := r.inputFor(f.specs[0], 24)
			f.evict(t)
			debug.FreeOSMemory()
			if cachedBytes(t, f) > 0 || os.WriteFile("/proc/self/clear_refs", []byte("5"), 0) != nil { // which resets VmHWM
				t.Skip("the system keeps the file in memory, or does not measure the peak")
			}
			resident, read := counter(t, "status", "VmRSS"), counter(t, "io", "read_bytes")

			cache := must(offload.New(r.dev, f.specs, offload.Options{HostMemory: most / 4}))
			defer cache.Close()
			must(cache.Layers()[0].Run(t.Context(), moe.Input{X: in.X[:f.specs[0].Hidden]}))
			assert.Equal(t, 4, cache.Stats().Reads)
			for _, layer := range cache.Layers() {
				must(layer.Run(t.Context(), in))
			}
			require.Greater(t, cache.Stats().ReadBytes, most*3/4)
			assert.Less(t, (counter(t, "status", "VmHWM")-resident)<<10, most/4+slack)
			assert.InEpsilon(t, cache.Stats().ReadBytes, counter(t, "io", "read_bytes")-read, 0.05)
			assert.Zero(t, cachedBytes(t, f))
		})
	}
}

// refuseReads swaps the descriptor of a file for one that cannot read, until restore is called.
func refuseReads(t *testing.T, path string) (restore func()) {
	t.Helper()
	for _, link := range must(filepath.Glob("/proc/self/fd/*")) {
		if target, _ := os.Readlink(link); target == must(filepath.EvalSymlinks(path)) {
			fd := must(strconv.Atoi(filepath.Base(link)))
			swap := func(mode int) {
				other := must(unix.Open(path, mode, 0))
				require.NoError(t, errors.Join(unix.Dup3(other, fd, unix.O_CLOEXEC), unix.Close(other)))
			}
			swap(unix.O_WRONLY)
			return func() { swap(unix.O_RDONLY) }
		}
	}
	require.FailNow(t, "the file is not open")
	return nil
}

func TestAFailedReadIsAnErrorAndLeavesNoWrongExpertBehind(t *testing.T) {
	streaming(t, func(r *rig) {
		f := smallFile(r, 1, 16)
		m := r.stream(0.25, offload.Options{}, f.specs...)
		inputs := []moe.Input{m.replay(2, 14, 15), r.inputFor(f.specs[0], 40)}
		restore := refuseReads(r.T, f.path)
		for _, in := range inputs {
			_, err := m.Layers()[0].Run(r.Context(), in)
			require.ErrorIs(r, err, unix.EBADF)
			require.ErrorContains(r, err, f.path)
		}
		restore()
		for _, in := range inputs {
			m.run(0, in)
		}
	})
}
