//go:build !linux

package mapped

// Queue stands for the asynchronous reads of Linux. It leaves every read to its caller.
type Queue struct{}

// Start tells done that nothing was read.
func (*Queue) Start(_ *File, _ []byte, _ int, done func(whole bool)) { done(false) }

// Poll reports that no read is under way.
func (*Queue) Poll(bool) bool { return false }

// Close does nothing.
func (*Queue) Close() {}
