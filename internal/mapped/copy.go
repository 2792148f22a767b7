package mapped

import "io"

// smallCopy is the size below which a part of a file is not worth a read of its own.
const smallCopy = 16 * Sector

// Copy writes data to w. A large part of a mapped file is read from the file itself, since from a cold cache page faults are slower than reads.
// Like any use of mapped bytes, it belongs inside [Files.Read]. The buffer is from [Anonymous], and its length is a multiple of [Sector].
func Copy(w io.Writer, data, buffer []byte) error {
	var f *File
	if len(data) >= smallCopy {
		f = Holding(data)
	}
	if f == nil {
		_, err := w.Write(data)
		return err
	}
	start := f.Offset(data)
	end := start + len(data)
	// Reads cover whole sectors, since [File.ReadDirect] may have made all reads of the file direct.
	for offset := start / Sector * Sector; offset < end; offset += len(buffer) {
		length := min(len(buffer), end-offset)
		if err := f.readAt(buffer[:WholeSectors(length)], offset); err != nil {
			return err
		}
		if _, err := w.Write(buffer[max(start-offset, 0):length]); err != nil {
			return err
		}
	}
	return nil
}
