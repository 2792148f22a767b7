package nccl

import (
	"slices"
	"time"
)

// abortGrace is how long a failed call waits for NCCL to release the communicator.
const abortGrace = 5 * time.Second

// Abort does what [parallel.Queuer] describes. It does not wait: NCCL releases the communicator once its graphs are destroyed.
func (c *Communicator) Abort(cause error) { c.startAbort(cause) }

// OnAbort does what [parallel.Queuer] describes.
func (c *Communicator) OnAbort(f func(cause error)) (stop func()) {
	c.hooking.Lock()
	defer c.hooking.Unlock()
	c.hooks = append(c.hooks, &f)
	return func() {
		c.hooking.Lock()
		defer c.hooking.Unlock()
		c.hooks = slices.DeleteFunc(c.hooks, func(hook *func(error)) bool { return hook == &f })
	}
}

func (c *Communicator) hooked() bool {
	c.hooking.Lock()
	defer c.hooking.Unlock()
	return len(c.hooks) > 0
}

// failure returns why the communicator is closed or broken, or nil.
func (c *Communicator) failure() error {
	if err := c.err.Load(); err != nil {
		return *err
	}
	return nil
}

// abort waits a while for NCCL, which stops its kernels first, and may then hang on a peer or wait for a graph.
func (c *Communicator) abort(cause error) error {
	select {
	case err := <-c.startAbort(cause):
		return err
	case <-time.After(abortGrace):
		return nil
	}
}

// startAbort returns the channel on which the result of aborting arrives.
func (c *Communicator) startAbort(cause error) <-chan error {
	c.err.CompareAndSwap(nil, &cause) // a call that is polling sees this, and lets go of the communicator
	c.hooking.Lock()
	for _, hook := range c.hooks {
		(*hook)(cause)
	}
	c.hooking.Unlock()
	aborted := make(chan error, 1)
	go func() {
		c.busy.Lock()
		comm := c.comm
		c.comm = 0
		c.busy.Unlock()
		if comm == 0 {
			aborted <- nil
			return
		}
		aborted <- c.current(func() error { return check(lib.abort(comm)) })
	}()
	return aborted
}
