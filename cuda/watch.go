package cuda

import (
	"cmp"
	"slices"
	"sync"
	"time"

	"github.com/moe/moe/cuda/driver"
)

// drainGrace is how long Sync still waits for a stream once a watch has reported a failure. It is short because
// every aborted transfer in the stream takes a while to give up, and a graph may hold hundreds.
const drainGrace = 250 * time.Millisecond

// watchList is the sources of errors that every Sync of a device asks. They stand for work that may wait for other
// processes, and that a graph can replay on any stream.
type watchList struct {
	sync.RWMutex
	all []*func() error
}

func (b *backend) Watch(failure func() error) (stop func()) {
	list := &b.watches
	list.Lock()
	defer list.Unlock()
	list.all = append(list.all, &failure)
	return func() {
		list.Lock()
		defer list.Unlock()
		list.all = slices.DeleteFunc(list.all, func(f *func() error) bool { return f == &failure })
	}
}

func (list *watchList) empty() bool {
	list.RLock()
	defer list.RUnlock()
	return len(list.all) == 0
}

func (list *watchList) failure() (err error) {
	list.RLock()
	defer list.RUnlock()
	for _, failure := range list.all {
		err = cmp.Or(err, (*failure)())
	}
	return err
}

// awaitWatched waits for a stream by polling it, since the driver's own wait cannot be given up.
// It returns a watch's failure only if the stream has not finished in spite of it.
func (b *backend) awaitWatched(stream driver.Stream) error {
	var failed time.Time
	for {
		if idle, err := b.gpu.Idle(stream); idle || err != nil {
			return err
		}
		switch err := b.watches.failure(); {
		case err == nil: // it spins, as the driver does
		case failed.IsZero():
			failed = time.Now()
		case time.Since(failed) > drainGrace:
			return err
		default:
			time.Sleep(time.Millisecond)
		}
	}
}
