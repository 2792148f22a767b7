package tensorfile

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/moe/moe/internal/mapped"
)

// Excerpt is a tensor that is made of runs of another's bytes, and has its type.
type Excerpt struct {
	Name  string
	Shape []int
	From  Tensor
	Runs  [][2]int // the start and the end of each, in From.Data
}

// Bytes returns the size of the excerpt's data.
func (e Excerpt) Bytes() (n int) {
	for _, run := range e.Runs {
		n += run[1] - run[0]
	}
	return n
}

func (e Excerpt) validate(gguf bool) error {
	if slices.ContainsFunc(e.Runs, func(run [2]int) bool { return run[0] < 0 || run[0] > run[1] || run[1] > len(e.From.Data) }) {
		return fmt.Errorf("tensor %q: a run lies outside the %d bytes of %q", e.Name, len(e.From.Data), e.From.Name)
	}
	if dtype, known := dtypes[e.From.DType]; gguf && (!known || dtype.ggml < 0 || len(e.Shape) > maxGGUFRank) || !gguf && dtype.values > 1 {
		return fmt.Errorf("tensor %q: %s%v cannot be written in this format", e.Name, e.From.DType, e.Shape)
	}
	return Tensor{Name: e.Name, DType: e.From.DType, Shape: e.Shape}.checkSize(uint64(e.Bytes()))
}

// Rewrite writes a file with the format and the metadata of f, which must be safetensors or GGUF from [Open], but with other
// tensors. Their bytes are copied from their files to w, a little at a time. In a GGUF, the integer keys that numbers lists get those values.
func (f *File) Rewrite(w io.Writer, tensors []Excerpt, numbers map[string]uint64) error {
	if f.mapping == nil {
		return fmt.Errorf("%s: only a file on disk can be rewritten", f.path)
	}
	tensors = slices.Clone(tensors)
	names := map[string]bool{metadataKey: true}
	for _, e := range tensors {
		if err := e.validate(f.metadata != nil); err != nil {
			return err
		}
		if names[e.Name] {
			return fmt.Errorf("the name %q is taken", e.Name)
		}
		names[e.Name] = true
	}
	var header []byte
	alignment := 1
	err := mapped.Files{f.mapping}.Read(func() (err error) {
		if f.metadata == nil {
			// Wider types go first, so that every tensor starts at a multiple of its values' size.
			slices.SortStableFunc(tensors, func(a, b Excerpt) int { return cmp.Compare(dtypes[b.From.DType].bytes, dtypes[a.From.DType].bytes) })
			header, err = safetensorsHeader(f.mapping.Bytes(), tensors)
			return err
		}
		given, _ := f.metadata["general.alignment"].(uint64)
		alignment = cmp.Or(int(given), defaultAlignment)
		header, err = ggufHeader(f.mapping.Bytes(), tensors, numbers, alignment)
		return err
	})
	if err != nil {
		return fmt.Errorf("%s: %w", f.path, err)
	}
	return writeExcerpts(w, header, tensors, alignment)
}

// writeExcerpts writes a header, and then the tensors' bytes, each padded to the alignment.
func writeExcerpts(w io.Writer, header []byte, tensors []Excerpt, alignment int) (err error) {
	buffer, err := mapped.Anonymous(1 << 20)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, buffer.Unmap()) }()
	out := bufio.NewWriterSize(w, 1<<16) // it keeps its first error, which Flush returns
	_, _ = out.Write(header)
	for _, e := range tensors {
		err := e.From.Read(func(data []byte) error {
			for _, run := range e.Runs {
				if err := mapped.Copy(out, data[run[0]:run[1]], buffer); err != nil {
					return err
				}
			}
			return nil
		})
		if err != nil {
			return err
		}
		_, _ = out.Write(make([]byte, padding(e.Bytes(), alignment)))
	}
	return out.Flush()
}

func padding(bytes, alignment int) int { return (alignment - bytes%alignment) % alignment }

// safetensorsHeader lists the tensors beside the __metadata__ of a source file.
func safetensorsHeader(source []byte, tensors []Excerpt) ([]byte, error) {
	var old struct {
		Metadata json.RawMessage `json:"__metadata__"`
	}
	if len(source) < 8 || le.Uint64(source) > uint64(len(source)-8) || json.Unmarshal(source[8:][:le.Uint64(source)], &old) != nil {
		return nil, errors.New("only safetensors and GGUF can be rewritten")
	}
	entries, end := map[string]any{}, uint64(0)
	if old.Metadata != nil {
		entries[metadataKey] = old.Metadata
	}
	for _, e := range tensors {
		start := end
		end += uint64(e.Bytes())
		entries[e.Name] = entry{e.From.DType, append([]int{}, e.Shape...), []uint64{start, end}}
	}
	text, err := json.Marshal(entries)
	text = append(text, bytes.Repeat([]byte(" "), padding(len(text), 8))...)
	return append(le.AppendUint64(nil, uint64(len(text))), text...), err
}

// ggufHeader copies the keys of a source file byte for byte, but for the given numbers, and lists the tensors after them.
func ggufHeader(source []byte, tensors []Excerpt, numbers map[string]uint64, alignment int) ([]byte, error) {
	const countsAt = 8 // past the magic and the version
	header := le.AppendUint64(slices.Clone(source[:countsAt]), uint64(len(tensors)))
	c := &cursor{rest: source[len(header):], read: uint64(len(header))}
	for keys := c.uint(8); keys > 0 && c.err == nil; keys-- {
		key, kind := c.name(), c.uint32()
		c.value(kind)
		header = append(header, source[len(header):c.read]...)
		if number, ok := numbers[key]; ok {
			size := int(scalarBytes[kind])
			if size == 0 || kind == ggufF32 || kind == ggufF64 || kind == ggufBool || number>>(8*size-1) != 0 {
				return nil, fmt.Errorf("key %q is no integer that can hold %d", key, number)
			}
			copy(header[len(header)-size:], le.AppendUint64(nil, number))
		}
	}
	header = append(header, source[len(header):c.read]...) // the count of keys, if there is none
	offset := 0
	for _, e := range tensors {
		header = append(le.AppendUint64(header, uint64(len(e.Name))), e.Name...)
		header = le.AppendUint32(header, uint32(len(e.Shape)))
		for _, length := range slices.Backward(e.Shape) {
			header = le.AppendUint64(header, uint64(length))
		}
		header = le.AppendUint64(le.AppendUint32(header, uint32(dtypes[e.From.DType].ggml)), uint64(offset))
		offset += e.Bytes() + padding(e.Bytes(), alignment)
	}
	return append(header, make([]byte, padding(len(header), alignment))...), c.err
}
