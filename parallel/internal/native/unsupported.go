//go:build !linux || !(amd64 || arm64) || nocuda

package native

import "errors"

// Load fails in this build.
func Load(string, Symbols) error {
	return errors.New("this build loads no libraries: that needs linux/amd64 or linux/arm64, without the nocuda tag")
}
