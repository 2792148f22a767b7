package parallel

import (
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"io"
	"reflect"

	"github.com/moe/moe/experts"
)

// identify returns the fingerprint by which ranks know that they run the same layer. It covers the placement, the bound and the whole
// plan, but for the values in its matrices, most of which a rank never reads. Layers that differ only in those have one checksum,
// and are told apart by the order in which they are loaded.
func (g *Group) identify(plan experts.Plan, p Placement, b Bound) (checksum uint32, fingerprint int32) {
	hash := crc32.NewIEEE()
	for _, part := range []any{p, b, plan} {
		describe(hash, reflect.ValueOf(part), true)
	}
	checksum = hash.Sum32()
	g.mutex.Lock()
	defer g.mutex.Unlock()
	g.loaded[checksum]++
	return checksum, int32(checksum + g.loaded[checksum])
}

// forget takes a layer that failed to load out of the order, as on the ranks that did not get so far.
func (g *Group) forget(checksum uint32) {
	g.mutex.Lock()
	defer g.mutex.Unlock()
	g.loaded[checksum]--
}

// describe writes out every field of v, so that a field that a plan gains is covered at once. Of a buffer it writes
// the type and the shape, and unless values is set, of a slice of numbers only the length.
func describe(w io.Writer, v reflect.Value, values bool) {
	switch x := v.Interface().(type) {
	case experts.Buffer:
		fmt.Fprintln(w, x.Type(), x.Shape())
		return
	case experts.Matrix:
		values = false
	case []float32, []int32:
		if fmt.Fprintln(w, v.Len()); values {
			_ = binary.Write(w, binary.LittleEndian, x) // a hash never fails
		}
		return
	}
	switch v.Kind() {
	case reflect.Struct:
		for field, value := range v.Fields() {
			if field.IsExported() {
				describe(w, value, values)
			}
		}
	case reflect.Slice:
		fmt.Fprintln(w, v.Len())
		for _, element := range v.Seq2() {
			describe(w, element, values)
		}
	case reflect.Pointer:
		if fmt.Fprintln(w, v.IsNil()); !v.IsNil() {
			describe(w, v.Elem(), values)
		}
	default:
		fmt.Fprintln(w, v)
	}
}
