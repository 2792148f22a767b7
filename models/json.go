package models

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
)

const maxJSONBytes = 128 << 20

// readJSON decodes a file as Python or an editor may have saved it. Infinity and NaN become strings,
// so they do harm only in a key that is read.
func readJSON(path string, value any) error {
	switch info, err := os.Stat(path); {
	case err != nil:
		return err
	case !info.Mode().IsRegular():
		return fmt.Errorf("%s: it is not a regular file", path)
	case info.Size() > maxJSONBytes:
		return fmt.Errorf("%s: it has %d bytes, and the limit is %d", path, info.Size(), maxJSONBytes)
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
	}
	if err := json.Unmarshal(quoteNonFinite(text), value); err != nil {
		return fmt.Errorf("%s: it is not the JSON expected: %w", path, err)
	}
	return nil
}

// quoteNonFinite makes strings of the numbers that Python writes and JSON lacks.
func quoteNonFinite(text []byte) []byte {
	var quoted []byte
	copied, inString := 0, false
	for i := 0; i < len(text); i++ {
		switch c := text[i]; {
		case c == '"':
			inString = !inString
		case c == '\\':
			i++
		case !inString && (c == 'N' || c == 'I' || c == '-'):
			for _, word := range []string{"NaN", "Infinity", "-Infinity"} {
				if bytes.HasPrefix(text[i:], []byte(word)) {
					quoted = fmt.Appendf(quoted, `%s"%s"`, text[copied:i], word)
					copied = i + len(word)
					i = copied - 1
					break
				}
			}
		}
	}
	if quoted == nil {
		return text
	}
	return append(quoted, text[copied:]...)
}
