package offload

import "testing"

// SetRoundBytes lets small batches have several rounds until the test ends.
func SetRoundBytes(t *testing.T, bytes int) {
	saved := roundBytes
	t.Cleanup(func() { roundBytes = saved })
	roundBytes = bytes
}

// SetAvailableHostBytes stands in for the limits of the process until the test ends.
func SetAvailableHostBytes(t *testing.T, bytes int) {
	saved := availableHostBytes
	t.Cleanup(func() { availableHostBytes = saved })
	availableHostBytes = func() int { return bytes }
}
