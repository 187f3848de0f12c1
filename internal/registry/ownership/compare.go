package ownership

import (
	"bytes"
	"encoding/json"
	"reflect"
	"slices"
	"strconv"
	"strings"
)

// change is what a write did at one path, and below it. Children are in order of key.
type change struct {
	key      string
	set      bool // the path is new, or its value differs
	removed  bool
	children []change
}

func (c *change) any() bool { return c.set || c.removed || len(c.children) > 0 }

// comparison finds the changes between two values of one layout, as the merge
// library would. The zero reflect.Value stands for a value that is absent.
type comparison struct {
	// unusual is set on meeting something that is left to the library: a repeated
	// or missing key, one that needs escaping, or a free-form value.
	unusual bool
}

func (c *comparison) compare(l *layout, key string, before, after reflect.Value) change {
	ch := change{key: key, set: !before.IsValid() && after.IsValid(), removed: before.IsValid() && !after.IsValid()}
	both := before.IsValid() && after.IsValid()
	if !both && !ch.any() || both && sameMemory(before, after) {
		return ch
	}
	a, b := content(before), content(after)
	switch l.form {
	case whole:
		ch.set = ch.set || both && !sameValue(a, b)
		return ch
	case freeForm:
		c.unusual = c.unusual || !both || !sameValue(a, b)
	case byField:
		for i := range l.fields {
			m := &l.fields[i]
			if child := c.compare(m.layout, m.key, m.of(a), m.of(b)); child.any() {
				ch.children = append(ch.children, child)
			}
		}
	default:
		ch.children = c.compareEntries(l.item, c.entries(l, a), c.entries(l, b))
	}
	if both && len(ch.children) == 0 && a.IsValid() != b.IsValid() { // null against empty
		ch.set = true
	}
	return ch
}

// content follows a pointer, and returns the zero Value for what JSON calls null.
func content(v reflect.Value) reflect.Value {
	switch v.Kind() {
	case reflect.Pointer:
		return v.Elem()
	case reflect.Map, reflect.Slice:
		if v.IsNil() {
			return reflect.Value{}
		}
	}
	return v
}

func sameMemory(a, b reflect.Value) bool {
	switch a.Kind() {
	case reflect.Pointer, reflect.Map:
		return a.UnsafePointer() == b.UnsafePointer()
	case reflect.Slice:
		return a.UnsafePointer() == b.UnsafePointer() && a.Len() == b.Len()
	}
	return false
}

// sameValue reports whether two values have the same JSON.
func sameValue(a, b reflect.Value) bool {
	if !a.IsValid() || !b.IsValid() {
		return a.IsValid() == b.IsValid()
	}
	if kind := a.Kind(); kind != reflect.Struct && kind != reflect.Map && kind != reflect.Slice {
		return a.Equal(b)
	}
	if a.Kind() == reflect.Slice && a.Type().Elem().Kind() == reflect.Struct { // a long list mostly differs early
		same := a.Len() == b.Len()
		for i := 0; same && i < a.Len(); i++ {
			same = sameValue(a.Index(i), b.Index(i))
		}
		return same
	}
	if a.CanAddr() && b.CanAddr() {
		a, b = a.Addr(), b.Addr() // spares copying them
	}
	if reflect.DeepEqual(a.Interface(), b.Interface()) {
		return true
	}
	x, errX := json.Marshal(a.Interface())
	y, errY := json.Marshal(b.Interface())
	return errX == nil && errY == nil && bytes.Equal(x, y)
}

// entry is an element of a map or a list, under its key in a field set.
type entry struct {
	key   string
	value reflect.Value
}

// entries returns the elements of a map or list in order of key.
func (c *comparison) entries(l *layout, v reflect.Value) []entry {
	if !v.IsValid() {
		return nil
	}
	entries := make([]entry, 0, v.Len())
	if l.form == byKey {
		for it := v.MapRange(); it.Next(); {
			entries = append(entries, entry{"f:" + c.plain(it.Key().String()), it.Value()})
		}
	} else {
		for i := range v.Len() {
			entries = append(entries, entry{c.itemKey(l, v.Index(i)), v.Index(i)})
		}
	}
	slices.SortFunc(entries, func(a, b entry) int { return strings.Compare(a.key, b.key) })
	for i := 1; i < len(entries); i++ {
		c.unusual = c.unusual || entries[i].key == entries[i-1].key
	}
	return entries
}

func (c *comparison) compareEntries(item *layout, before, after []entry) (changes []change) {
	for len(before) > 0 || len(after) > 0 {
		var a, b entry
		first := len(after) == 0 || len(before) > 0 && before[0].key <= after[0].key
		second := len(before) == 0 || len(after) > 0 && after[0].key <= before[0].key
		if first {
			a, before = before[0], before[1:]
		}
		if second {
			b, after = after[0], after[1:]
		}
		if child := c.compare(item, max(a.key, b.key), a.value, b.value); child.any() {
			changes = append(changes, child)
		}
	}
	return changes
}

// itemKey names a list's item. Keys are kept as they stand inside a JSON string, quotes escaped.
func (c *comparison) itemKey(l *layout, item reflect.Value) string {
	key := make([]byte, 0, 64)
	if len(l.keys) == 0 {
		return string(c.appendScalar(append(key, "v:"...), item))
	}
	key = append(key, "k:{"...)
	for i := range l.keys {
		key = append(append(append(key, `\"`...), l.keys[i].name...), `\":`...)
		key = append(c.appendScalar(key, content(l.keys[i].of(item))), ',')
	}
	key[len(key)-1] = '}'
	return string(key)
}

func (c *comparison) appendScalar(key []byte, v reflect.Value) []byte {
	switch {
	case v.Kind() == reflect.String:
		return append(append(append(key, `\"`...), c.plain(v.String())...), `\"`...)
	case v.CanInt():
		return strconv.AppendInt(key, v.Int(), 10)
	}
	c.unusual = true
	return key
}

// plain passes on text that every JSON encoder writes as it is.
func (c *comparison) plain(text string) string {
	for _, b := range []byte(text) {
		if b < ' ' || b > '~' || b == '"' || b == '\\' || b == '<' || b == '>' || b == '&' {
			c.unusual = true
		}
	}
	return text
}
