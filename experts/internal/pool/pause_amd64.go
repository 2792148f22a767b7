package pool

// pause leaves the core to its other thread for a moment.
func pause()
