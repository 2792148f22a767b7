package models

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"regexp"
	"strconv"
)

const maxJSONBytes = 64 << 20

// pythonToken matches a string, so as to pass over it, or a number that Python writes and JSON lacks.
var pythonToken = regexp.MustCompile(`"(?:[^"\\]|\\.)*"|-?Infinity|NaN`)

// readJSON decodes a file as Python or an editor may have saved it. Infinity and NaN become strings,
// so they do harm only in a key that is read.
func readJSON(path string, value any) error {
	switch info, err := os.Stat(path); {
	case err != nil:
		return err
	case !info.Mode().IsRegular() || info.Size() > maxJSONBytes:
		return fmt.Errorf("%s: it is not a regular file of at most %d bytes", path, maxJSONBytes)
	}
	text, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	text = bytes.TrimPrefix(text, []byte("\ufeff"))
	switch {
	case bytes.HasPrefix(text, []byte("\xff\xfe")), bytes.HasPrefix(text, []byte("\xfe\xff")):
		return fmt.Errorf("%s: it is UTF-16: save it as UTF-8", path)
	case bytes.HasPrefix(text, []byte("version https://git-lfs")):
		return fmt.Errorf("%s: it is a Git LFS pointer, not the file itself: run git lfs pull", path)
	case !json.Valid(text):
		text = pythonToken.ReplaceAllFunc(text, func(token []byte) []byte {
			if token[0] == '"' {
				return token
			}
			return []byte(strconv.Quote(string(token)))
		})
	}
	if err := json.Unmarshal(text, value); err != nil {
		return fmt.Errorf("%s: it is not the JSON expected: %w", path, err)
	}
	return nil
}
